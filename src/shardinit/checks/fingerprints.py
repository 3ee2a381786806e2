"""A string for a model's global values. docs/reference/fingerprint.md defines it for ever."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardinit.checks.meshes import Numbers, sum_over_meshes, sum_over_windows
from shardinit.checks.state import first_names, is_readable
from shardinit.dtypes import dtype_name
from shardinit.errors import UninitializedError
from shardinit.exchange import renumbered_layers
from shardinit.kernels import MODULUS, signed, window_sum
from shardinit.layout import Layout, has_no_values, is_plain_shard, layout_of, ranks_of
from shardinit.messages import listed
from shardinit.model import describe_shards, state_dict_tensors
from shardinit.ranks import Ranks

_VERSION = "v1"

# For each library: whether this key of a state dict only says how the model is sharded.
DESCRIBES_LAYOUT: list[Callable[[str], bool]] = []


@dataclass(frozen=True)
class _Summary:
    dtype: str
    global_shape: tuple[int, ...]
    total: int | None  # None on a rank outside the tensor's mesh.


def fingerprint(
    module_or_tensor: nn.Module | Tensor, /, *, process_group: ProcessGroup | None = None
) -> str:
    """Hash the names, dtypes, global shapes and bits of a `state_dict()`, or of one tensor.

    All ranks that hold a shard must call it. No tensor is gathered: scratch memory is bounded, and
    the collectives grow only with the number of meshes.

    Args:
        module_or_tensor: A model or a tensor, sharded or not.
        process_group: More ranks to bring in, such as other pipeline stages with their tensors,
            or those that hold the other windows of plain shards.

    Returns:
        A versioned string, the same for every layout and on every rank.

    Raises:
        UninitializedError: If a tensor is on the meta device, or lazy.
        TypeError: If an argument has the wrong type, a tensor is sparse, quantised, nested or a
            wrapper subclass, or this rank is not in `process_group`.
        ValueError: If ranks disagree on the tensors' names, dtypes or shapes, or this rank is
            outside a tensor's mesh and no rank of `process_group` is inside. Also if the ranks'
            plain shards do not make up a tensor, or stages number their layers alike.

    Examples:
        >>> shardinit.fingerprint(torch.arange(6.0).view(2, 3))
        'v1:1618ef665384e10a822a620f0e622d6a'
    """
    tensors = _tensors_of(module_or_tensor)
    everyone = ranks_of((tensors[name] for name in sorted(tensors)), [process_group])
    distinct = first_names(tensors.items())
    with everyone.fail_together() as has_shards:
        _check_readable(distinct)
        layouts = {name: layout_of(tensor) for name, tensor in distinct.items()}
        shards = {name: layout_of(t) for name, t in tensors.items() if is_plain_shard(t)}
        sums = {name: _local_sum(layout) for name, layout in layouts.items() if name not in shards}
        has_shards.is_set = bool(shards)
    totals = sum_over_meshes(layouts, sums, everyone)
    if has_shards.is_set:
        totals |= sum_over_windows(shards, _local_sum, everyone)
    by_id = {
        id(tensor): _summary(tensor, layouts[name], int(totals[name][0]))
        for name, tensor in distinct.items()
    }
    summaries = {name: by_id[id(tensors[name])] for name in sorted(tensors)}
    if everyone.all_equal(summaries):
        return _digest(summaries)
    merged = _merge(everyone, summaries)
    stages = [module_or_tensor] if isinstance(module_or_tensor, nn.Module) else []
    if message := renumbered_layers(stages, everyone):
        raise ValueError(message)
    return _digest(merged)


def _tensors_of(subject: nn.Module | Tensor) -> dict[str, Tensor]:
    if isinstance(subject, Tensor):
        return {"": subject}
    if isinstance(subject, nn.Module):
        describe_shards(subject)
        return {
            name: tensor
            for name, tensor in state_dict_tensors(subject).items()
            if not any(describes(name) for describes in DESCRIBES_LAYOUT)
        }
    raise TypeError(f"fingerprint takes a module or a tensor, not {type(subject).__name__}.")


def _check_readable(tensors: Mapping[str, Tensor]) -> None:
    if names := [name for name, tensor in tensors.items() if has_no_values(tensor)]:
        raise UninitializedError(
            f"No values to fingerprint in {_listed(names)}: still on the meta device, or lazy. "
            "Call materialize first."
        )
    if names := [name for name, tensor in tensors.items() if not is_readable(tensor)]:
        raise TypeError(
            f"Cannot fingerprint {_listed(names)}: sparse, quantised and nested tensors and "
            "wrapper subclasses have no plain bits. Convert to dense tensors first."
        )


def _listed(names: Sequence[str]) -> str:
    return listed(name or "the tensor" for name in names)


def _local_sum(layout: Layout) -> Numbers:
    pieces = layout.pieces if layout.is_first_replica else ()
    total = sum(window_sum(piece.tensor, piece.window) for piece in pieces)
    return np.array([signed(total)], np.int64)


def _summary(tensor: Tensor, layout: Layout, total: int) -> _Summary:
    is_outside = not (layout.is_first_replica or layout.ranks.groups)
    dtype = dtype_name(tensor.dtype)
    return _Summary(dtype, layout.global_shape, None if is_outside else total % MODULUS)


def _merge(everyone: Ranks, summaries: dict[str, _Summary]) -> dict[str, _Summary]:
    """Return every rank's names, each with the entry of the lowest rank that knows its values."""
    kinds = {name: (summary.dtype, summary.global_shape) for name, summary in summaries.items()}
    for name, by_kind in everyone.differences(kinds, same_keys=False).items():
        first, other = ("{} {}".format(*kind or ()) for kind in by_kind)
        raise ValueError(
            f"{_listed([name])} is {other} on rank {max(by_kind.values())}, but {first} on an "
            "earlier one. Give different tensors different names."
        )
    known = {name: summary for name, summary in summaries.items() if summary.total is not None}
    merged = everyone.merge(summaries) | everyone.merge(known)
    return {name: summary for name, (_, summary) in merged.items()}


def _digest(summaries: Mapping[str, _Summary]) -> str:
    if names := [name for name, summary in summaries.items() if summary.total is None]:
        raise ValueError(
            f"This rank is outside the mesh of {_listed(names)}. Call fingerprint only on the "
            "mesh's ranks, or on every rank with process_group=torch.distributed.group.WORLD."
        )
    digest = hashlib.blake2b(digest_size=16)
    for name, summary in sorted(summaries.items()):  # Code points sort as their UTF-8 bytes do.
        shape = ",".join(map(str, summary.global_shape))
        line = f"{len(name.encode())}:{name} {summary.dtype} [{shape}] {summary.total:016x}\n"
        digest.update(line.encode())
    return f"{_VERSION}:{digest.hexdigest()}"
