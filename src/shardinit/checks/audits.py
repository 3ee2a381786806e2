"""Find the usual faults of initialisation in any model, however it got its values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardinit.checks import outliers, state
from shardinit.checks.meshes import sum_over_meshes, sum_over_windows
from shardinit.checks.summaries import JUDGES, RECORD, Records, record
from shardinit.exchange import renumbered_layers
from shardinit.layout import first_holders, is_partial, is_plain_shard, layout_of, ranks_of
from shardinit.model import describe_shards, registered_slots, state_dict_tensors
from shardinit.ranks import Ranks, identify, through_host


@dataclass(frozen=True, order=True)
class Finding:
    """A fault that `audit` found in one tensor.

    Attributes:
        name: The tensor's dotted name.
        kind: "meta" (it has no values), "nan", "duplicate_shards" (different parts hold the same
            bytes), "replica_mismatch" (copies of one part differ), "outliers" (some values lie
            far outside the rest) or "order_mismatch" (ranks registered it in different places).
        detail: What was seen, in words.

    Examples:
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
        ValueError: If the ranks of a mesh hold tensors of different names or shapes on it, the
            ranks' plain shards do not make up a tensor, or stages number their layers alike.

    Examples:
        >>> model = nn.Linear(4, 4)
        >>> shardinit.audit(model)
        []
        >>> model.bias.data[0] = torch.nan
        >>> shardinit.audit(model)
        [Finding(name='bias', kind='nan', detail='1 of 4 values are NaN')]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    describe_shards(model)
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
    if message := renumbered_layers([model], everyone):
        raise ValueError(message)
    verdicts = everyone.gather(list(_judge(_own_share(_records(tensors, everyone), everyone))))
    findings = [
        Finding(name, "meta", "it has no values")
        for name, tensor in state.first_names([*tensors.items(), *attributes]).items()
        if state.has_no_values(tensor)
    ]
    names = {identify(name): name for name in tensors}
    findings += (
        Finding(names[name], kind, detail)
        for _, theirs in verdicts
        for name, kind, detail in theirs
        if name in names
    )
    findings += _order_mismatches(model, everyone)
    # Ranks may hold different tensors, and each knows only the names of its own.
    return sorted(everyone.merge(dict.fromkeys(findings)))


def _records(tensors: Mapping[str, Tensor], everyone: Ranks) -> Records:
    """Return a record of each of this rank's pieces that has values."""
    with everyone.fail_together() as has_shards:
        # Meta tensors stay in: ranks may differ in that, and must make the same collectives.
        layouts = {
            name: layout_of(tensor)
            for name, tensor in tensors.items()
            if state.is_readable(tensor)
            and not nn.parameter.is_lazy(tensor)
            and not is_partial(tensor)  # no rank holds its values
        }
        shards = {name: each for name, each in layouts.items() if is_plain_shard(tensors[name])}
        sampled = {n: each for n, each in layouts.items() if outliers.is_sampled(tensors[n], each)}
        samples = {n: outliers.local_sample(each) for n, each in sampled.items() if n not in shards}
        has_shards.is_set = bool(shards)
    samples = sum_over_meshes(layouts, samples, everyone)
    if has_shards.is_set:
        first_holders(shards, everyone)  # or windows on ranks that were left out would go unseen
        wanted = {name: layout for name, layout in shards.items() if name in sampled}
        samples |= sum_over_windows(wanted, outliers.local_sample, everyone)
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
    # Pipeline stages share only some names, or none. So each name is placed by the first rank that
    # has it, and also by the first rank with the same names, if those ranks differ.
    names = identify(sorted(mine))
    disputed = everyone.differences({names: identify(mine)}, same_keys=False)
    rank, _ = everyone.merge({identify(mine): None})[identify(mine)]
    scopes = [None, names] if names in disputed else [None]
    places = everyone.merge({(scope, name): i for scope in scopes for i, name in enumerate(mine)})
    for scope in reversed(scopes):
        shared: dict[int, list[str]] = {}
        for name in mine:
            shared.setdefault(places[scope, name][0], []).append(name)
        for earlier, ours in sorted(shared.items()):
            theirs = [name for _, name in sorted((places[scope, name], name) for name in ours)]
            for here, there in zip(ours, theirs, strict=True):
                if here != there:
                    detail = (
                        f"it comes before {there} on rank {rank}, but after it on rank {earlier}"
                    )
                    yield Finding(here, "order_mismatch", detail)
                    return


def _own_share(records: Records, everyone: Ranks) -> Records:
    """Send all records of a tensor to one rank, and return those that came here."""
    judges = np.array([rank for rank, _ in everyone.gather(None)])
    judge_of = judges[records["name"] % len(judges)]
    parcels = {int(judge): records[judge_of == judge].tobytes() for judge in np.unique(judge_of)}
    return np.frombuffer(b"".join(through_host(everyone).deliver(parcels)), RECORD)


def _judge(records: Records) -> Iterator[tuple[int, str, str]]:
    """Yield each fault's tensor, as in the records, and its kind, with the detail."""
    records = records[np.lexsort((records["rank"], records["name"]))]
    names, starts = np.unique(records["name"], return_index=True)
    for name, own in zip(names.tolist(), np.split(records, starts[1:]), strict=False):
        for kind, judge in JUDGES.items():
            if detail := judge(own):
                yield name, kind, detail
