"""DeepSpeed's ZeRO-3, whose partitions are flat and can be cut only from tensors with values."""

import os
from typing import Any, TypeVar

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from shardinit.deferred import is_deferred
from shardinit.integrations.deepspeed import internals
from shardinit.integrations.parts import part_materializer
from shardinit.layout import is_distributed
from shardinit.messages import listed
from shardinit.model import parameter_slots
from shardinit.parallel import float32_names

M = TypeVar("M", bound=nn.Module)


def materialize(
    model: M, config: dict[str, Any] | str | os.PathLike[str], **materialize_options: Any
) -> M:
    """Give a deferred model its values and partition it for ZeRO-3, one module at a time.

    Every rank must call this. Beside its partitions, a rank holds one module's own tensors.
    Parameters get the dtype that the config trains in, as they do under `deepspeed.zero.Init`.

    Args:
        model: A result of `defer` that is not sharded. With `checkpoint`, it may have values.
        config: The config for `deepspeed.initialize`, or its path.
        **materialize_options: Passed to `shardinit.materialize`, which see. Not `rules` or `init`.

    Returns:
        `model`, ready for `deepspeed.initialize`.

    Raises:
        ValueError: If `model` is not deferred or is sharded, the config's stage is not 3, it
            offloads parameters that must stay in float32, or `rules` or `init` is given. Also
            all that `shardinit.materialize` raises.

    Examples:
        On every rank, after `init_process_group`:

        >>> config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        >>> model = shardinit.defer(nn.Linear, 8, 2)
        >>> model = shardinit.integrations.deepspeed.materialize(model, config, seed=0)
        >>> model.weight.ds_shape
        torch.Size([2, 8])
    """
    tensors = [*model.parameters(), *model.buffers()]
    is_to_load = materialize_options.get("checkpoint") and not any(t.is_meta for t in tensors)
    is_sharded = any(
        is_distributed(tensor) or internals.IS_PARTITIONED.get()(tensor) for tensor in tensors
    )
    if is_sharded or not (is_deferred(model) or is_to_load):
        raise ValueError(
            "model must come from shardinit.defer, and not be sharded: ZeRO does that."
        )
    config = config if isinstance(config, dict) else os.fspath(config)
    deepspeed.init_distributed()
    if (stage := int(deepspeed.DeepSpeedConfig(config).zero_optimization_stage)) != 3:
        raise ValueError(
            f"ZeRO stage {stage} keeps the parameters whole. Call shardinit.materialize instead."
        )
    zero = deepspeed.zero.Init(config_dict_or_path=config)
    dtype, device = internals.DTYPE.read(zero), internals.COMPUTE_DEVICE.read(zero)

    # `deepspeed.initialize` casts no parameter that is partitioned already.
    kept = float32_names(model, dtype)
    if internals.STORAGE_DEVICE.read(zero) is not device:  # offloaded, into one shared buffer
        _check_none_kept(model, kept, dtype)
    defaults = {"device": device, "process_group": dist.group.WORLD}
    materialize_part = part_materializer(model, defaults | materialize_options)
    to_cast = {
        parameter
        for parameter, tied in parameter_slots(model).items()
        if parameter.is_floating_point() and kept.isdisjoint(slot.name for slot in tied)
    }
    for module in _children_first(model):
        if module is model or next(module.parameters(recurse=False), None) is not None:
            materialize_part(module)
            for parameter in to_cast.intersection(module.parameters(recurse=False)):
                parameter.data = parameter.data.to(dtype)
                to_cast.remove(parameter)
            deepspeed.zero.Init(module=module, config_dict_or_path=config)
    return model


def _check_none_kept(model: nn.Module, kept: set[str], dtype: torch.dtype) -> None:
    firsts = (tied[0] for tied in parameter_slots(model).values() if kept & {s.name for s in tied})
    if names := [slot.name for slot in firsts if slot.tensor.dtype != dtype]:
        raise ValueError(
            f"The model keeps {listed(names)} in float32, but offloaded parameters all have "
            f"{dtype}. Leave offload_param out or, if they may lose their precision, call "
            f"model.to({dtype}) first."
        )


def _children_first(model: nn.Module) -> list[nn.Module]:
    order: list[nn.Module] = []
    model.apply(order.append)
    return list(dict.fromkeys(order))
