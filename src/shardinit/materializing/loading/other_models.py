"""A live model as the checkpoint of `load`. Its values travel through an `Exchange`."""

import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardinit._torch import has_own_data, inner_tensors
from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.exchange import Exchange, catalog_of
from shardinit.formats import Checkpoint, ExtraState
from shardinit.layout import Piece, layout_of, ranks_of
from shardinit.materializing.live import addresses, reshard
from shardinit.materializing.loading.keys import dropping_key_map
from shardinit.messages import listed
from shardinit.model import (
    PICKLED_SUFFIX,
    ModelTensor,
    describe_shards,
    is_extra_state,
    registered_slots,
)
from shardinit.ranks import as_one_group
from shardinit.recipe import Recipe, direct_source, saved_in
from shardinit.sources import LazyTensor

_NAME = "The model to copy from"


class OtherModel:
    """The state dict that the ranks hold between them, to be loaded into `model`. Collective.

    Attributes:
        ranks: Those that hold either model, and those of `process_group`, in one group.
        checkpoint: Its tensors can be read only inside `run`.
        run: Every rank calls it with its own work. If that raises on one, it raises on all.
    """

    def __init__(
        self,
        other: nn.Module | Sequence[nn.Module],
        model: nn.Module,
        process_group: ProcessGroup | None,
        *,
        compare_replicas: bool,
    ) -> None:
        stages = [other] if isinstance(other, nn.Module) else list(other)
        if wrong := [type(stage).__name__ for stage in stages if not isinstance(stage, nn.Module)]:
            raise TypeError(
                f"A list to load from must hold the stages of one model, not a {wrong[0]}. To "
                "load several checkpoints, call load for each."
            )
        for each in (*stages, model):
            reshard(each)
            describe_shards(each)
        tensors = (slot.tensor for each in (*stages, model) for slot in registered_slots(each))
        self.ranks = as_one_group(ranks_of(tensors, [process_group]))
        members = frozenset([self.ranks.global_rank()]).union(
            *map(dist.get_process_group_ranks, self.ranks.groups)
        )
        self._catalog = catalog_of(stages, self.ranks, members, compare_replicas=compare_replicas)
        exchange = Exchange(self._catalog, self.ranks, prefers_own=True)
        self.checkpoint, self.run = _as_checkpoint(exchange), exchange.run

    def check_can_give(self, recipes: Mapping[ModelTensor, Recipe]) -> None:
        """Raise if `recipes` read quantised tensors, or overwrite what they read."""
        read = {each.key: each for recipe in recipes.values() for each in saved_in(recipe.view)}
        if packed := [key for key in read if not self._catalog.listings[key].is_plain]:
            raise CheckpointError(
                f"{_NAME} has quantised or sparse tensors, which load cannot copy: "
                f"{listed(packed)}. If both models have them already, pass "
                f"key_map={dropping_key_map(packed, self.checkpoint.tensors)} and allow them to "
                "be missing."
            )
        if overwritten := self._overwritten(recipes):
            raise CheckpointError(
                f"{listed(overwritten)} would be overwritten while being read, since the models "
                "share that memory under other names or in another layout. Give each model "
                "tensors of its own."
            )

    def _overwritten(self, recipes: Mapping[ModelTensor, Recipe]) -> list[str]:
        """Return the targets that lie in the source's memory, and get other values than it has."""
        given: dict[object, list[tuple[str, Piece, Tensor]]] = {}
        own = [*self._catalog.pieces.items(), *((c.name, c.pieces) for c in self._catalog.copies)]
        for label, pieces in own:
            name = self._catalog.window_names.get(label, label)
            if (tensor := self.checkpoint.tensors.get(name)) is not None:
                for storage, piece, memory in _memory_of(pieces):
                    given.setdefault(storage, []).append((tensor.location, piece, memory))
        found = []
        for target, recipe in recipes.items():
            copied = (direct := direct_source(recipe.view)) and direct.location
            if any(
                _overlap(memory, theirs)
                and (copied, piece.window, _place(memory)) != (name, other.window, _place(theirs))
                for storage, piece, memory in _memory_of(layout_of(target.tensor).pieces)
                for name, other, theirs in given.get(storage, ())
            ):
                found.append(target.name)
        return found


def _as_checkpoint(exchange: Exchange) -> Checkpoint:
    tensors, extra_state = {}, {}
    for tied in exchange.tied_tensors():
        for tensor in tied:
            if tensor.key.endswith(PICKLED_SUFFIX) and is_extra_state(tensor.key):
                key = tensor.key.removesuffix(PICKLED_SUFFIX)
                extra_state[key] = ExtraState(key, functools.partial(_unpickle, tensor, key))
            else:  # one location tells the loader that it need not compare the names' values
                tensors[tensor.key] = replace(tensor, location=tied[0].location)
    return Checkpoint(tensors, is_state_dict=True, extra_state=extra_state, name=_NAME)


def _unpickle(tensor: LazyTensor, key: str) -> object:
    if not tensor.nbytes:
        raise CheckpointError(
            f"{_NAME}: {key} cannot be pickled, or holds sharded tensors. Make get_extra_state "
            f"return plain data, or leave it out with key_map={{{key!r}: None}}."
        )
    # A rank of this job has just pickled it.
    return torch.load(io.BytesIO(raw_bytes(tensor.read())), "cpu", weights_only=False)


def _memory_of(pieces: Sequence[Piece]) -> Iterator[tuple[object, Piece, Tensor]]:
    """Yield the plain tensors that hold each piece, each with a key for its storage."""
    for piece in pieces:
        tensors = [piece.tensor]
        for tensor in tensors:  # wrappers add to the list
            if not has_own_data(tensor):
                tensors += inner_tensors(tensor)
            elif tensor.numel():
                yield (tensor.device, tensor.untyped_storage().data_ptr()), piece, tensor


def _overlap(first: Tensor, second: Tensor) -> bool:
    (start, stop), (other_start, other_stop) = addresses(first), addresses(second)
    return start < other_stop and other_start < stop


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
