"""TorchRec's nested optimisers, and their schedulers, as `State`s that hold under any plan.

The plan decides how many fused optimisers a rank has, so no position in a list of groups counts.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import (
    CombinedOptimizer,
    KeyedOptimizer,
    KeyedOptimizerWrapper,
    OptimizerWrapper,
)

from shardinit.integrations.torchrec import internals
from shardinit.integrations.torchrec.fused_state import FusedState, fused_tables
from shardinit.messages import listed
from shardinit.training import Entry, NestedState, ObjectState, OptimizerState, SavedEntries, State

# The lists in torch's schedulers that have an item for each group.
_BY_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)


def state_of(value: Any, stages: Sequence[nn.Module]) -> State | None:
    """Return the `State` of an optimiser or a scheduler that has to do with TorchRec."""
    if isinstance(value, KeyedOptimizer):
        found = list(optimizers_in(value))
        wrappers = [each for each in found if isinstance(each, OptimizerWrapper)]
        return NestedState(
            {f"wrappers/{at}": _WrapperState(each) for at, each in enumerate(wrappers)}
            | {f"dense/{at}": _dense_state(each, stages) for at, each in enumerate(_dense(value))}
            | {"fused": FusedState(stages, found)}
        )
    if isinstance(value, Optimizer):
        return _torch_state(value, stages) if fused_tables(stages) else None
    is_scheduler = isinstance(getattr(value, "optimizer", None), KeyedOptimizer)
    return _SchedulerState(value, stages) if is_scheduler else None


def optimizers_in(value: object) -> Iterator[Any]:
    """Yield an optimiser, and all that it combines or wraps."""
    if isinstance(value, Optimizer):
        yield value
    if isinstance(value, CombinedOptimizer):
        for _, inner in value.optimizers:
            yield from optimizers_in(inner)
    elif isinstance(value, KeyedOptimizerWrapper | OptimizerWrapper):
        yield from optimizers_in(internals.WRAPPED_OPTIMIZER.read(value))


def _dense(optimizer: Optimizer) -> list[Optimizer]:
    others = (CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper, FusedOptimizer)
    return [each for each in optimizers_in(optimizer) if not isinstance(each, others)]


def _dense_state(optimizer: Optimizer, stages: Sequence[nn.Module]) -> State:
    if isinstance(optimizer, KeyedOptimizer):  # of the user's own class
        return ObjectState(optimizer)
    state = _torch_state(optimizer, stages)
    state.is_scheduled = True  # any scheduler of the whole knows these groups by position
    return state


def _torch_state(optimizer: Optimizer, stages: Sequence[nn.Module]) -> OptimizerState:
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        return OptimizerState(optimizer.optim, stages, whole=optimizer)
    return _TorchState(optimizer, stages)


class _TorchState(OptimizerState):
    """A `torch.optim` optimiser, without any fused tables that it was given and never updates."""

    def entries(self) -> Mapping[str, Entry]:
        with self._narrowed():
            return super().entries()

    def check(self, saved: SavedEntries) -> None:
        with self._narrowed():
            super().check(saved)

    def start(self) -> None:
        with self._narrowed():
            super().start()

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        with self._narrowed():
            restored = super().restore(saved)

        def load() -> None:
            with self._narrowed():
                restored()

        return load

    @contextmanager
    def _narrowed(self) -> Iterator[None]:
        """Lend the optimiser narrower groups and state, and then update its own in place.

        Torch's load would replace them, while TorchRec's wrappers keep references to them.
        """
        optimizer = self._optimizer
        groups, state = optimizer.param_groups, optimizer.state
        fused = {each.table.parameter for each in fused_tables(self._stages).values()}
        optimizer.param_groups = [
            group | {"params": [p for p in group["params"] if p not in fused]} for group in groups
        ]
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        lent = {key: v for key, v in state.items() if key in held or not isinstance(key, Tensor)}
        optimizer.state = defaultdict(dict, lent)
        try:
            yield
        finally:
            for group, now in zip(groups, optimizer.param_groups, strict=False):
                group.update(now, params=group["params"])
            groups += optimizer.param_groups[len(groups) :]
            for key in lent.keys() - optimizer.state.keys():
                del state[key]
            state.update(optimizer.state)
            optimizer.param_groups, optimizer.state = groups, state


class _WrapperState(State):
    """What a wrapper keeps under parameters of its own, as `WarmupOptimizer` does its count."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def entries(self) -> Mapping[str, Entry]:
        state = {key: self._wrapper.state.get(own) for key, own in self._own().items()}
        return {"state": Entry(state)}

    def check(self, saved: SavedEntries) -> None:
        if changed := sorted(saved.peek("state").keys() ^ self._own().keys()):
            problem = f"only one of the two runs has {listed(changed)}"
            raise saved.refusal(problem, "Wrap the optimiser as the saved run did")

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        read = saved.read("state")

        def load() -> None:
            for key, own in self._own().items():
                self._wrapper.state.pop(own, None)
                if read[key] is not None:
                    self._wrapper.state[own] = read[key]
            self._wrapper.post_load_state_dict()

        return load

    def _own(self) -> dict[str, Tensor]:
        grouped = {id(p) for group in self._wrapper.param_groups for p in group["params"]}
        return {key: p for key, p in self._wrapper.params.items() if id(p) not in grouped}


class _SchedulerState(State):
    """A scheduler, with what it has for each group under the names of that group's tables."""

    depends_on_layout = True

    def __init__(self, scheduler: Any, stages: Sequence[nn.Module]) -> None:
        self._scheduler, self._stages = scheduler, stages

    def entries(self) -> Mapping[str, Entry]:
        state = copy.deepcopy(self._scheduler.state_dict())
        lists = dict(_lists_by_group(state))
        entries = {
            path: Entry({key: items[at] for key, items in lists.items()})
            for at, paths in enumerate(self._paths())
            for path in paths
        }
        for items in lists.values():
            items.clear()
        return entries | {"state_dict": Entry(state)}

    def check(self, saved: SavedEntries) -> None:
        for path in ("state_dict", *(path for paths in self._paths() for path in paths)):
            saved.peek(path)

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        state, groups = saved.read("state_dict"), [saved.read(p[0]) for p in self._paths()]
        for key, items in _lists_by_group(state):
            items += [group[key] for group in groups]
        return lambda: self._scheduler.load_state_dict(state)

    def _paths(self) -> list[list[str]]:
        """Return the entries of each group, in the optimiser's order."""
        optimizer, paths = self._scheduler.optimizer, defaultdict(list)
        for name, each in fused_tables(self._stages, list(optimizers_in(optimizer))).items():
            if each.optimizer is not None:
                paths[id(each.optimizer.param_groups[0])].append(f"tables/{name}")
        for at, dense in enumerate(_dense(optimizer)):
            for number, group in enumerate(dense.param_groups):
                paths[id(group)].append(f"dense/{at}/{number}")
        groups = enumerate(optimizer.param_groups)
        return [paths[id(group)] or [f"groups/{at}"] for at, group in groups]


def _lists_by_group(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield the lists with an item for each group, also those of chained schedulers."""
    yield from ((prefix + k, state[k]) for k in _BY_GROUP if isinstance(state.get(k), list))
    for at, inner in enumerate(state.get("_schedulers", ())):
        yield from _lists_by_group(inner, f"{prefix}{at}/")
