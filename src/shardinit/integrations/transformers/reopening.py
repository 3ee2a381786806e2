"""Build a transformers model as `from_pretrained` would from a saved config, with no weights."""

import copy
import functools
import inspect
import itertools
import logging
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from shardinit.integrations.transformers import internals
from shardinit.integrations.transformers.outline import float32_pattern, pretrained_models
from shardinit.model import join, persistent_tensors
from shardinit.saving import Fields, Rebuilt, Shapes, fitted_config
from shardinit.turns import running_alone

_MAX_SWITCHES = 3

logger = logging.getLogger("shardinit")


def built_on_meta(cls: Any, config: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Return `cls(config)` with no values, and with no effect on the random generators."""
    known = {
        "dtype": dtype or torch.get_default_dtype(),
        "is_quantized": True,  # which only keeps ZeRO-3 from allocating
        "_is_ds_init_called": False,
        "allow_all_kernels": None,
        "config": (config := copy.deepcopy(config)),
    }
    contexts = internals.INIT_CONTEXTS.read(cls)
    taken = inspect.signature(contexts).parameters
    arguments = {name: value for name, value in known.items() if name in taken}
    with running_alone(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        for context in contexts(**arguments):
            stack.enter_context(context)
        return cls(config, **options)


def is_built_from_config(cls: type) -> bool:
    """Return whether a config is enough. Else `from_pretrained` needs arguments that we lack."""
    try:
        inspect.signature(cls.__init__).bind("self", "config")  # type: ignore[misc]
    except TypeError:
        return False
    return True


def reopened(model: Any, config: Any, shapes: Shapes) -> tuple[Any, Any]:
    """Return a config that builds `model` again once it is saved, and what it builds. Or raise."""
    cls = type(model)
    if not is_built_from_config(cls):
        return config, model

    def rebuild(changes: Fields) -> Rebuilt:
        with tempfile.TemporaryDirectory() as folder:
            _changed(config, changes).save_pretrained(folder)
            saved = type(config).from_pretrained(folder)
        best = _compared(built_on_meta(cls, saved), shapes)
        for options in _other_switches(cls) if best.missing or best.unplaced else ():
            other = _compared(built_on_meta(cls, saved, **options), shapes)
            if other.faults < best.faults:
                logger.info("To reopen as this model, from_pretrained needs %s", options)
                best = other
        return best

    changes, built = fitted_config(
        model, shapes, dict(_fields(config)), rebuild, "model.config.{} = {!r}".format
    )
    return _changed(config, changes), built.module


def float32_names(model: nn.Module, names: Collection[str], dtype: torch.dtype) -> Iterator[str]:
    """Yield the names that `from_pretrained(dtype=dtype)` would have in float32.

    A class lists those, or its constructor asks for float32.
    """
    for path, inner in pretrained_models(model).items() if dtype.itemsize < 4 else ():
        own = {name.removeprefix(f"{path}." if path else ""): name for name in names}
        own = {name: full for name, full in own.items() if join(path, name) == full}
        asked: set[str] = set()
        if is_built_from_config(type(inner)):
            built = persistent_tensors(built_on_meta(type(inner), inner.config, dtype))
            asked = {name for name, tensor in built.items() if tensor.dtype == torch.float32}
        pattern = float32_pattern(inner, dtype)
        yield from (own[n] for n in own if n in asked or (pattern and pattern.search(n)))


def _compared(built: Any, shapes: Shapes) -> Rebuilt:
    """A name may be absent if the class ties it to one that is there, or never expects it."""
    ties = built.get_expanded_tied_weights_keys(all_submodels=True)
    present = {ties.get(name, name) for name in shapes}
    patterns = internals.MAY_BE_MISSING.read(built) or ()
    optional = [
        name
        for name in persistent_tensors(built)
        if name not in shapes
        if ties.get(name, name) in present or any(re.search(each, name) for each in patterns)
    ]
    return Rebuilt.of(built, shapes, optional)


def _other_switches(cls: Any) -> list[dict[str, Any]]:
    """Return the other settings of a constructor's flags, such as `add_pooling_layer`."""
    parameters = inspect.signature(cls.__init__).parameters.values()
    flags = [each for each in parameters if isinstance(each.default, bool)][:_MAX_SWITCHES]
    subsets = (itertools.combinations(flags, count + 1) for count in range(len(flags)))
    return [{flag.name: not flag.default for flag in some} for some in itertools.chain(*subsets)]


def _fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in vars(config).items():
        if name in config.sub_configs and hasattr(value, "sub_configs"):
            yield from _fields(value, join(prefix, name))
        elif not name.startswith("_"):
            yield join(prefix, name), value
    if not prefix and getattr(config, "id2label", None):
        yield "num_labels", config.num_labels


def _changed(config: Any, changes: Fields) -> Any:
    config = copy.deepcopy(config)
    for name, value in changes.items():
        *owners, field = name.split(".")
        setattr(functools.reduce(getattr, owners, config), field, value)
    return config
