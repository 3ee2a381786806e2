"""FSDP2's record of a parameter, which has no public interface.

FSDP2 keeps each shard in a buffer that is padded to an even size. To give it a shard without a
copy, one has to allocate that buffer, and put it into the record.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from shardinit._torch import internals
from shardinit._torch.patching import wrap_while_alive


@dataclass(frozen=True)
class FsdpShard:
    """FSDP2's records of one parameter: several, if it was tied after sharding."""

    _records: list[Any]

    @property
    def padded_numel(self) -> int:
        return int(self._records[0].padded_sharded_param_size.numel())

    @property
    def is_offloaded(self) -> bool:
        return bool(self._records[0].offload_to_cpu)

    @property
    def is_pinned(self) -> bool:
        return bool(self._records[0].pin_memory)

    @property
    def memory(self) -> Tensor:
        """The padded buffer that it has now."""
        memory: Tensor = self._records[0]._sharded_param_data
        return memory

    def use(self, padded: Tensor) -> None:
        """Say that the parameter lies in `padded`, or FSDP2 copies an uneven shard to pad it."""
        for record in self._records:
            record._sharded_param_data = padded
            record.reset_sharded_param()


def param_groups(state: Any) -> list[Any]:
    if internals.PARAM_GROUPS.is_present(state):
        return list(filter(None, state._fsdp_param_groups))
    return list(filter(None, [state._fsdp_param_group]))


def checking_shards_while_alive(holder: object, check: Callable[[Tensor], None]) -> None:
    """Until `holder` is freed, give `check` each shard before FSDP2 refuses those on meta."""

    def wrapper(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        for record in group.fsdp_params:
            check(record.sharded_param)
        return original(group, *args, **kwargs)

    wrap_while_alive(holder, *internals.CHECK_NO_META.place(), wrapper)


def fsdp_mesh(unit: nn.Module) -> DeviceMesh | None:
    """A unit's data-parallel mesh. One without parameters of its own takes an inner unit's."""
    states = (m._get_fsdp_state() for m in unit.modules() if isinstance(m, FSDPModule))
    return next((group.mesh_info.mesh for state in states for group in param_groups(state)), None)


def fsdp_shards(model: nn.Module) -> dict[int, FsdpShard]:
    """By the id of each parameter that FSDP2 manages."""
    shards: dict[int, FsdpShard] = {}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            for group in param_groups(module._get_fsdp_state()):
                for record in group.fsdp_params:
                    owner = record._module_info
                    parameter = owner.module._parameters.get(owner.param_name)
                    shards.setdefault(id(parameter), FsdpShard([]))._records.append(record)
    return shards
