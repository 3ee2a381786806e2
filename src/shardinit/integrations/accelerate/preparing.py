"""`prepare`: give a deferred model its values at the moment that accelerate's setup needs.

| Setup | Moment |
|---|---|
| FSDP2 | After accelerate has sharded the model |
| FSDP1, ZeRO-3 | A part at a time, just before that part is sharded |
| Any other | Before accelerate sees the model, which every rank holds whole |
"""

import contextlib
import functools
import inspect
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.utils import fsdp2_prepare_model
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

from shardinit._torch import patched
from shardinit.deferred import is_deferred
from shardinit.errors import ConfigError, Error
from shardinit.formats import Checkpoint, open_checkpoint
from shardinit.integrations.parts import names_a_source, part_materializer
from shardinit.layout import is_distributed, ranks_of
from shardinit.materializing import materialize, plan_sources, reshard
from shardinit.messages import listed
from shardinit.model import named_modules, parameter_slots
from shardinit.parallel import Slots, check_can_be_cut, integer_names

Options = Mapping[str, Any]

# A model is prepared again after an evaluation. By then accelerate itself has sharded it.
_CHECKED: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_EMBEDDING_GETTERS = ("get_input_embeddings", "get_output_embeddings")


def prepare(accelerator: Accelerator, *objects: Any, **materialize_options: Any) -> Any:
    """`accelerator.prepare(*objects)`, which also materialises the deferred models among them.

    The accelerator's own settings decide the sharding, precision and recomputation. Under FSDP2 a
    rank makes only its shard, and under FSDP1 and ZeRO-3 one block or module at a time.

    Args:
        accelerator: An `accelerate.Accelerator`.
        *objects: Models, optimisers, data loaders and schedulers. An optimiser may be built on
            the parameters of a deferred model.
        **materialize_options: Passed to `materialize`, such as `seed`. The device is the
            accelerator's by default. They apply to the deferred models. If there is none,
            `checkpoint` and `rules` apply to the models that are there.

    Returns:
        What `accelerator.prepare` returns.

    Raises:
        TypeError: If `accelerator` is no `Accelerator`, or an option is unknown.
        ValueError: If a model is sharded and accelerate would wrap it in DDP, FSDP1 or DeepSpeed,
            if `checkpoint` fits a model that has values beside a deferred one, or if `rules` or
            `init` is given to a setup that materialises a part at a time. Also all that
            `materialize` raises.

    Warns:
        UserWarning: If a model is sharded already, so that some of the settings cannot apply.

    Examples:
        >>> from accelerate import Accelerator
        >>> model = shardinit.defer(nn.Linear, 8, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> model, optimizer = shardinit.integrations.accelerate.prepare(
        ...     Accelerator(cpu=True), model, optimizer, seed=0
        ... )
        >>> shardinit.is_deferred(model)
        False
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"accelerator must be an Accelerator, not {type(accelerator).__name__}.")
    models = [value for value in objects if isinstance(value, nn.Module)]
    others = [model for model in models if not is_deferred(model)]
    if len(others) == len(models):
        for model in models:
            check_sharding(accelerator, model)
        for model in models:
            fill_undeferred(accelerator, model, materialize_options)
    elif others and materialize_options.get("checkpoint") is not None:
        materialize_options["checkpoint"] = _open_for_deferred_only(
            accelerator, others, materialize_options
        )
    return prepare_with(accelerator.prepare, accelerator, objects, materialize_options)


def _open_for_deferred_only(
    accelerator: Accelerator, others: Sequence[nn.Module], options: Options
) -> Checkpoint:
    """Open the checkpoint, and raise if it also fits one of the models that are not deferred.

    Such a model may be a teacher that must keep its values, or a copy that is meant to be loaded.
    """
    ranks = ranks_of((), [None if _is_alone(accelerator) else dist.group.WORLD])
    with ranks.on(accelerator.device).fail_together():
        checkpoint = open_checkpoint(options["checkpoint"], verify=options.get("verify", True))
        keys = {name: options[name] for name in ("key_map", "allow_missing") if name in options}
        for model in others:
            try:
                plan_sources(model, seed=0, checkpoint=checkpoint, **keys)
            except Error:  # it does not fit
                continue
            raise ValueError(
                f"checkpoint= also fits the {type(model).__name__} that is not deferred, so it is "
                "not clear which models should get it. Call shardinit.load(model, checkpoint) on "
                "each that should, and leave checkpoint= out."
            )
    return checkpoint


def prepare_with(
    own_prepare: Callable[..., Any],
    accelerator: Accelerator,
    objects: Sequence[Any],
    options: Options,
) -> Any:
    """`prepare`, where `own_prepare` stands for `accelerator.prepare`."""
    check_options(options)
    models = [value for value in objects if isinstance(value, nn.Module)]
    for model in models:
        check_sharding(accelerator, model)
    with contextlib.ExitStack() as stack:
        for model in filter(is_deferred, models):
            if accelerator.distributed_type != DistributedType.FSDP:
                materialize_first(accelerator, model, options)
            else:
                around = _around_fsdp2 if accelerator.is_fsdp2 else _around_fsdp1
                stack.enter_context(around(accelerator, model, _placed(accelerator, options)))
        _CHECKED.update(module for model in models for module in _roots(model))
        return own_prepare(*objects)


def prepare_frozen(
    accelerator: Accelerator,
    model: nn.Module,
    options: Options,
    wrap_fsdp1: Callable[[nn.Module], nn.Module],
) -> nn.Module:
    """Shard and materialise a deferred model that only runs forward, beside the one that trains.

    `accelerator.prepare` takes one model under FSDP2, and notes that model's blocks in the plugin.
    """
    placed = _placed(accelerator, options)
    if is_sharded(model):
        materialize(model, **placed)
    elif accelerator.distributed_type != DistributedType.FSDP:
        materialize_first(accelerator, model, options)
        return model
    elif accelerator.is_fsdp2:
        model.requires_grad_(False)  # or mixed precision would keep it in float32
        with _fitted_to(accelerator, model), _around_fsdp2(accelerator, model, placed):
            fsdp2_prepare_model(accelerator, model)
    else:
        with _fitted_to(accelerator, model), _around_fsdp1(accelerator, model, placed):
            return wrap_fsdp1(model)
    model.register_forward_hook(_reshard_after_forward)
    return model


def _reshard_after_forward(model: nn.Module, args: object, output: object) -> None:
    """Free the embeddings and the head, which FSDP2 keeps whole for a backward."""
    reshard(model)


@contextlib.contextmanager
def _fitted_to(accelerator: Accelerator, model: nn.Module) -> Iterator[None]:
    """Wrap those of the plugin's classes that `model` has, or else the model's own blocks."""
    plugin = accelerator.state.fsdp_plugin
    # Without a backward, nothing else would free the blocks that a forward has gathered.
    reshards = accelerator.is_fsdp2 or plugin.reshard_after_forward
    present = {type(module).__name__ for module in model.modules()}
    names = [name for name in plugin.transformer_cls_names_to_wrap or () if name in present]
    with (
        _set(plugin, "transformer_cls_names_to_wrap", names or None),
        _set(plugin, "auto_wrap_policy", plugin.auto_wrap_policy),
        _set(plugin, "reshard_after_forward", reshards),
    ):
        yield


def check_options(options: Options) -> None:
    inspect.signature(materialize).bind(nn.Module(), **options)


def materialize_first(accelerator: Accelerator, model: nn.Module, options: Options) -> None:
    """Materialise a model that accelerate has not seen yet. Under ZeRO-3, partition it too."""
    options = _placed(accelerator, options)
    plugin = accelerator.state.deepspeed_plugin
    if plugin is not None and plugin.zero_stage == 3:
        from shardinit.integrations import deepspeed

        deepspeed.materialize(model, plugin.deepspeed_config, **options)
    else:
        materialize(model, **options)


def fill_undeferred(accelerator: Accelerator, model: nn.Module, options: Options) -> None:
    """Apply the checkpoint and the rules, if any, to a model that `defer` did not build."""
    if names_a_source(options):
        group = None if _is_alone(accelerator) or is_sharded(model) else dist.group.WORLD
        materialize(model, **_placed(accelerator, {"process_group": group, **options}))


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_distributed, model.parameters())) or any(
        isinstance(module, FSDPModule) for module in model.modules()
    )


def check_sharding(accelerator: Accelerator, model: nn.Module) -> None:
    """Refuse a sharded model that accelerate cannot take, and name the settings that it loses."""
    roots = _roots(model)
    if any(root in _CHECKED for root in roots) or not is_sharded(model):
        return
    if accelerator.is_fsdp2:
        if any(isinstance(root, FSDPModule) for root in roots):
            warn_of_lost_settings(accelerator, keeps_precision=False)
            _CHECKED.update(roots)
        return
    parallelism = accelerator.parallelism_config
    is_tensor_parallel = parallelism is not None and parallelism.tp_enabled
    if accelerator.distributed_type != DistributedType.NO and not is_tensor_parallel:
        raise ValueError(
            "The model is already sharded, and without the FSDP2 plugin accelerate would wrap it "
            "again. Turn that plugin on (for the Trainer, fsdp=True), or pass a model that is not "
            "sharded."
        )


def warn_of_lost_settings(accelerator: Accelerator, *, keeps_precision: bool) -> None:
    """Name the settings that accelerate applies only while it shards a model itself."""
    plugin = accelerator.state.fsdp_plugin
    is_mixed = accelerator.mixed_precision != "no" and not keeps_precision
    settings = {
        f"mixed precision ({accelerator.mixed_precision})": is_mixed,
        "mixed_precision_policy": plugin.mixed_precision_policy is not None
        and accelerator.mixed_precision == "no",
        "activation_checkpointing": plugin.activation_checkpointing,
        "cpu_offload": isinstance(plugin.cpu_offload, CPUOffloadPolicy),
        "ignored_modules": plugin.ignored_modules is not None,
        "reshard_after_forward": plugin.reshard_after_forward is False,
        "transformer_cls_names_to_wrap": plugin.transformer_cls_names_to_wrap,
        "min_num_params": plugin.min_num_params,
    }
    if lost := [name for name, is_set in settings.items() if is_set]:
        warnings.warn(
            f"The model is already sharded, so these settings of accelerate do not apply: "
            f"{', '.join(lost)}. Pass the deferred model without sharding it, or move them to "
            "the sharding config.",
            stacklevel=5,
        )


@contextlib.contextmanager
def _around_fsdp2(accelerator: Accelerator, model: nn.Module, options: Options) -> Iterator[None]:
    plugin = accelerator.state.fsdp_plugin
    fill: Callable[[nn.Module], object] = functools.partial(materialize, **options)
    if not is_sharded(model):
        check_can_be_cut(_slots_to_shard(plugin, model))
    if not is_sharded(model) and (ignored := _ignored_modules(plugin, model)):
        fill = part_materializer(model, options)
        for module in ignored:
            fill(module)
    # That option sends rank 0's weights to the others. Here, each rank makes its own shard.
    with _set(plugin, "cpu_ram_efficient_loading", False), head_in_root(model, only_if_tied=True):
        yield
    fill(model)


@contextlib.contextmanager
def head_in_root(model: nn.Module, *, only_if_tied: bool = False) -> Iterator[None]:
    """Keep accelerate from making the head an FSDP2 unit without the embeddings.

    It finds a tie only if both have the same `weight`. peft's wrappers replace that, and accelerate
    would shard the tied parameter twice. So such embeddings stay in the root unit too.
    """
    first, head = (getattr(model, name, lambda: None)() for name in _EMBEDDING_GETTERS)
    hidden: Sequence[str] = ()
    if isinstance(first, nn.Module) and isinstance(head, nn.Module):
        if set(first.parameters()).isdisjoint(head.parameters()):
            hidden = () if only_if_tied else _EMBEDDING_GETTERS[1:]
        elif getattr(first, "weight", first) is not getattr(head, "weight", head):
            hidden = _EMBEDDING_GETTERS
    with contextlib.ExitStack() as stack:
        for name in hidden:
            stack.enter_context(patched(model, name, lambda: None))
        yield


@contextlib.contextmanager
def _around_fsdp1(accelerator: Accelerator, model: nn.Module, options: Options) -> Iterator[None]:
    plugin = accelerator.state.fsdp_plugin
    _check_can_be_flattened(_slots_to_shard(plugin, model))
    fill = part_materializer(model, options)
    for module in _ignored_modules(plugin, model):
        fill(module)
    with _set(plugin, "param_init_fn", fill):
        yield
    fill(model)  # FSDP1 asks for no unit whose only meta tensors are plain attributes


def _check_can_be_flattened(slots: Slots) -> None:
    if found := integer_names(slots):
        raise ConfigError(
            f"FSDP1 cannot shard integers, such as the 4-bit codes in {listed(found)}. Use FSDP2: "
            "set fsdp_version=2 in the plugin or, for the Trainer, fsdp_config={'version': 2}."
        )


def _slots_to_shard(plugin: Any, model: nn.Module) -> Slots:
    ignored = {p for module in _ignored_modules(plugin, model) for p in module.parameters()}
    return {p: held for p, held in parameter_slots(model).items() if p not in ignored}


def _ignored_modules(plugin: Any, model: nn.Module) -> list[nn.Module]:
    """Return the modules that need values early: accelerate moves them before it shards."""
    if isinstance(pattern := plugin.ignored_modules, str):
        return [module for name, module in model.named_modules() if re.fullmatch(pattern, name)]
    return list(plugin.ignored_modules or ())


def _placed(accelerator: Accelerator, options: Options) -> Options:
    """Add the device to `options`, and a process group for ranks that share no mesh."""
    has_mesh = accelerator.is_fsdp2 and accelerator.state.fsdp_plugin.ignored_modules is None
    group = None if _is_alone(accelerator) or has_mesh else dist.group.WORLD
    return {"device": accelerator.device, "process_group": group, **options}


def _is_alone(accelerator: Accelerator) -> bool:
    return accelerator.num_processes == 1 or not dist.is_initialized()


def _roots(model: nn.Module) -> list[nn.Module]:
    """Return the model, and the modules that it only wraps."""
    return [module for name, module in named_modules(model) if not name]


@contextlib.contextmanager
def _set(plugin: object, name: str, value: object) -> Iterator[None]:
    before = getattr(plugin, name)
    setattr(plugin, name, value)
    try:
        yield
    finally:
        setattr(plugin, name, before)
