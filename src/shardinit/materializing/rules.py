"""`rules=`: initialisers that take the place of some tensors' recipes or values."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from shardinit._torch import parameter_dict
from shardinit.deferred import record_initialiser
from shardinit.errors import ConfigError
from shardinit.init import create_init_fn
from shardinit.layout import global_shape_of
from shardinit.materializing.live import check_writable
from shardinit.materializing.rows import announce_write
from shardinit.model import ModelTensor, join, match_tensors
from shardinit.recipe import Recipe

Rules = Mapping[str, str | Callable[[Tensor], object]]


def apply_rules(
    model: nn.Module, targets: list[ModelTensor], rules: Rules
) -> dict[ModelTensor, Recipe]:
    """Return a recipe for each of `targets` that a rule matches. The first such rule counts."""
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must map patterns to initialisers, not be {rules!r}.")
    names = dict.fromkeys(name for target in targets for name in target.names) if rules else {}
    recipes = {}
    for pattern, rule in rules.items():
        function = create_init_fn(rule) if isinstance(rule, str) else rule
        if not callable(function):
            raise TypeError(f"rules[{pattern!r}] must be a function or a string, not {rule!r}.")
        matched = match_tensors(pattern, model, names)
        _check_takes_effect(pattern, targets, matched)
        for target in targets:
            if target not in recipes and not matched.isdisjoint(target.names):
                if not target.tensor.is_meta:
                    check_writable(target)
                    announce_write(target.tensor)
                shape, dtype = global_shape_of(target.tensor), target.tensor.dtype
                try:
                    recipes[target] = record_initialiser(
                        function,
                        shape,
                        dtype,
                        target.name,
                        is_parameter=target.slots[0].kind == "parameter",
                    )
                except Exception as error:
                    error.add_note(f"In the rule {pattern!r}, for {target.name} {list(shape)}.")
                    raise
    return recipes


def _check_takes_effect(pattern: str, targets: list[ModelTensor], matched: set[str]) -> None:
    """Raise if the rule matches a weight that `forward` computes from other parameters."""
    for slot in (target.slots[0] for target in targets):
        if slot.kind != "attribute" or slot.name not in matched:
            continue
        # Torch's older reparametrisations keep `weight` as an attribute beside these.
        sources = [
            join(slot.module_name, path)
            for path in (f"{slot.path}_{suffix}" for suffix in ("g", "v", "orig"))
            if path in parameter_dict(slot.module)
        ]
        if sources and matched.isdisjoint(sources):
            raise ConfigError(
                f"The rule {pattern!r} would do nothing: forward computes {slot.name} anew from "
                f"{' and '.join(sources)}. Initialise the weight inside defer, before you "
                "reparametrise it, or write rules for those."
            )
