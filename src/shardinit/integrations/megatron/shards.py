"""Give the tensors of Megatron's modules the names and windows of `sharded_state_dict()`."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import plain_like, undoing
from shardinit.errors import Error
from shardinit.integrations.megatron.internals import DATA_PARALLEL, HALF_PRECISION, TABLE
from shardinit.integrations.megatron.windows import name_and_windows, not_blocks
from shardinit.materializing import reshard
from shardinit.model import (
    Slot,
    canonical,
    is_extra_state,
    is_under,
    join,
    named_modules,
    registered_slots,
    set_global_name,
)

# One key for each layer and expert. The group only numbers replicas, which we tell by windows.
_METADATA = {"singleton_local_shards": True, "non_homogeneous_layers": True, "dp_cp_group": None}

# The model that each part was last seen in, with its name. Alone, a layer would know neither its
# number nor that it is half of a SwiGLU.
_MODEL_OF: "weakref.WeakKeyDictionary[nn.Module, tuple[str, weakref.ref[nn.Module]]]"
_MODEL_OF = weakref.WeakKeyDictionary()


def describe_shards(model: nn.Module) -> None:
    """Describe each of Megatron's models in `model`, or the one that it is in. No collectives."""
    if model not in _MODEL_OF:
        for prefix, module in models_in(model):
            _describe(prefix, module)
    elif (whole := _MODEL_OF[model][1]()) is not None and dist.is_initialized():
        _describe(_MODEL_OF[model][0], whole)


def is_wrapper_of_model(module: nn.Module) -> bool:
    """Return whether `module` is Megatron's `Float16Module` or `DistributedDataParallel`."""
    imported = (each for each in (DATA_PARALLEL, HALF_PRECISION) if each.module in sys.modules)
    return any(isinstance(module, each.get()) for each in imported)


def models_in(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the largest modules that can describe themselves, with the prefix of their keys."""
    if TABLE.library not in sys.modules or not dist.is_initialized():
        return
    found: set[str] = set()
    for name, module in dict(named_modules(model)).items():
        can_describe = hasattr(type(module), "sharded_state_dict") and not is_under(name, found)
        if can_describe and any(map(_is_megatrons, module.modules())):
            found.add(name)
            # A rank's virtual stages are parts of one model, whatever container holds them.
            is_virtual = getattr(module, "vp_stage", None) is not None
            yield name.rpartition(".")[0] if is_virtual else name, module


def _is_megatrons(module: nn.Module) -> bool:
    return any(cls.__module__.startswith(f"{TABLE.library}.") for cls in type(module).__mro__)


def _describe(prefix: str, model: nn.Module) -> None:
    reshard(model)
    modules = dict(named_modules(model))
    with _with_stand_ins(model) as held:
        for key, entry in _sharded_state_dict(model).items():
            owner, _, path = canonical(key).rpartition(".")
            if is_extra_state(key):
                if owner in modules and hasattr(entry, "key"):
                    set_global_name(modules[owner], path, join(prefix, canonical(entry.key)))
            elif isinstance(data := getattr(entry, "data", None), Tensor):
                if (found := held.get(data.untyped_storage())) is not None:
                    _describe_tensor(prefix, entry, *found)
                elif isinstance(getattr(modules.get(owner), path, None), Tensor):
                    raise not_blocks(entry.key)
    _MODEL_OF.update(dict.fromkeys(set(model.modules()) - {model}, (prefix, weakref.ref(model))))


def _describe_tensor(prefix: str, entry: Any, slot: Slot, stand_in: Tensor) -> None:
    name, shard = name_and_windows(entry, stand_in)
    if shard.global_shape != stand_in.shape or shard.global_offsets != shard.local_offsets:
        if isinstance(slot.tensor, DTensor):
            raise Error(
                f"Megatron has split {name} between ranks, and FSDP2 has sharded it again, which "
                "shardinit cannot follow. Use Megatron's DistributedDataParallel in place of "
                "FSDP2, or no tensor parallelism."
            )
        shard.mark_(slot.tensor)
    set_global_name(slot.module, slot.path, join(prefix, canonical(name)))


def _sharded_state_dict(model: Any) -> dict[str, Any]:
    try:
        return dict(model.sharded_state_dict(metadata=dict(_METADATA)))
    except Exception as error:
        raise Error(
            f"shardinit learns where Megatron's shards belong from {type(model).__name__}."
            f"sharded_state_dict(), which raised {error!r}. Make that call work: it needs the "
            "groups of parallel_state.initialize_model_parallel."
        ) from error


@contextlib.contextmanager
def _with_stand_ins(model: nn.Module) -> Iterator[dict[UntypedStorage, tuple[Slot, Tensor]]]:
    """Put a new meta tensor in each slot, and yield both by its storage.

    Whatever Megatron then does to a tensor costs nothing, and its slices show where they start.
    """
    found = registered_slots(model)

    def restore() -> None:
        for slot in found:
            slot.put(slot.tensor)

    with undoing(restore):
        held = {}
        for slot in found:
            empty = torch.empty(slot.tensor.shape, dtype=slot.tensor.dtype, device="meta")
            slot.put(stand_in := plain_like(slot.tensor, empty))
            held[stand_in.untyped_storage()] = slot, stand_in
        yield held
