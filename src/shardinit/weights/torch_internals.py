"""The private parts of DTensor and FSDP2 that giving a shard its memory relies on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardinit.recipe.torch_internals import swap_contents


@dataclass(frozen=True)
class FsdpShard:
    """FSDP2's record of one parameter."""

    _record: Any

    @property
    def padded_numel(self) -> int:
        return int(self._record.padded_sharded_param_size.numel())

    @property
    def is_offloaded(self) -> bool:
        return bool(self._record.offload_to_cpu)

    @property
    def is_pinned(self) -> bool:
        return bool(self._record.pin_memory)

    def use(self, padded: Tensor) -> None:
        """Say that the parameter lies in `padded`, or FSDP2 copies an uneven shard to pad it."""
        self._record._sharded_param_data = padded
        self._record.reset_sharded_param()


def fsdp_shards(model: nn.Module) -> dict[int, FsdpShard]:
    """By the id of each parameter that FSDP2 manages."""
    shards = {}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            several = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one at most
            for group in filter(None, [state._fsdp_param_group] if several is None else several):
                for record in group.fsdp_params:
                    owner = record._module_info
                    shards[id(owner.module._parameters.get(owner.param_name))] = FsdpShard(record)
    return shards


def local_of(tensor: DTensor) -> Tensor:
    return tensor._local_tensor


def placed_like(tensor: DTensor, local: Tensor) -> DTensor:
    """Unlike `from_local`, this keeps the order of shards, and leaves `local` on its device."""
    with torch.no_grad():
        return DTensor(local, tensor._spec, requires_grad=False)


def install(tensor: Tensor, values: Tensor) -> None:
    """Make the object `tensor`, to which optimisers and hooks refer, hold `values`."""
    swap_contents(tensor, values)
    if isinstance(tensor, DTensor) and isinstance(values, DTensor):
        tensor._local_tensor = values._local_tensor
