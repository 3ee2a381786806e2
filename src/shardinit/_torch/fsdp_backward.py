"""Hooks around FSDP2's reduction of gradients, which has no public ones.

From torch 2.13, `set_reduce_scatter_unused_params` sends zeros for unused parameters. But it does
not tell which those were, and it fails on gradients that were accumulated in `reduce_dtype`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from shardinit._torch import internals
from shardinit._torch.compiler import uncompiled
from shardinit._torch.fsdp import param_groups

_NOTE = "_shardinit_note"


def check_reduction_hooks() -> None:
    """Raise if this torch lacks a method that `FsdpGroup` wraps."""
    for step in internals.REDUCTION_STEPS:
        step.place()


@dataclass
class FsdpGroup:
    """The parameters of one unit that FSDP2 gathers and reduces together."""

    _state: Any
    _group: Any

    @classmethod
    def of(cls, unit: nn.Module) -> list["FsdpGroup"]:
        state = unit._get_fsdp_state()  # type: ignore[operator]
        return [cls(state, group) for group in param_groups(state)]

    @property
    def note(self) -> Any:
        """The caller's own record, which lives as long as FSDP2's group. At first None."""
        return vars(self._group).get(_NOTE)

    @note.setter
    def note(self, value: object) -> None:
        vars(self._group)[_NOTE] = value

    @property
    def parameters(self) -> list[Tensor]:
        """The sharded parameters, which the optimiser steps."""
        return [record.sharded_param for record in self._group.fsdp_params]

    @property
    def mesh(self) -> DeviceMesh:
        """The data-parallel ranks: one axis, or two for HSDP."""
        mesh: DeviceMesh = self._group.mesh_info.mesh
        return mesh

    @property
    def is_gathered(self) -> bool:
        return bool(self._group.is_unsharded)

    @property
    def is_in_backward(self) -> bool:
        return self._group._training_state is not TrainingState.IDLE

    @property
    def reduces(self) -> bool:
        """False after `set_requires_gradient_sync(False)`."""
        return bool(self._group.reduce_grads)

    @property
    def reduces_over_replicas(self) -> bool:
        """False also after `set_requires_all_reduce(False)`."""
        return self.reduces and bool(self._group.all_reduce_grads)

    def under_same_root(self) -> Iterator["FsdpGroup"]:
        """Yield the groups that finish a backward together, the last to do so first."""
        for state in reversed(self._state._state_ctx.all_states):
            yield from (FsdpGroup(state, group) for group in reversed(param_groups(state)))

    def with_gradients(self) -> set[int]:
        """Return the indices of the parameters for which this rank has a gradient to reduce."""
        return {i for i, record in self._gathered() if _has_gradient(record)}

    def add_zero_gradients(self) -> set[int]:
        """Give zeros to the trainable parameters that have no gradient. Returns their indices."""
        records, added = dict(self._gathered()), set()
        for index, record in records.items():
            if record._unsharded_param.requires_grad and not _has_gradient(record):
                record._unsharded_param.grad = _zero_gradient(record._unsharded_param)
                added.add(index)
        if any(map(_is_accumulated, records.values())):  # FSDP2 reduces only one dtype
            for record in records.values():
                if not _is_accumulated(record):
                    record.to_accumulated_grad_if_needed()
        return added

    def around_reduction(self, hook: Callable[[Callable[[], None]], None]) -> None:
        """Call `hook(reduce)` each time that a backward has passed the unit, or has ended."""
        original = self._group.post_backward

        def post_backward(*args: Any, **kwargs: Any) -> None:
            if self._state._is_root:
                self._reduce_inner_units()
            hook(lambda: original(*args, **kwargs))

        self._group.post_backward = uncompiled(post_backward)

    def after_backward(self, hook: Callable[[], None]) -> None:
        """Call `hook` once the current stream has waited for the group's reductions."""
        original = self._group.finalize_backward

        def finalize_backward(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            hook()

        self._group.finalize_backward = uncompiled(finalize_backward)

    def _reduce_inner_units(self) -> None:
        """Reduce the units that still wait, so that all ranks reduce them before the root.

        FSDP2 reduces a unit after the root if its inputs need no gradient. That differs between
        ranks if only some call a trainable tower beside frozen embeddings.
        """
        for other in self.under_same_root():
            is_waiting = other._group._training_state is TrainingState.PRE_BACKWARD
            if is_waiting and other._state is not self._state:
                other._group.post_backward()

    def _gathered(self) -> Iterator[tuple[int, Any]]:
        """Yield the records of the parameters that were ever gathered, with their indices."""
        for index, record in enumerate(self._group.fsdp_params):
            if hasattr(record, internals.GATHERED.name):  # FSDP2 sets it in the first gather
                yield index, record
            elif self.is_gathered:
                internals.GATHERED.read(record)  # which raises


@contextlib.contextmanager
def without_gradient_hooks(parameters: list[Tensor]) -> Iterator[None]:
    """Hide the hooks of `register_post_accumulate_grad_hook`, which FSDP2 calls itself."""
    hidden = [(hooks, dict(hooks)) for hooks in map(gradient_hooks, parameters)]
    try:
        for hooks, _ in hidden:
            hooks.clear()
        yield
    finally:
        for hooks, before in hidden:
            hooks.update(before)


def gradient_hooks(parameter: Tensor) -> dict[int, Callable[[Tensor], None]]:
    return parameter._post_accumulate_grad_hooks or {}


def _has_gradient(record: Any) -> bool:
    return record._unsharded_param.grad is not None or _is_accumulated(record)


def _is_accumulated(record: Any) -> bool:
    """Whether an earlier backward left its gradient beside the parameter, in `reduce_dtype`."""
    return _accumulates_apart() and record.unsharded_accumulated_grad is not None


_accumulates_apart = functools.cache(internals.ACCUMULATE.is_present)


def _zero_gradient(parameter: Any) -> Tensor:
    """Return zeros of a plain class. `zeros_like` would give a quantised parameter's own."""
    dtype = parameter.grad_dtype or parameter.dtype
    if isinstance(parameter, dtensor.DTensor):
        mesh, placements = parameter.device_mesh, parameter.placements
        return dtensor.zeros(parameter.shape, dtype=dtype, device_mesh=mesh, placements=placements)
    return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
