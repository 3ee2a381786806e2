"""The state of the optimisers that are fused into TorchRec's kernels, by table.

A kernel serves whichever tables the plan has put together, so no entry is a kernel's.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer

from shardinit.errors import CheckpointError
from shardinit.integrations.torchrec import internals
from shardinit.integrations.torchrec.torchrec_internals import ShardedTable, sharded_tables
from shardinit.messages import listed
from shardinit.training import Entry, SavedEntries, SavedTensor, Sharing, State, in_new_memory

_TABLES, _KERNELS = "tables/", "kernels/"
_KERNELS_KNOWN = ("fused", "fused_uvm", "fused_uvm_caching")
_COUNTERS = ("iter", "max_counter")  # buffers of FBGEMM's kernel


@dataclass(frozen=True)
class FusedTable:
    """A table with a fused optimiser. On a rank with no shard of it, `optimizer` is None."""

    table: ShardedTable
    optimizer: Any

    @property
    def kernel(self) -> Any:
        return internals.FUSED_KERNEL.read(self.optimizer)

    @property
    def state(self) -> dict[str, Tensor]:
        """The optimiser's sharded tensors, which have values for each row or each element."""
        params, name = self.optimizer.params, self.table.name
        weight = params[self.table.key] if self.table.key in params else params[""]
        state = {k.removeprefix(f"{name}."): v for k, v in self.optimizer.state[weight].items()}
        return {key: tensor for key, tensor in state.items() if key not in _COUNTERS}

    @property
    def columns(self) -> list[int]:
        """The first column of each block of shards."""
        shards = self.table.weight.metadata().shards_metadata  # type: ignore[attr-defined]
        return sorted({shard.shard_offsets[1] for shard in shards})


def fused_tables(
    stages: Sequence[nn.Module], optimizers: Collection[object] | None = None
) -> dict[str, FusedTable]:
    """Return the fused tables by name: all, or those of `optimizers`. All ranks get the same names.

    TorchRec offers a table's optimiser in its collection's, and also on its parameter.
    """
    found: dict[tuple[nn.Module, str], FusedTable] = {}
    for table in (table for stage in stages for table in sharded_tables(stage)):
        if table.kernel == "dense":
            continue
        combined: Any = table.collection.fused_optimizer
        if optimizers is None or combined in optimizers:
            mine = [each for _, each in combined.optimizers if table.key in each.params]
        else:
            on_parameter = getattr(table.parameter, internals.IN_BACKWARD, ())
            if not (mine := [each for each in on_parameter if each in optimizers]):
                continue
        optimizer = next((o for o in mine if isinstance(o, EmbeddingFusedOptimizer)), None)
        found.setdefault((table.collection, table.name), FusedTable(table, optimizer))
    return {each.table.full_name: each for each in found.values()}


class FusedState(State):
    """The state of the `fused_tables` of `optimizers`, or of those with the names in `only`."""

    depends_on_layout = True

    def __init__(
        self,
        stages: Sequence[nn.Module],
        optimizers: Collection[object] | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        self._stages, self._optimizers, self._only = stages, optimizers, only
        for name, each in self._tables().items():
            if each.table.kernel not in _KERNELS_KNOWN:
                raise CheckpointError(
                    f"{name} uses the {each.table.kernel} kernel, whose optimiser a step cannot "
                    f"hold. Plan it with one of {', '.join(_KERNELS_KNOWN)}, or keep this model "
                    "with torch.distributed.checkpoint."
                )

    def entries(self) -> Mapping[str, Entry]:
        entries = {}
        for name, each in self._held().items():
            (group,), kernel, state = each.optimizer.param_groups, each.kernel, each.state
            has_rows = any(len(tensor.size()) == 1 for tensor in state.values())
            table = {
                "class": kernel.optimizer.value,
                "options": {key: value for key, value in group.items() if key != "params"},
                "columns": each.columns if has_rows else None,
                "state": state,
            }
            counters = {k: getattr(kernel, k).item() for k in _COUNTERS if hasattr(kernel, k)}
            scalars = counters | {"lr": kernel.get_learning_rate()}
            entries[_TABLES + name] = Entry(table)
            entries[_KERNELS + name] = Entry(scalars, Sharing.ONCE_AND_BY_RANK)
        return entries

    def check(self, saved: SavedEntries) -> None:
        tables = self._tables()
        were = {path.removeprefix(_TABLES) for path in saved.paths() if path.startswith(_TABLES)}
        names = {table.full_name for stage in self._stages for table in sharded_tables(stage)}
        if changed := sorted((were & names) ^ tables.keys()):
            raise saved.refusal(
                f"it has the fused optimiser of {listed(changed)} in only one of the two runs",
                "Pass the same optimisers, and use the dense kernel, as a data-parallel table "
                "does, for the same tables",
            )
        for name, each in self._held().items():
            entry = saved.peek(_TABLES + name)
            was = f"{entry['class']} with {list(entry['state'])}"
            if was != (now := f"{each.kernel.optimizer.value} with {list(each.state)}"):
                problem = f"the fused optimiser of {name} was {was}, and is now {now}"
                raise saved.refusal(problem, "Build it as the saved run did")
            if entry["columns"] not in (None, each.columns):
                raise saved.refusal(
                    f"the state of {name} has a value for each row of each block of columns. The "
                    f"blocks started at {entry['columns']}, and now start at {each.columns}",
                    "Plan the table with the same blocks, on any ranks",
                )

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        read = [
            (each, saved.read(_TABLES + name, like={"state": each.state}, place=_in_place), name)
            for name, each in self._held().items()
        ]

        def load() -> None:
            for each, entry, name in read:
                kernel, scalars = each.kernel, saved.peek(_KERNELS + name)
                each.optimizer.param_groups[0].update(entry["options"])
                kernel.set_learning_rate(scalars["lr"])  # it follows the group's at the next step
                for key in scalars.keys() & _COUNTERS:
                    getattr(kernel, key).fill_(scalars[key])
                kernel.iter_cpu.fill_(scalars["iter"])

        return load

    def _tables(self) -> dict[str, FusedTable]:
        tables = fused_tables(self._stages, self._optimizers)
        return {n: each for n, each in tables.items() if self._only is None or n in self._only}

    def _held(self) -> dict[str, FusedTable]:
        return {name: each for name, each in self._tables().items() if each.optimizer is not None}


def _in_place(saved: SavedTensor, like: Tensor | None) -> Tensor:
    return in_new_memory(saved) if like is None else like
