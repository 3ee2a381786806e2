"""The state of a `torch.optim` optimiser, by parameter name, so that no position or shard counts.

docs/reference/steps.md lists its entries.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from shardinit._torch import has_own_data, leaves, map_leaves
from shardinit.dtypes import dtype_name
from shardinit.errors import CheckpointError
from shardinit.kernels import allocate
from shardinit.layout import (
    PlainShard,
    global_shape_of,
    has_no_values,
    is_distributed,
    is_plain_shard,
    kind_of,
    local_tensors,
    with_zero_padding_,
)
from shardinit.materializing import reshard
from shardinit.messages import listed
from shardinit.model import parameter_slots
from shardinit.training.encoding import SavedTensor, split_dims
from shardinit.training.states import Entry, SavedEntries, Sharing, State, in_new_memory
from shardinit.training.wrapped_state import check_classes, is_wrapped, unwrapped, wrapped

_MEMBERS = ("params", "param_names")
_IMPLEMENTATION = ("foreach", "fused", "capturable")  # these suit a device, and are the new job's
_PARAMETERS, _WRAPPED = "parameters/", "wrapped/"
_SAME_SET_UP = "Build the optimiser as the saved run did"


def optimizer_state(value: object, stages: Sequence[nn.Module]) -> State | None:
    """Return the `State` of an optimiser, and None for any other object."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if zero and isinstance(value, zero.ZeroRedundancyOptimizer):
        return OptimizerState(value.optim, stages, whole=value)
    return OptimizerState(value, stages) if isinstance(value, Optimizer) else None


class OptimizerState(State):
    """An optimiser. With `whole`, it is this rank's part of that one, with the same groups.

    Attributes:
        is_scheduled: Whether a scheduler is restored too. That knows groups only by position.
    """

    depends_on_layout = True
    is_scheduled = False

    def __init__(
        self, optimizer: Optimizer, stages: Sequence[nn.Module], whole: Optimizer | None = None
    ) -> None:
        self._optimizer, self._stages, self._whole = optimizer, stages, whole or optimizer

    def entries(self) -> Mapping[str, Entry]:
        packed, names = self._optimizer.state_dict(), self._names()
        states, groups = dict(packed["state"]), packed["param_groups"]
        entries = {"class": Entry(type(self._optimizer).__name__)}
        entries["package"] = Entry(_package_of(self._optimizer))
        # Ranks may differ in which shards they quantise, and a global tensor needs all of its own.
        is_by_parts = any(map(is_wrapped, leaves(states, Tensor)))
        for number, group in enumerate(groups):
            if self._whole is not self._optimizer:
                group = group | _options(self._whole.param_groups[number])
            entries[f"groups/{number}"] = Entry(_options(group))
        for number, at, parameter, known_as in self._members(names):
            state = states.pop(groups[number]["params"][at], {})
            if is_by_parts and (parts := _by_parts(state, parameter)):
                is_sharded = is_distributed(parameter)
                sharing = Sharing.ALWAYS_BY_RANK if is_sharded else Sharing.ONCE_OR_BY_RANK
                entries[_WRAPPED + known_as[0]] = Entry(parts, sharing)
                state = {key: each for key, each in state.items() if key not in parts}
            if is_plain_shard(parameter):
                state = _with_windows(state, parameter)
            value = {"group": number, "state": state, "parameter": _facts(parameter)}
            if parameter not in names:  # as a master copy, which nothing else would save
                value["value"] = parameter
            is_local = is_distributed(parameter) and any(
                map(_may_be_a_shard, leaves(state, Tensor))
            )
            sharing = Sharing.ALWAYS_BY_RANK if is_local else Sharing.ONCE_OR_BY_RANK
            entries[_PARAMETERS + known_as[0]] = Entry(value, sharing)
        other = {key: value for key, value in packed.items() if key != "param_groups"}
        entries["other"] = Entry(other | {"state": states})
        return entries

    def check(self, saved: SavedEntries) -> None:
        if (was := saved.peek("class")) != (now := type(self._optimizer).__name__):
            raise saved.refusal(f"it was saved from {was}, and is now {now}", f"Use {was}")
        was, now = saved.peek("package"), _package_of(self._optimizer)
        if was != now and "torch" in (was, now):  # a user's own class may move between modules
            problem = f"it was saved from {was}'s {saved.peek('class')}, and is now {now}'s"
            raise saved.refusal(problem, f"Use {was}'s")
        paths, groups = self._matched(saved)
        numbers = [number for number, _ in groups]
        if self.is_scheduled and any(n not in (at, None) for at, n in enumerate(numbers)):
            problem = f"its groups had the positions {numbers}, and its scheduler goes by those"
            raise saved.refusal(problem, _SAME_SET_UP)
        for parameter, path in paths.items():
            if (own := _wrapped_path(path)) in saved.paths():
                for parts in saved.peek(own).values():
                    check_classes(parts)
                if (saved.peek(path)["parameter"]["split_dims"] is None) == is_distributed(
                    parameter
                ):
                    problem = f"the state of {path.removeprefix(_PARAMETERS)} is quantised"
                    raise saved.refusal(problem, "Shard the model as the saved run did")
        saved.peek("other")

    def start(self) -> None:
        """Make anew the state that a constructor made from meta parameters, as Adagrad's does."""
        optimizer = self._optimizer
        if any(map(has_no_values, leaves(list(optimizer.state.values()), Tensor))):
            taken = inspect.signature(type(optimizer)).parameters
            options = {key: value for key, value in optimizer.defaults.items() if key in taken}
            optimizer.state = type(optimizer)([*map(dict, optimizer.param_groups)], **options).state

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        optimizer = self._optimizer
        paths, groups = self._matched(saved)
        states: dict[Tensor, Any] = {}
        packed_groups = []
        for at, (number, parameters) in enumerate(groups):
            now = self._whole.param_groups[at] if at < len(optimizer.param_groups) else {}
            options = _options(now)
            if number is not None:
                options |= saved.read(f"groups/{number}", _in_place_if_possible, now)
                options |= {key: now[key] for key in _IMPLEMENTATION if key in now}
            start = len(states)
            for parameter in parameters:
                place = functools.partial(_beside, parameter, saved.peek(paths[parameter]))
                like = {"state": optimizer.state.get(parameter), "value": parameter}
                states[parameter] = saved.read(paths[parameter], place, like)["state"]
            packed_groups.append(options | {"params": list(range(start, len(states)))})
        other, names = saved.read("other"), self._names()
        by_parts = {
            parameter: saved.read(own, functools.partial(_as_saved, parameter, saved.peek(path)))
            for parameter, path in paths.items()
            if saved.can_read(own := _wrapped_path(path))
        }

        def load() -> None:
            is_named = "param_names" in optimizer.param_groups[0]  # then all groups must be
            for _, parameters in groups[len(optimizer.param_groups) :]:
                members = [(names[each][0], each) if is_named else each for each in parameters]
                optimizer.add_param_group({"params": members})
            packed = other["state"] | {at: s for at, s in enumerate(states.values()) if s}
            optimizer.load_state_dict(other | {"state": packed, "param_groups": packed_groups})
            for group, options in zip(self._whole.param_groups, packed_groups, strict=True):
                group.update(_options(options))  # torch copies them, and a graph may hold the lr
            for parameter, state in states.items():
                if state and parameter in optimizer.state:
                    facts = saved.peek(paths[parameter])["parameter"]
                    _undo_casts(optimizer.state[parameter], state, parameter, facts)
            for parameter, state in by_parts.items():
                for key, parts in state.items():
                    optimizer.state[parameter][key] = wrapped(parts, parameter)

        return load

    def _names(self) -> dict[Tensor, list[str]]:
        names: dict[Tensor, list[str]] = {}
        for stage in self._stages:
            reshard(stage)
            for parameter, slots in parameter_slots(stage).items():
                names.setdefault(parameter, []).extend(slot.name for slot in slots)
        return names

    def _members(
        self, names: Mapping[Tensor, list[str]]
    ) -> Iterator[tuple[int, int, Tensor, list[str]]]:
        """Yield each parameter's group, its place there, the parameter, and its names."""
        for number, group in enumerate(self._optimizer.param_groups):
            for at, parameter in enumerate(group["params"]):
                if parameter not in names and has_no_values(parameter):
                    raise CheckpointError(
                        "The optimiser has meta parameters that are not the model's. Make it "
                        "after you shard the model, since sharding replaces the parameters. If "
                        "sharding parts a tie, make it after materialize, which joins that."
                    )
                yield number, at, parameter, names.get(parameter) or [f"#{number}.{at}"]

    def _matched(
        self, saved: SavedEntries
    ) -> tuple[dict[Tensor, str], list[tuple[int | None, list[Tensor]]]]:
        """Return each parameter's entry, and each group's saved number with its parameters.

        The groups that the saved run added as it went come last.
        """
        names, known = self._names(), saved.paths()

        def path_of(known_as: Sequence[str]) -> str | None:
            return next((path for n in known_as if (path := _PARAMETERS + n) in known), None)

        paths: dict[Tensor, str] = {}
        numbers: dict[int, int] = {}
        new, moved = [], []
        for number, _, parameter, known_as in self._members(names):
            if (path := path_of(known_as)) is None:
                new.append(known_as[0])
                continue
            paths[parameter], entry = path, saved.peek(path)
            if numbers.setdefault(number, entry["group"]) != entry["group"]:
                moved.append(known_as[0])
            if (was := entry["parameter"]["shape"]) != (now := list(global_shape_of(parameter))):
                problem = f"{known_as[0]} had the shape {was}, and now has {now}"
                raise saved.refusal(problem, "Build the model as the saved run did")
            if is_plain_shard(parameter) and not _can_be_cut(entry, saved.tensors(path)):
                problem = f"the state of {known_as[0]} has no value for each element to shard by"
                raise saved.refusal(problem, "Shard the model as the saved run did")
        if new:
            raise saved.refusal(f"the saved optimiser did not have {listed(new)}", _SAME_SET_UP)
        if moved:
            raise saved.refusal(f"{listed(moved)} had another group", _SAME_SET_UP)
        groups: list[tuple[int | None, list[Tensor]]] = [
            (numbers.get(at, at if saved.can_read(f"groups/{at}") else None), group["params"])
            for at, group in enumerate(self._optimizer.param_groups)
        ]
        held = {parameter for group in self._whole.param_groups for parameter in group["params"]}
        added: dict[int, list[Tensor]] = {}
        for parameter, known_as in names.items():
            if parameter not in held and (path := path_of(known_as)) and saved.can_read(path):
                paths[parameter] = path
                added.setdefault(saved.peek(path)["group"], []).append(parameter)
        may_add = self._whole is self._optimizer
        taken = [n for n in added if n < len(groups) or n in numbers.values() or not may_add]
        if lost := [names[parameter][0] for number in taken for parameter in added[number]]:
            raise saved.refusal(f"the optimiser no longer has {listed(lost)}", _SAME_SET_UP)
        groups += sorted(added.items(), key=lambda item: item[0])
        for saved_number, _ in groups:
            if saved_number is not None:
                saved.peek(f"groups/{saved_number}")
        return paths, groups


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _package_of(optimizer: Optimizer) -> str:
    return type(optimizer).__module__.partition(".")[0]


def _wrapped_path(path: str) -> str:
    return _WRAPPED + path.removeprefix(_PARAMETERS)


def _by_parts(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    return {
        key: unwrapped(each, parameter)
        for key, each in state.items()
        if isinstance(each, DTensor) or is_wrapped(each)
    }


def _facts(parameter: Tensor) -> dict[str, object]:
    """Return what tells, in another layout, how each tensor of state relates to its parameter."""
    return {
        "shape": list(global_shape_of(parameter)),
        "dtype": dtype_name(parameter.dtype),
        "device": parameter.device.type,
        "split_dims": split_dims(parameter),
    }


def _with_windows(state: Mapping[str, Any], parameter: Tensor) -> Any:
    """Return the state of a plain shard with that shard's windows, if it is all by element."""
    if any(each.ndim and each.shape != parameter.shape for each in leaves(state, Tensor)):
        return state
    shard = PlainShard.of(parameter)
    return map_leaves(state, Tensor, lambda each: shard.mark_(each.detach()) if each.ndim else each)


def _can_be_cut(entry: Mapping[str, Any], state: Sequence[SavedTensor]) -> bool:
    """Return whether a plain shard can take this state: its own, or windows of its whole shape."""
    facts = entry["parameter"]
    shapes = ([*each.values.shape] for each in state)
    return facts["split_dims"] == [] or all(shape in ([], facts["shape"]) for shape in shapes)


def _may_be_a_shard(tensor: Tensor) -> bool:
    """Return whether this state of a sharded parameter may describe only this rank's part."""
    return tensor.ndim > 0 and not is_distributed(tensor)


def _fits(like: object, saved: SavedTensor, dtype: torch.dtype) -> TypeGuard[Tensor]:
    if not isinstance(like, Tensor) or like.layout != torch.strided or has_no_values(like):
        return False
    return (like.shape, like.dtype) == (saved.values.shape, dtype)


def _in_place_if_possible(saved: SavedTensor, like: object) -> Tensor:
    return like if _fits(like, saved, saved.values.dtype) else in_new_memory(saved)


def _stayed_on_the_host(device: str, facts: Mapping[str, Any]) -> bool:
    return device == "cpu" and facts["device"] != "cpu"


def _as_saved(
    parameter: Tensor, entry: Mapping[str, Any], saved: SavedTensor, like: object
) -> Tensor:
    device = "cpu" if _stayed_on_the_host(saved.device, entry["parameter"]) else parameter.device
    return allocate(saved.values.shape, saved.values.dtype, device)


def _empty_like(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Return memory as `torch.empty_like` does, but if possible on huge pages."""

    def memory_for(local: Tensor) -> Tensor:
        return allocate(local.shape, dtype, local.device)

    is_plain = all(has_own_data(each) and each.is_contiguous() for each in local_tensors(parameter))
    if not is_plain or dtype != parameter.dtype:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    kind = kind_of(parameter)
    return kind.allocate(parameter, memory_for) if kind else memory_for(parameter)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _shard_like(parameter: Tensor, dtype: torch.dtype, like: object) -> Tensor:
    """Return memory with the windows of a plain shard: that of `like`, if it fits."""
    shard, local = PlainShard.of(parameter), parameter.detach()
    if isinstance(like, Tensor) and _kind(like) == (local.shape, dtype, local.device, local.layout):
        return shard.mark_(like.detach())
    return with_zero_padding_(shard.mark_(_empty_like(local, dtype)))


def _beside(
    parameter: Tensor, entry: Mapping[str, Any], saved: SavedTensor, like: object
) -> Tensor:
    """Return the memory for one tensor of the state of `parameter`, in its present layout."""
    facts, shape, dtype = entry["parameter"], saved.values.shape, saved.values.dtype
    if shape and dtype_name(dtype) == facts["dtype"]:
        dtype = parameter.dtype
    if like is parameter:
        return parameter
    is_by_element = shape == global_shape_of(parameter) and saved.split_dims == facts["split_dims"]
    if shape and is_by_element and is_plain_shard(parameter):
        return _shard_like(parameter, dtype, like)
    if _fits(like, saved, dtype):  # so that a live optimiser's state is not held twice
        return like
    was_plain = saved.split_dims is None
    if was_plain and (not shape or _stayed_on_the_host(saved.device, facts)):
        return in_new_memory(saved)
    if is_by_element:
        return _empty_like(parameter, dtype)
    if not isinstance(parameter, DTensor) or (was_plain and facts["split_dims"] is not None):
        return torch.empty(shape, dtype=dtype, device=parameter.device)
    mesh, dims = parameter.device_mesh, saved.split_dims or ()
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    if len(placements) != mesh.ndim:
        placements = [Replicate()] * mesh.ndim
    return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def _undo_casts(loaded: Any, read: Any, parameter: Tensor, facts: Mapping[str, Any]) -> Any:
    """Return `loaded` as it was read, where torch has cast it to the parameter's dtype or device.

    That would round float32 moments of a bfloat16 parameter. Torch also garbles strings.
    """
    if isinstance(read, Tensor) and isinstance(loaded, Tensor) and read.shape == loaded.shape:
        if _stayed_on_the_host(read.device.type, facts) and loaded.dtype == parameter.dtype:
            return read
        return read.to(loaded.device) if loaded.dtype == parameter.dtype != read.dtype else loaded
    if isinstance(read, dict) and isinstance(loaded, dict):
        for key in (read.keys() & loaded.keys()) - {"step"}:  # torch knows where that belongs
            loaded[key] = _undo_casts(loaded[key], read[key], parameter, facts)
    elif type(read) in (list, tuple) and type(loaded) is type(read) and len(read) == len(loaded):
        pairs = zip(loaded, read, strict=True)
        return type(read)(_undo_casts(a, b, parameter, facts) for a, b in pairs)
    return read if isinstance(read, str) else loaded
