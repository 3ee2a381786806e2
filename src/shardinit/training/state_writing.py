"""From each rank's entries to the files of a state folder."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardinit.errors import CheckpointError
from shardinit.exchange import HeldShard, check_replicas, has_plain_values, share_out
from shardinit.formats import DTYPES
from shardinit.kernels import MODULUS, window_sum
from shardinit.layout import (
    Layout,
    Piece,
    has_no_values,
    is_plain_shard,
    kind_of,
    layout_of,
    local_tensors,
)
from shardinit.model import parameter_slots
from shardinit.ranks import Ranks, identify
from shardinit.saving import Folder
from shardinit.training.encoding import Json, encoded
from shardinit.training.sharded_parts import sharded_parts
from shardinit.training.snapshots import HostMemory, Snapshots
from shardinit.training.states import Sharing, State

FORMAT_FILE, FORMAT_KEY, FORMAT_VERSION = "format.json", "shardinit_step_format", 1
SHARED_STEM, BY_RANK_STEM, DOCUMENT_KEY = "state", "ranks", "json"

_STORABLE = frozenset(DTYPES.values())


class _Held(NamedTuple):
    """This rank's part of one tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: tuple[Piece, ...]
    holders: frozenset[int] | None  # the global ranks that share it, if it is sharded
    plain_shard: Layout | None = None  # which tells no holders, with the same pieces


class Captured(NamedTuple):
    """An entry that training can no longer change."""

    node: Json
    sharing: Sharing
    tensors: Mapping[str, _Held]


Capture = dict[str, dict[str, Captured]]
"""One rank's entries, by the state's name and their path."""


def capture(states: Mapping[str, State], memory: HostMemory) -> Capture:
    """Encode the entries of `states`, and copy their tensors. Raise if one could not be resumed."""
    members, layouts = functools.cache(_members), _Layouts()
    result: Capture = {}
    for name, state in states.items():
        result[name] = {}
        for path, (value, sharing) in state.entries().items():
            tensors: dict[str, Tensor] = {}
            node = encoded(value, f"{name}/{path}", tensors)
            held = {
                key: _held(key, tensor, memory, members, layouts) for key, tensor in tensors.items()
            }
            result[name][path] = Captured(node, sharing, held)
    return result


def layout_digest(stages: Sequence[nn.Module]) -> str:
    """Return a string for the windows of parameters that this rank holds. It is stored."""
    known = sharded_parts(stages).tensors()  # their parameters do not know their offsets
    tensors = [(s[0].name, t) for stage in stages for t, s in parameter_slots(stage).items()]
    layouts = [(name, layout_of(known.get(name, tensor))) for name, tensor in tensors]
    windows = sorted(
        [name, [[[*p.window.offsets], [*p.tensor.shape]] for p in layout.pieces]]
        for name, layout in layouts
    )
    return hashlib.blake2b(_as_bytes(windows), digest_size=16).hexdigest()


@dataclass(frozen=True)
class StateFiles:
    """The files of a state folder, and this rank's pieces of their tensors."""

    folders: list[Folder]
    pieces: dict[str, tuple[Piece, ...]]


def state_files(
    captured: Capture,
    layout: str,
    source: Snapshots,
    ranks: Ranks,
    *,
    subfolder: str = "",
    weights: Json = None,
) -> StateFiles:
    """Decide with the other ranks what is stored once, and what by rank. Collective.

    `layout` is this rank's `layout_digest`. `weights` says where a step has the model's tensors.
    """
    members = [rank for rank, _ in ranks.gather(None)]
    number = members.index(own := ranks.global_rank())
    captured = _with_shares(captured, ranks, frozenset(members))
    firsts, differing = _compared(captured, ranks, len(members))
    shared, by_rank = _Document(), _Document(prefix=f"{number}/")
    pieces: dict[str, tuple[Piece, ...]] = {}
    for name, path, entry in _entries(captured):
        first, differs = firsts[name, path], (name, path) in differing
        is_by_rank = differs or entry.sharing is Sharing.ALWAYS_BY_RANK
        is_once = entry.sharing is Sharing.ONCE_AND_BY_RANK or (
            entry.sharing is Sharing.ONCE_OR_BY_RANK and not differs
        )
        if differs:
            entry = _apart_from(first, entry)
        if is_by_rank:
            by_rank.entries.setdefault(name, {})[path] = entry.node
        if is_once and own == first:
            shared.entries.setdefault(name, {})[path] = entry.node
        for key, held in entry.tensors.items():
            if held.holders is not None:  # the first mesh that has it gives it
                if own == first or differs:
                    shared.shapes[key] = held.shape, held.dtype
                if first in held.holders or differs:
                    pieces[_location(SHARED_STEM, key)] = held.pieces
                continue
            if is_by_rank:
                by_rank.add(BY_RANK_STEM, key, held, pieces)
            if is_once and own == first:
                shared.add(SHARED_STEM, key, held, pieces)
    own_document = {"layout": layout, "entries": by_rank.entries}
    by_rank.add(BY_RANK_STEM, DOCUMENT_KEY, _as_tensor(own_document), pieces)
    paths = {name: list(entries) for name, entries in by_rank.entries.items()}

    whole, rank_shapes = _Document(), {}
    rank_paths: dict[str, dict[str, None]] = {}
    for _, (theirs, shapes, their_paths) in ranks.gather((shared, by_rank.shapes, paths)):
        for name, entries in theirs.entries.items():
            whole.entries.setdefault(name, {}).update(entries)
        for name, found in their_paths.items():
            rank_paths.setdefault(name, {}).update(dict.fromkeys(found))
        whole.shapes.update(theirs.shapes)
        rank_shapes.update(shapes)
    document = {
        "ranks": len(members),
        "weights": weights,
        "entries": whole.entries,
        "by_rank": {name: list(found) for name, found in rank_paths.items()},
    }
    whole.add(SHARED_STEM, DOCUMENT_KEY, _as_tensor(document), pieces if number == 0 else {})

    def folder(stem: str, shapes: Mapping[str, _Shape], files: Mapping[str, bytes]) -> Folder:
        tensors = [source.tensor(key, *shapes[key], _location(stem, key)) for key in shapes]
        return Folder(tensors, files, stem=stem, subfolder=subfolder)

    version = {FORMAT_FILE: _as_bytes({FORMAT_KEY: FORMAT_VERSION})}
    folders = [folder(SHARED_STEM, whole.shapes, version), folder(BY_RANK_STEM, rank_shapes, {})]
    return StateFiles(folders, pieces)


_Shape = tuple[tuple[int, ...], torch.dtype]


class _Document:
    """Entries, and the shapes of the tensors that go into the same files."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.entries: dict[str, dict[str, Json]] = {}
        self.shapes: dict[str, _Shape] = {}

    def add(self, stem: str, key: str, held: _Held, pieces: dict[str, tuple[Piece, ...]]) -> None:
        self.shapes[self.prefix + key] = held.shape, held.dtype
        pieces[_location(stem, self.prefix + key)] = held.pieces


def _location(stem: str, key: str) -> str:
    """Return a name for the exchange that no tensor of a model has."""
    return f".{stem}/{key}"


def _as_bytes(document: Json) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def _as_tensor(document: Json) -> _Held:
    tensor = torch.frombuffer(bytearray(_as_bytes(document)), dtype=torch.uint8)
    return _Held(tuple(tensor.shape), tensor.dtype, layout_of(tensor).pieces, None)


def _entries(captured: Capture) -> Iterator[tuple[str, str, Captured]]:
    return ((name, path, entry) for name in captured for path, entry in captured[name].items())


def _members(spread: DeviceMesh | ProcessGroup) -> frozenset[int]:
    if isinstance(spread, DeviceMesh):
        return frozenset(spread.mesh.flatten().tolist())
    return frozenset(dist.get_process_group_ranks(spread))


class _Layouts:
    """Finds the window once for all DTensors that are sharded alike, as most of a state are."""

    def __init__(self) -> None:
        self._known: dict[object, Layout] = {}

    def of(self, tensor: Tensor) -> Layout:
        if not isinstance(tensor, DTensor):
            return layout_of(tensor)
        (local,) = local_tensors(tensor)
        alike = id(tensor.device_mesh), tensor.placements, tensor.shape, local.shape
        if type(local) is not Tensor or (known := self._known.get(alike)) is None:
            self._known[alike] = layout_of(tensor)
            return self._known[alike]
        if len(known.pieces) != 1:
            return layout_of(tensor)
        return replace(known, pieces=(Piece(local.detach(), known.pieces[0].window),))


def _held(
    key: str,
    tensor: Tensor,
    memory: HostMemory,
    members: Callable[[DeviceMesh | ProcessGroup], frozenset[int]],
    layouts: _Layouts,
) -> _Held:
    if has_no_values(tensor):
        raise CheckpointError(f"{key} is on the meta device. Call resume before save.")
    if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
        raise CheckpointError(
            f"{key} is a DTensor with a Partial placement, which has no saved form. Redistribute "
            "it to Replicate or Shard where you compute it."
        )
    layout = layouts.of(tensor)
    if tensor.dtype not in _STORABLE or not all(has_plain_values(p.tensor) for p in layout.pieces):
        raise CheckpointError(
            f"{key} is a {type(tensor).__name__} of {tensor.dtype} that safetensors cannot hold. "
            "Pass a small wrapper whose state_dict and load_state_dict convert it to plain tensors."
        )
    spread = kind.spread_over(tensor) if (kind := kind_of(tensor)) else None
    holders = None if spread is None else members(spread)
    pieces = memory.copies(layout.pieces if layout.is_first_replica else ())
    shard = replace(layout, pieces=pieces) if is_plain_shard(tensor) else None
    return _Held(layout.global_shape, tensor.dtype, pieces, holders, shard)


def _with_shares(captured: Capture, ranks: Ranks, members: frozenset[int]) -> Capture:
    """Make each plain shard a tensor of all `members`, with the windows that this rank gives."""
    with ranks.fail_together() as has_any:
        shards = {
            key: [HeldShard(held.plain_shard, held.dtype.is_floating_point and is_same)]
            for *_, entry in _entries(captured)
            for is_same in [entry.sharing is not Sharing.ONCE_AND_BY_RANK]
            for key, held in entry.tensors.items()
            if held.plain_shard is not None
        }
        has_any.is_set = bool(shards)
    if not has_any.is_set:
        return captured
    shares = share_out(shards, ranks)
    check_replicas(shares.copies, shares.replicated, ranks)

    def shared_out(entry: Captured) -> Captured:
        tensors = {
            key: held._replace(pieces=shares.pieces[key], holders=members)
            for key, held in entry.tensors.items()
            if key in shards
        }
        return entry._replace(tensors={**entry.tensors, **tensors})

    return {
        name: {path: shared_out(entry) for path, entry in entries.items()}
        for name, entries in captured.items()
    }


def _apart_from(first: int, entry: Captured) -> Captured:
    """Give new keys to the sharded tensors of a mesh without the rank `first`, as of a stage."""
    keys = {
        key: f"{key}@{min(held.holders)}"
        for key, held in entry.tensors.items()
        if held.holders is not None and first not in held.holders
    }

    def renamed(node: Json) -> Json:
        if not isinstance(node, dict):
            return list(map(renamed, node)) if isinstance(node, list) else node
        if node["type"] == "tensor":
            return node | {"value": keys.get(node["value"], node["value"])}
        return {field: renamed(inner) for field, inner in node.items()}

    tensors = {keys.get(key, key): held for key, held in entry.tensors.items()}
    return Captured(renamed(entry.node), entry.sharing, tensors) if keys else entry


def _sums_by_mesh(captured: Capture, ranks: Ranks, size: int) -> dict[str, int]:
    """Return the sum of each tensor that only some ranks share. Others may have its key too."""
    with ranks.fail_together() as has_any:
        mine = {
            key: held
            for *_, entry in _entries(captured)
            for key, held in entry.tensors.items()
            if held.holders is not None and len(held.holders) < size
        }
        sums = {
            key: sum(window_sum(piece.tensor, piece.window) for piece in held.pieces)
            for key, held in mine.items()
        }
        has_any.is_set = bool(mine)
    everyone = dict(ranks.gather(sums)) if has_any.is_set else {}
    return {
        key: sum(everyone.get(rank, {}).get(key, 0) for rank in held.holders or ()) % MODULUS
        for key, held in mine.items()
    }


def _digest(entry: Captured, sums: Mapping[str, int]) -> int:
    shapes = [(held.shape, held.dtype, sums.get(key)) for key, held in entry.tensors.items()]
    plain = (held for held in entry.tensors.values() if held.holders is None)
    return identify(entry.node, shapes, [window_sum(p.tensor) for h in plain for p in h.pieces])


def _compared(
    captured: Capture, ranks: Ranks, size: int
) -> tuple[dict[tuple[str, str], int], set[tuple[str, str]]]:
    """Return the first rank that has each entry, and the entries in which some ranks differ.

    Of the ranks that are equal in a whole state, only the first sends its entries' digests.
    """
    own = ranks.global_rank()
    if size == 1:
        return {(name, path): own for name, path, _ in _entries(captured)}, set()
    sums = _sums_by_mesh(captured, ranks, size)
    with ranks.fail_together():
        digests = {
            name: {path: _digest(entry, sums) for path, entry in entries.items()}
            for name, entries in captured.items()
        }
    senders: dict[tuple[str, int], int] = {}
    for rank, totals in ranks.gather({name: identify(each) for name, each in digests.items()}):
        for item in totals.items():
            senders.setdefault(item, rank)
    sent = {name: digests[name] for (name, _), rank in senders.items() if rank == own}
    firsts: dict[tuple[str, str], int] = {}
    seen: dict[tuple[str, str], int] = {}
    differing = set()
    for rank, theirs in ranks.gather(sent):
        for name, each in theirs.items():
            for path, digest in each.items():
                firsts.setdefault((name, path), rank)
                if seen.setdefault((name, path), digest) != digest:
                    differing.add((name, path))
    return firsts, differing
