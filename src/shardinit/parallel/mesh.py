"""The meshes that a config asks for. Sizes are checked before any group is made."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardinit._torch import inheriting_timeout
from shardinit.parallel.config import ShardConfig, dialect_of, located, refuse
from shardinit.ranks import Ranks, backends_of, fresh_serial, new_group, rank_device


@dataclass(frozen=True)
class DataRanks:
    """The ranks that each train on their own batch: a process group, or the user's mesh."""

    ranks: tuple[int, ...]
    device_type: str
    group: dist.ProcessGroup  # lends its backend and its timeout to new groups
    user_mesh: DeviceMesh | None

    @classmethod
    def of(cls, model: nn.Module, group: dist.ProcessGroup | None, mesh: DeviceMesh | None) -> Self:
        """Return the ranks of a group or a mesh that `calling_ranks` has checked."""
        if not dist.is_initialized():
            raise RuntimeError(
                "shard needs a process group. Start the script with torchrun, and call "
                "torch.distributed.init_process_group() first."
            )
        if mesh is not None:
            ranks = sorted(mesh.mesh.flatten().tolist())
            return cls(tuple(ranks), mesh.device_type, mesh.get_group(0), mesh)
        group = dist.group.WORLD if group is None else group
        assert group is not None
        ranks = dist.get_process_group_ranks(group)
        return cls(tuple(ranks), _device_type(model, group), group, None)

    def check(self, config: ShardConfig) -> None:
        """Raise `ConfigError` for sizes that do not fit these ranks. No collectives."""
        size, shards = len(self.ranks), self._shard_size(config)
        problems = _undivided(config, "expert_parallel_size", size, "data-parallel ranks")
        if self.user_mesh is None:
            problems += _undivided(config, "sharding_size", size, "data-parallel ranks")
        elif config.sharding_size not in ("auto", shards):
            message = (
                f"{config.sharding_size} differs from the {shards} ranks on the last axis of the "
                "mesh. Write 'auto', and for HSDP pass a mesh of two axes: replicate, then shard."
            )
            problems.append(located(config, "sharding_size", message))
        others = dialect_of(config).rank_problems(size)
        problems += [located(config, key, message) for key, message in others.items()]
        refuse(problems or self._reshard_problems(config, shards))

    def dense_mesh(self, config: ShardConfig) -> DeviceMesh:
        rank_device(self.device_type, self.group)  # FSDP2 and new groups use the current device
        if self.user_mesh is not None:
            return self.user_mesh
        shards = self._shard_size(config)
        if shards == len(self.ranks):
            return self._mesh({"shard": shards})
        return self._mesh({"replicate": len(self.ranks) // shards, "shard": shards})

    def expert_meshes(self, config: ShardConfig) -> tuple[DeviceMesh, DeviceMesh]:
        """Return the axis that splits the experts, and the other axes, which FSDP2 takes."""
        ep = config.expert_parallel_size
        rest = len(self.ranks) // ep
        if config.reshard_local_experts or rest == 1:
            axes = {"expert_shard": rest}
        else:
            axes = {"expert_replicate": rest, "expert_shard": 1}
        mesh = self._mesh(axes | {"ep": ep})
        return mesh["ep"], mesh[tuple(axes)]

    def _shard_size(self, config: ShardConfig) -> int:
        if self.user_mesh is not None:
            return self.user_mesh.shape[-1]
        return len(self.ranks) if config.sharding_size == "auto" else config.sharding_size

    def _reshard_problems(self, config: ShardConfig, shards: int) -> list[str]:
        key, value = "reshard_after_forward", config.reshard_after_forward
        if value in (False, True, shards):
            return []
        if len(self.ranks) < dist.get_world_size():  # FSDP2 would hang while it makes the groups
            message = "FSDP2 takes a number only when all ranks shard one model. Write true."
            return [located(config, key, message)]
        return _undivided(config, key, shards, "ranks of a shard group")

    def _mesh(self, axes: dict[str, int]) -> DeviceMesh:
        grid = torch.tensor(self.ranks, device="cpu").view(*axes.values())
        if self.group is dist.group.WORLD and len(self.ranks) == dist.get_world_size():
            with inheriting_timeout(self.group):
                return DeviceMesh(self.device_type, grid, mesh_dim_names=tuple(axes))
        # DeviceMesh(...) needs every rank of the world, each with the same arguments.
        here = (grid == dist.get_rank()).nonzero()[0].tolist()
        lines = [grid[(*here[:i], slice(None), *here[i + 1 :])] for i in range(grid.ndim)]
        callers = calling_ranks(self.group if self.user_mesh is None else None, self.user_mesh)
        serial = fresh_serial(callers)
        groups = [self._group(line.tolist(), f"{serial}.{axis}") for axis, line in enumerate(lines)]
        return DeviceMesh.from_group(groups, self.device_type, grid, mesh_dim_names=tuple(axes))

    def _group(self, ranks: list[int], label: str) -> dist.ProcessGroup:
        if ranks == dist.get_process_group_ranks(self.group):
            return self.group
        backend = (
            None if backends_of(self.group) == backends_of(None) else dist.get_backend(self.group)
        )
        return new_group(ranks, label, self.group, backend)


def calling_ranks(group: dist.ProcessGroup | None, mesh: DeviceMesh | None) -> Ranks:
    """Return the ranks that make this call. With no process group, that is this rank alone."""
    if group is not None and mesh is not None:
        raise ValueError("Pass process_group or mesh, not both.")
    if not dist.is_initialized():
        return Ranks()
    if mesh is not None:
        _check_user_mesh(mesh)
        return Ranks(tuple(mesh.get_all_groups()))
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"process_group must be a group that this rank is in, not {group!r}. "
            "Pass a DeviceMesh as mesh=."
        )
    return Ranks((group,))


def _check_user_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a DeviceMesh, not {type(mesh).__name__}.")
    if mesh.ndim > 2 or (mesh.ndim == 2 and mesh.mesh_dim_names is None):
        raise ValueError(
            "mesh is the data-parallel part of your mesh: one axis, such as mesh['dp'], or two "
            f"named axes, such as mesh['replicate', 'shard']. Got {mesh}."
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in {mesh}. Call shard on its ranks only.")


def _device_type(model: nn.Module, group: dist.ProcessGroup) -> str:
    """Return the accelerator if the model is on it or the group serves it, and else "cpu"."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "cpu"
    is_there = any(parameter.device.type == accelerator.type for parameter in model.parameters())
    is_served = backends_of(group).get(accelerator.type, "gloo") not in ("gloo", "fake")
    return accelerator.type if is_there or is_served else "cpu"


def _undivided(config: ShardConfig, key: str, total: int, what: str) -> list[str]:
    value = getattr(config, key)
    if value == "auto" or total % value == 0:
        return []
    nearest = min((n for n in range(total, 0, -1) if total % n == 0), key=lambda n: abs(n - value))
    message = f"{value} does not divide the {total} {what}. Did you mean {nearest}?"
    return [located(config, key, message)]
