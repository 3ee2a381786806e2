"""Saved tensors that nothing reads. Some show that the checkpoint is of another architecture."""

import re
from collections.abc import Collection, Mapping

from torch import nn

from shardinit._torch import buffer_dict, child_dict, non_persistent_buffers, parameter_dict
from shardinit.deferred import Built, built_of
from shardinit.messages import listed
from shardinit.model import canonical, named_modules, parents, without_indices

_MAX_SHOWN_PREFIXES = 8


def unplaced_message(model: nn.Module, unread: Mapping[str, str], keys: Collection[str]) -> str:
    """Empty unless `model` ought to have a place for one of the `unread` tensors.

    `unread` maps each one's key to the name that it would have in `model`. `keys` are all the
    checkpoint's.
    """
    modules = dict(named_modules(model)) if unread else {}
    offenders = []
    verdicts: dict[tuple[object, ...], bool] = {}
    for key, name in unread.items():
        owner = next(path for path in parents(name) if path in modules) if name else ""
        rest = name.removeprefix(owner).removeprefix(".")
        part, dot, _ = rest.partition(".")
        # Beside the model, a file may hold other heads, other models and counters.
        at_top = not owner or rest == canonical(key)
        if (case := (owner, part, dot, at_top)) not in verdicts:
            verdicts[case] = _lacks(modules, owner, part, is_module=bool(dot), at_top=at_top)
        if verdicts[case]:
            offenders.append(key)
    if not offenders:
        return ""
    return (
        f"the model has no place for {len(offenders)} of the saved tensors: {listed(offenders)}. "
        "Build it with the config that the checkpoint was saved from. If you mean to leave them "
        f"out, pass key_map={_dropping(offenders, keys)}, or add that to your own."
    )


def _lacks(
    modules: Mapping[str, nn.Module], owner: str, part: str, *, is_module: bool, at_top: bool
) -> bool:
    """Whether the module at `owner` should have a child, or else a tensor, called `part`."""
    module = modules[owner]
    records = _records(modules, owner)
    if is_module:
        siblings = (built_of(child) for child in module.children())
        if (
            part in child_dict(module)  # torch keeps the name of a child that was set to None
            or any(part in built.children for built in records)
            or any(built and part in (built.sibling_names or ()) for built in siblings)
        ):
            return False
    elif part in non_persistent_buffers(module) or any(part in built.tensors for built in records):
        return False
    if built_of(module) is None and _looks_cut(module):
        return False
    if not at_top or part.isdigit():
        return True
    declared = {*parameter_dict(module).keys(), *buffer_dict(module).keys(), *vars(module), "bias"}
    return not is_module and part in declared


def _records(modules: Mapping[str, nn.Module], path: str) -> set[Built]:
    """The records of the module at `path`, and of all that were there before it."""
    records: set[Built] = set()
    if path:
        parent, _, part = path.rpartition(".")
        records.update(*(above.children.get(part, ()) for above in _records(modules, parent)))
    return records | {built} if (built := built_of(modules[path])) else records


def _looks_cut(module: nn.Module) -> bool:
    """Whether it is a stand-in such as `nn.Identity`, or a dict, in which a cut leaves no trace."""
    if isinstance(module, nn.ModuleDict):
        return True
    return not any(len(of(module).keys()) for of in (parameter_dict, buffer_dict, child_dict))


def _dropping(dropped: Collection[str], keys: Collection[str]) -> str:
    """The source of a `key_map` that leaves out `dropped`, and no other of `keys`."""
    kept = {"", *(head for key in set(keys).difference(dropped) for head in (key, *parents(key)))}
    shortest = (min({key, *parents(key)} - kept, key=len, default=key) for key in dropped)
    heads = list(dict.fromkeys(shortest))
    if len(heads) <= _MAX_SHOWN_PREFIXES:
        return repr(dict.fromkeys(heads))
    kept_shapes = set(map(without_indices, kept))
    patterns: dict[str, list[str]] = {}
    for head in heads:
        if (shape := without_indices(head)) not in kept_shapes:
            patterns[r"\d+".join(map(re.escape, shape.split("{*}")))] = []
        else:
            parent, dot, last = head.rpartition(".")
            patterns.setdefault(re.escape(parent + dot), []).append(re.escape(last))
    choices = "|".join(p + f"({'|'.join(ends)})" * bool(ends) for p, ends in patterns.items())
    return f'lambda key: None if re.match(r"({choices})(\\.|$)", key) else key'
