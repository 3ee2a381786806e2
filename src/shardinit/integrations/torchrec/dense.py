"""The part of a model that TorchRec does not shard."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionCollection

from shardinit._torch import child_dict
from shardinit.errors import ConfigError
from shardinit.integrations.torchrec.tables import COLLECTIONS, Table

# TorchRec builds these again for each shard, and must never hold them whole.
_SPARSE = (*COLLECTIONS, ManagedCollisionCollection)


class _Absent(nn.Identity):
    """Takes a sparse module's place. A load accepts the keys under an `Identity` as cut."""

    forward = nn.Module.forward  # which raises

    def reset_parameters(self) -> None:
        """Parents pass the call on, and TorchRec's collections ignore it on meta too."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{name} of an embedding collection cannot be reached while distribute fills the dense "
            "parts. A table takes its values from the init_fn of its config: set them there."
        )


@contextmanager
def without(module: nn.Module, kinds: tuple[type[nn.Module], ...]) -> Iterator[None]:
    """For the block, put an empty module in the place of each that is of one of `kinds`."""
    with ExitStack() as undo:
        for parent in list(module.modules()):
            for name, child in list(child_dict(parent).items()):
                if isinstance(child, kinds):
                    undo.callback(parent.add_module, name, child)
                    parent.add_module(name, _Absent())
        yield


@contextmanager
def dense_part(module: nn.Module, tables: list[Table]) -> Iterator[nn.Module]:
    """Yield `module`, with an empty module in the place of each sparse one."""
    with without(module, _SPARSE):
        dense = _Absent() if isinstance(module, _SPARSE) else module
        names = {id(parameter): name for name, parameter in dense.named_parameters()}
        for table in tables:
            own = f"Table {table.draw_name!r}"
            if (tied := names.setdefault(id(table.holder.weight), own)) != own:
                raise ConfigError(
                    f"{tied} is tied to table {table.name!r}, and TorchRec's sharding would untie "
                    "them. Give it a parameter of its own."
                )
        yield dense
