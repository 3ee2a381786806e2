"""Make Megatron's constructors record the draws of one process, whatever the layout."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardinit._torch import no_modes, patched
from shardinit.integrations.loaders import Gates, refuse
from shardinit.integrations.megatron import internals
from shardinit.recipe import Recipe
from shardinit.recording import view_of


def _draw_whole_weight(
    original: Callable[..., None], layer: Any, /, *args: Any, config: Any, **kwargs: Any
) -> None:
    """Build a parallel layer as `use_cpu_initialization` does: draw the whole weight, and cut it.

    Megatron's other way gives the initialiser only the shard, so a scale that it takes from the
    shape, as Xavier's does, would change with the layout.
    """
    on_cpu = copy.copy(config)
    on_cpu.use_cpu_initialization = True
    original(layer, *args, config=on_cpu, **kwargs)
    if vars(layer).get("config") is on_cpu:
        layer.config = config
    if layer.weight is not None:
        _refuse_if_seeded(layer.weight)


def _keep_generator(original: object, /, *args: object, **kwargs: object) -> Iterator[None]:
    """Skip the tracker's `fork`. Shards are windows of one draw, so they need no seeds."""
    _refuse_if_seeded(torch.rand(1))
    yield


def _draw_tied_embedding(original: Callable[..., None], model: Any, /) -> None:
    """Give a later stage's copy of the embedding the embedding's own recipe.

    Megatron zeroes that copy, and adds the first stage's values with an all-reduce.
    """
    with patched(dist, "all_reduce", lambda *args, **kwargs: None):
        original(model)
    weight = model.shared_embedding_or_output_weight()
    if getattr(weight, "shared", False):
        embedding = internals.EMBEDDING_INIT.owner()(
            len(weight) * dist.get_world_size(model.tp_group),
            weight.shape[1],
            init_method=model.config.embedding_init_method,
            config=model.config,
            tp_group=model.tp_group,
        )
        weight.data = embedding.weight.data


def _refuse_if_seeded(tensor: Tensor) -> None:
    """Refuse a draw that is named by its place after a seed, which depends on the layout."""
    with no_modes():
        is_seeded = tensor.is_meta and bool(Recipe(view_of(tensor)).seeded())
    if is_seeded:
        refuse(
            "A Megatron layer draws from a generator that the code has seeded, so pipeline stages "
            "and experts could come out as copies of each other. Call torch.manual_seed before "
            "defer, give init_method no generator, and pass seed= to materialize."
        )


GATES = Gates(
    {
        internals.COLUMN_INIT: _draw_whole_weight,
        internals.ROW_INIT: _draw_whole_weight,
        internals.EMBEDDING_INIT: _draw_whole_weight,
        internals.FORK: _keep_generator,
        internals.TIE_EMBEDDINGS: _draw_tied_embedding,
    }
)
