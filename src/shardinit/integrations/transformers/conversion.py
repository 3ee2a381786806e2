"""Read what `from_pretrained` reads, and write what it reads back.

transformers' own conversions run here while recording. So any of them works, including those of
future models and those that users register.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from shardinit.errors import CheckpointError
from shardinit.integrations.transformers import internals
from shardinit.integrations.transformers.outline import pretrained_models
from shardinit.materializing import Conversion, clash
from shardinit.messages import listed
from shardinit.model import join, named_modules, persistent_tensors, without_indices
from shardinit.recipe import read_by, saved_in
from shardinit.recording import converted, view_of
from shardinit.sources import LazyTensor

_Route = tuple[str, str, Any, str | None]

# What any class may find in a checkpoint and pass over: buffers that were once saved, and the
# pooler, which a base model builds only for the heads that use it.
_ALWAYS_IGNORED = (r"rotary_emb\.inv_freq", r"(^|\.)(position_ids|masked_bias)$", r"(^|\.)pooler\.")


def from_saved(model: nn.Module, given: Conversion, wanted: Collection[str]) -> Conversion:
    """Convert the keys under each transformers model in `model`, and leave the others alone."""
    saved, tensors, never_saved = given.tensors, dict(given.tensors), set(given.never_saved)
    unmatched = dict(given.unmatched)
    for path, outline in pretrained_models(model).items():
        if reason := internals.why_too_old():
            raise CheckpointError(reason)
        head = f"{path}." if path else ""
        own = {key.removeprefix(head): saved[key] for key in saved if key.startswith(head)}
        for key in own:
            del tensors[head + key]
        state = persistent_tensors(outline)
        needed = {name for name in state if head + name in wanted}
        routes = list(_routes(outline, state, own))
        for key, name in _unmatched(outline, {k: n for k, n, *_ in routes if n not in state}):
            unmatched[head + key] = name and head + name
        for name, tensor in _converted(outline, state, own, routes, needed):
            if tensors.setdefault(head + name, tensor) is not tensor:
                raise clash(name, _key(tensors[head + name]), _key(tensor))
        for pattern in internals.MAY_BE_MISSING.read(outline) or ():
            never_saved.update(join(path, name) for name in state if re.search(pattern, name))
    return Conversion(tensors, never_saved, unmatched)


def for_publishing(model: Any, entries: Sequence[LazyTensor]) -> list[LazyTensor]:
    """`entries` as they are if `from_pretrained` would leave them so, else as it expects them."""
    from transformers.core_model_loading import revert_weight_conversion

    state = persistent_tensors(model)
    routes = _routes(model, state, [entry.key for entry in entries])
    if all(name == key and converter is None for key, name, converter, _ in routes):
        return list(entries)
    return converted(entries, lambda tensors: revert_weight_conversion(model, tensors))


def misrouted(model: Any, entries: Sequence[LazyTensor]) -> list[str]:
    """Return the keys that `from_pretrained` would not put back where they came from."""
    state = persistent_tensors(model)
    origins = {entry.key: {source.key for source in read_by(entry)} for entry in entries}
    return [
        key
        for key, name, converter, _ in _routes(model, state, origins)
        if not origins[key].isdisjoint(state)
        if name not in (origins[key] if converter is None else state)
    ]


def unconverted_keys(model: Any, keys: Collection[str]) -> dict[str, str]:
    """Return, by the model's names, the keys that `from_pretrained` at most renames."""
    state = persistent_tensors(model)
    routes = _routes(model, state, keys)
    return {name: key for key, name, converter, _ in routes if converter is None and name in state}


def _routes(model: Any, state: Mapping[str, Tensor], keys: Collection[str]) -> Iterator[_Route]:
    """Each key, the name it leads to, and the converter on the way with the pattern it matched."""
    if reason := internals.why_too_old():
        raise CheckpointError(reason)
    from transformers import conversion_mapping
    from transformers import core_model_loading as core

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    prefix = model.base_model_prefix
    for key in sorted(keys, key=core.dot_natural_key):  # the order in which experts are stacked
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        yield key, name, by_pattern.get(pattern), pattern


def _unmatched(model: Any, names: Mapping[str, str]) -> Iterator[tuple[str, str | None]]:
    """Each key with the name that it would have in `model`, or with None if that ignores it.

    `names` has the keys after renaming. transformers mends the base model's prefix only for a key
    that then fits.
    """
    if not names:
        return
    listing = internals.MAY_BE_UNEXPECTED
    own = (listing.read(m) or () for m in model.modules() if isinstance(m, listing.owner()))
    ignored = re.compile("|".join(f"({pattern})" for pattern in set(_ALWAYS_IGNORED).union(*own)))
    prefix, modules = model.base_model_prefix, dict(named_modules(model))
    for key, name in names.items():
        first, placed, is_other_head = name.partition(".")[0], name, False
        if prefix not in modules:
            placed = name.removeprefix(f"{prefix}.")
        elif first not in modules and join(prefix, first) in modules:
            placed = join(prefix, name)
        elif prefix and first != prefix:
            owner = name.rpartition(".")[0]
            is_other_head = owner not in modules and without_indices(owner) == owner
        yield (
            key,
            None if is_other_head or any(map(ignored.search, (key, name, placed))) else placed,
        )


def _converted(
    model: Any,
    state: Mapping[str, Tensor],
    saved: Mapping[str, Tensor],
    routes: Sequence[_Route],
    needed: set[str],
) -> Iterator[tuple[str, Tensor]]:
    converters: dict[str, Any] = {}
    inputs: dict[str, list[tuple[str | None, Tensor]]] = defaultdict(list)
    for key, name, converter, pattern in routes:
        if name not in state:
            yield key, saved[key]  # a hook of the model may want it
        elif converter is None:
            yield name, saved[key]
        else:
            converters.setdefault(name, converter)
            inputs[name].append((pattern, saved[key]))
    for name, converter in converters.items():
        try:
            yield from _run(model, name, state[name], converter, inputs[name]).items()
        except Exception as error:  # the operations are another library's, or the user's
            if name in needed or len(converter.target_patterns) > 1:
                keys = listed(_key(tensor) for _, tensor in inputs[name])
                raise CheckpointError(
                    f"Cannot make {name} from {keys} with transformers' {converter.operations}: "
                    f"{str(error).rstrip('.')}. If from_pretrained can load this checkpoint, save "
                    "its state_dict() with torch.distributed.checkpoint, and load that."
                ) from error


def _run(
    model: Any,
    name: str,
    tensor: Tensor,
    converter: Any,
    inputs: Sequence[tuple[str | None, Tensor]],
) -> dict[str, Tensor]:
    """The results of one converter. `name` and `tensor` are the first of them in the model."""
    converter = copy.deepcopy(converter)
    for pattern, saved in inputs:
        converter.add_tensor(name, _key(saved), pattern, saved.to(tensor.dtype))
    results = converter.convert(name, model=model, config=model.config)
    if isinstance(results, tuple):  # transformers 5.0 returns its errors too
        results = results[0]
    return {
        key: result[0] if isinstance(result, list) else result for key, result in results.items()
    }


def _key(tensor: Tensor) -> str:
    """Return the key that `tensor` has in the checkpoint."""
    return next((saved.key for saved in saved_in(view_of(tensor))), "an empty tensor")
