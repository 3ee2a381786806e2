"""Find the usual faults of initialisation in any model, however it got its values."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardinit.checks import outliers, state
from shardinit.checks.meshes import sum_over_meshes
from shardinit.checks.summaries import JUDGES, RECORD, Records, record
from shardinit.layout import layout_of, ranks_of
from shardinit.model import registered_slots, state_dict_tensors
from shardinit.ranks import Ranks, identify


@dataclass(frozen=True, order=True)
class Finding:
    """A fault that `audit` found in one tensor.

    Attributes:
        name: The tensor's dotted name.
        kind: "meta" (it has no values), "nan", "duplicate_shards" (different parts hold the same
            bytes), "replica_mismatch" (copies of one part differ), "outliers" (some values lie
            far outside the rest) or "order_mismatch" (ranks registered it in different places).
        detail: What was seen, in words.

    Example:
        >>> (finding,) = shardinit.audit(nn.Embedding(4, 4, device="meta"))
        >>> print(finding)
        weight: meta: it has no values
    """

    name: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.kind}: {self.detail}"


def audit(model: nn.Module, *, process_group: ProcessGroup | None = None) -> list[Finding]:
    """Look for the usual faults of initialisation in any model's parameters and buffers.

    All ranks of the model's meshes and DDP groups must call it. Scratch memory is bounded, and
    the collectives grow only with the number of meshes.

    Args:
        model: A model, sharded or not, however it got its values.
        process_group: More ranks to bring in, such as those that hold copies of a plain model.

    Returns:
        A `Finding` for each fault, sorted, and the same on every rank.

    Raises:
        TypeError: If `model` is no module, or `process_group` no group that this rank is in.
        ValueError: If the ranks of a mesh hold tensors of different names or shapes on it.

    Example:
        >>> model = nn.Linear(4, 4)
        >>> shardinit.audit(model)
        []
        >>> model.bias.data[0] = torch.nan
        >>> shardinit.audit(model)
        [Finding(name='bias', kind='nan', detail='1 of 4 values are NaN')]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    saved = state_dict_tensors(model)  # first, since it makes FSDP2 reshard
    found = state.current_slots(model, saved.values())
    unsaved = [slot for slot in found if not slot.is_persistent]
    buffers = [(slot.name, slot.tensor) for slot in unsaved if slot.kind == "buffer"]
    attributes = [(slot.name, slot.tensor) for slot in unsaved if slot.kind == "attribute"]
    tensors = state.first_names([*saved.items(), *buffers])
    replicated = [
        module.process_group
        for module in model.modules()
        if isinstance(module, nn.parallel.DistributedDataParallel)
    ]
    everyone = ranks_of(map(tensors.__getitem__, sorted(tensors)), [*replicated, process_group])
    records = np.concatenate([theirs for _, theirs in everyone.gather(_records(tensors, everyone))])
    findings = [
        Finding(name, "meta", "it has no values")
        for name, tensor in state.first_names([*tensors.items(), *attributes]).items()
        if state.has_no_values(tensor)
    ]
    findings += _judge(tensors, records)
    findings += _order_mismatches(model, everyone)
    # Ranks may hold different tensors, and each knows only the names of its own.
    return sorted({finding for _, theirs in everyone.gather(findings) for finding in theirs})


def _records(tensors: Mapping[str, Tensor], everyone: Ranks) -> Records:
    """Return a record of each of this rank's pieces that has values."""
    with everyone.fail_together():
        # Meta tensors stay in: ranks may differ in that, and must make the same collectives.
        layouts = {
            name: layout_of(tensor)
            for name, tensor in tensors.items()
            if state.is_readable(tensor) and not nn.parameter.is_lazy(tensor)
        }
        samples = {
            name: outliers.local_sample(layout)
            for name, layout in layouts.items()
            if outliers.is_sampled(tensors[name], layout)
        }
    samples = sum_over_meshes(layouts, samples, everyone)
    with everyone.fail_together():
        bulks = {name: outliers.bulk_of(sample) for name, sample in samples.items()}
        rank = everyone.global_rank()
        rows = [
            record(name, rank, piece, bulks.get(name))
            for name, layout in layouts.items()
            for piece in layout.pieces
            if not piece.tensor.is_meta
        ]
    return np.array(rows, RECORD)


def _order_mismatches(model: nn.Module, everyone: Ranks) -> Iterator[Finding]:
    """Find tensors that ranks registered in different orders. FSDP2 and DDP match by order."""
    by_kind = sorted(registered_slots(model), key=lambda slot: slot.kind != "parameter")
    mine = tuple(dict.fromkeys(slot.name for slot in by_kind))
    if everyone.all_equal(mine):
        return
    first_ranks = {order: rank for rank, order in reversed(everyone.gather(mine))}
    # Each rank checks its own order. Pipeline stages share only some names, or none.
    rank = first_ranks[mine]
    for theirs, earlier in sorted(first_ranks.items(), key=lambda item: item[1]):
        shared = set(mine) & set(theirs) if earlier < rank else set()
        orders = [[name for name in order if name in shared] for order in (mine, theirs)]
        for here, there in zip(*orders, strict=True):
            if here != there:
                detail = f"it comes before {there} on rank {rank}, but after it on rank {earlier}"
                yield Finding(here, "order_mismatch", detail)
                return


def _judge(names: Iterable[str], records: Records) -> Iterator[Finding]:
    order = np.argsort(records["name"], kind="stable")
    ids = records["name"][order]
    for name in names:
        wanted = identify(name)
        first, end = np.searchsorted(ids, [wanted, wanted + 1])
        own = records[order[first:end]]
        for kind, judge in JUDGES.items():
            if detail := judge(own):
                yield Finding(name, kind, detail)
