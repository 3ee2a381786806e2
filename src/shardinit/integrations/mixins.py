"""`shard` and `materialize` as methods of a model, under the names that MindSpeed-MM uses."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from shardinit import init
from shardinit._torch import parameter_dict, reset_method
from shardinit.errors import UninitializedError
from shardinit.integrations.global_writes import global_writes
from shardinit.integrations.parts import names_a_source
from shardinit.layout import is_distributed, layout_of
from shardinit.materializing import materialize
from shardinit.model import parameter_slots
from shardinit.parallel import (
    ConfigLike,
    ShardConfig,
    as_config,
    calling_ranks,
    is_norm,
    prepare,
    select,
    watch_units,
    wrap_units,
)

_Scheme = Callable[[nn.Module], object]

_BIAS = re.compile("(^|_)bias(_|$)", re.IGNORECASE)
_TORCH_NORMS = (nn.LayerNorm, nn.RMSNorm)


class FSDP2Mixin:
    """Gives an `nn.Module` a `fully_shard` method, with steps that the model can override.

    Attributes:
        fsdp2_config: The `ShardConfig` that `fully_shard` used.
        fsdp2_kwargs: The keyword arguments that it made for torch's `fully_shard`.

    Examples:
        On every rank, after `init_process_group`:

        >>> class Model(nn.Linear, shardinit.FSDP2Mixin): ...
        >>> model = shardinit.defer(Model, 8, 8)
        >>> model.fully_shard(seed=0)
        True
    """

    fsdp2_config: ShardConfig
    fsdp2_kwargs: dict[str, Any]
    _fsdp2_strict = True  # if not, `fully_shard` has given the warnings before `_fully_shard` runs

    def fully_shard(
        self,
        process_group: dist.ProcessGroup | None = None,
        fsdp2_config_path: ConfigLike = None,
        *,
        mesh: DeviceMesh | None = None,
        strict: bool = True,
        fsdp_plan: object = None,
        **materialize_options: Any,
    ) -> bool:
        """Shard the model, materialise it if it is on meta, and call `post_meta_init`.

        Whatever `shard` and `materialize` raise passes through. After an error of `materialize`,
        the model is sharded and not yet filled.

        Args:
            process_group: The ranks to shard over, which all make this call. By default, all.
            fsdp2_config_path: A YAML path, a mapping or a `ShardConfig`, as for `shard`.
            mesh: In place of `process_group`, the data-parallel part of a mesh of your own.
            strict: If false, unknown keys and patterns that match nothing only warn.
            fsdp_plan: What MindSpeed-MM's trainer passes. Nothing is done then, and that trainer
                shards the model itself: the plan does not say which ranks share a shard. A model
                with its own `post_meta_init` refuses `forward` until you have called that.
            **materialize_options: Passed to `materialize`, which needs `seed=` for any draw.
                `checkpoint` and `rules` also apply to a model that has values.

        Returns:
            True, or False if `fsdp_plan` is given.

        Raises:
            TypeError: If the class is no `nn.Module`, `materialize` lacks one of the options, or
                `fsdp_plan` comes with other arguments.
            ValueError: If the model has values, and `init` is given.

        Examples:
            On every rank, after `init_process_group`:

            >>> class Model(nn.Linear, shardinit.FSDP2Mixin): ...
            >>> model = shardinit.defer(Model, 8, 8)
            >>> model.fully_shard(fsdp2_config_path={"param_dtype": "bf16"}, seed=0)
            True
            >>> model.weight.is_meta
            False
        """
        model = _as_module(self)
        if fsdp_plan is not None:
            _decline(model, process_group, fsdp2_config_path, mesh, *materialize_options.values())
            return False
        is_meta = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        with calling_ranks(process_group, mesh).fail_together():
            _check_options(model, materialize_options, is_meta)
            _check_steps(model)
            config = as_config(fsdp2_config_path, strict=strict)
        _, options = prepare(model, config, process_group, mesh, strict=strict)
        self.fsdp2_config, self.fsdp2_kwargs, self._fsdp2_strict = config, options, strict
        plain = [module for module in model.modules() if not isinstance(module, FSDPModule)]
        self._fully_shard(options, config)
        watch_units(model, [m for m in plain if isinstance(m, FSDPModule)], options["mesh"])
        if is_meta or names_a_source(materialize_options):
            try:
                materialize(model, **materialize_options)
            except Exception as error:
                error.add_note(
                    f"The model is sharded{', and still on meta' if is_meta else ''}. To go on, "
                    "call shardinit.materialize(model, ...) and then model.post_meta_init()."
                )
                raise
        self.post_meta_init()
        return True

    def _fully_shard(self, fsdp2_kwargs: dict[str, Any], fsdp2_config: ShardConfig) -> None:
        """Set up recomputation, wrap the units and the root, and set prefetching.

        Experts and ignored modules are done by now. An override calls torch's `fully_shard` on
        the modules of its choice, and ends with the model itself.

        Args:
            fsdp2_kwargs: To pass to each call of torch's `fully_shard`.
            fsdp2_config: The checked config.

        Examples:
            On every rank, after `init_process_group`:

            >>> from torch.distributed.fsdp import fully_shard
            >>> class Model(nn.Sequential, shardinit.FSDP2Mixin):
            ...     def _fully_shard(self, fsdp2_kwargs, fsdp2_config):
            ...         for module in (self[0], self):
            ...             fully_shard(module, **fsdp2_kwargs)
            >>> shardinit.defer(lambda: Model(nn.Linear(8, 8), nn.Linear(8, 2))).fully_shard(seed=0)
            True
        """
        model = _as_module(self)
        selection = select(model, fsdp2_config, None if self._fsdp2_strict else lambda _: None)
        wrap_units(model, selection, fsdp2_config, fsdp2_kwargs)

    def post_meta_init(self) -> None:
        """A hook that `fully_shard` calls last, when every tensor has its values.

        Examples:
            On every rank, after `init_process_group`:

            >>> class Model(nn.Linear, shardinit.FSDP2Mixin):
            ...     def post_meta_init(self):
            ...         print("on meta:", self.weight.is_meta)
            >>> shardinit.defer(Model, 8, 8).fully_shard(seed=0)
            on meta: False
            True
        """

    def freeze(self, config: Any) -> None:
        """A hook for your trainer to call before `fully_shard`. By default it does nothing.

        Args:
            config: The model's own config.

        Examples:
            >>> class Model(nn.Linear, shardinit.FSDP2Mixin):
            ...     def freeze(self, config):
            ...         self.bias.requires_grad_(not config["freeze_bias"])
            >>> model = shardinit.defer(Model, 8, 8)
            >>> model.freeze({"freeze_bias": True})
            >>> model.bias.requires_grad
            False
        """


class WeightInitMixin:
    """Gives an `nn.Module` a generic `init_weights`, whose values do not depend on the layout.

    `materialize` calls it for a model built under `torch.device("meta")`. A deferred model takes
    its values from its constructor, so call it there.

    Examples:
        >>> class Model(nn.Linear, shardinit.WeightInitMixin): ...
        >>> with torch.device("meta"):
        ...     model = Model(8, 8)
        >>> shardinit.materialize(model, seed=0)["weight"].description
        'normal(mean=0, std=0.02)'
    """

    def init_weights(self) -> None:
        """Apply `_init_weights` to every module, children first.

        A nested module with its own `_init_weights` governs its subtree, and a module with
        `_is_initialized` set is skipped. On a sharded model, every rank makes this call.

        Raises:
            TypeError: If the class is no `nn.Module`.
            Error: If the model is sharded and has values, and an override writes to a slice of a
                sharded dim, or draws other than normally or uniformly.

        Examples:
            >>> class Model(nn.Linear, shardinit.WeightInitMixin): ...
            >>> model = Model(8, 2)
            >>> model.init_weights()
            >>> model.bias.tolist()
            [0.0, 0.0]
        """
        model = _as_module(self)
        shared = {
            id(parameter) for parameter, held in parameter_slots(model).items() if len(held) > 1
        }
        tied = []
        with torch.no_grad():
            for module, scheme in _schemes(model, self._init_weights, set()):
                if not getattr(module, "_is_initialized", False):
                    with global_writes():
                        scheme(module)
                    if isinstance(module, nn.Embedding) and id(module.weight) in shared:
                        tied.append(module)
            for embedding in tied:  # a head has drawn its padding row again
                _zero_padding(embedding)

    def _init_weights(self, module: nn.Module, std: float = 0.02) -> None:
        """Initialise the tensors that `module` holds itself. Override it for another scheme.

        Biases and padding rows get 0, scales of norms 1, and other floating-point parameters a
        normal draw. Running statistics and `nn.MultiheadAttention` get their own reset.

        Args:
            module: One module of the model.
            std: The standard deviation of the normal draws.

        Examples:
            >>> class Model(shardinit.WeightInitMixin, nn.Linear):
            ...     def _init_weights(self, module):
            ...         super()._init_weights(module, std=0.01)
            >>> shardinit.materialize(Model(8, 8, device="meta"), seed=0)["weight"].description
            'normal(mean=0, std=0.01)'
        """
        if getattr(module, "_is_initialized", False):
            return
        with torch.no_grad(), global_writes():
            if isinstance(module, nn.MultiheadAttention) and (reset := reset_method(module)):
                reset()
                return
            for name, parameter in parameter_dict(module).items():
                if parameter is not None and parameter.is_floating_point():
                    _init_parameter(module, name, parameter, std)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                _zero_padding(module)
            if getattr(module, "track_running_stats", False):
                cast(nn.BatchNorm1d, module).reset_running_stats()


def _as_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{type(model).__name__} must also inherit from torch.nn.Module.")
    return model


def _decline(model: nn.Module, *other_arguments: object) -> None:
    """Leave the sharding to MindSpeed-MM's trainer, which skips the model's own steps."""
    if any(argument is not None for argument in other_arguments):
        raise TypeError(
            "fsdp_plan= leaves the sharding to MindSpeed-MM's trainer, so the other arguments "
            "would do nothing. To shard here, pass the job file as fsdp2_config_path instead."
        )
    if _overrides(model, "_fully_shard"):
        warnings.warn(
            f"MindSpeed-MM's trainer shards this model by its fsdp_plan, and does not call "
            f"_fully_shard of {type(model).__name__}.",
            stacklevel=3,
        )
    if _overrides(model, "post_meta_init") and "post_meta_init" not in vars(model):
        vars(model)["post_meta_init"] = _PendingPostMetaInit(model)


def _overrides(model: nn.Module, name: str) -> bool:
    return getattr(type(model), name) is not getattr(FSDP2Mixin, name)


class _PendingPostMetaInit:
    """Stands for a model's `post_meta_init`, and refuses `forward` until that has been called."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._guard = model.register_forward_pre_hook(_refuse_forward, prepend=True)

    def __call__(self) -> None:
        self._guard.remove()
        vars(self._model).pop("post_meta_init", None)
        self._model.post_meta_init()


def _refuse_forward(model: nn.Module, args: object) -> None:
    raise UninitializedError(
        f"MindSpeed-MM's trainer does not call post_meta_init of {type(model).__name__}. Call "
        "model.post_meta_init() yourself, after materialize and before the first forward."
    )


def _check_steps(model: nn.Module) -> None:
    """Refuse overrides of steps that MindSpeed-MM's mixin would call, and ours would skip."""
    steps = ("_pre_fully_shard", "_init_ep_model", "_post_fully_shard")
    if found := [name for name in steps if hasattr(type(model), name)]:
        raise TypeError(
            f"{type(model).__name__} defines {' and '.join(found)}, which fully_shard never calls. "
            "Move that code into _fully_shard or post_meta_init, or remove it."
        )


def _check_options(model: nn.Module, options: dict[str, Any], is_meta: bool) -> None:
    inspect.signature(materialize).bind(model, **options)
    if options.get("init") is not None and not is_meta:
        raise ValueError(
            "The model already has its values, so init= would do nothing. Build it with "
            "shardinit.defer, or pass rules=."
        )


def _schemes(
    module: nn.Module, scheme: _Scheme, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, _Scheme]]:
    """Yield each module once, children first, with the nearest `_init_weights` at or above it."""
    seen.add(module)
    own = module._init_weights if hasattr(type(module), "_init_weights") else None  # noqa: SLF001
    takes_module = callable(own) and bool(inspect.signature(own).parameters)
    scheme = cast(_Scheme, own) if takes_module else scheme
    for child in module.children():
        if child not in seen:
            yield from _schemes(child, scheme, seen)
    yield module, scheme
    if callable(own) and not takes_module:  # `_init_weights(self)` sets its whole subtree at once
        yield module, lambda _: own()


def _init_parameter(module: nn.Module, name: str, parameter: Tensor, std: float) -> None:
    is_vector = sum(size > 1 for size in parameter.shape) <= 1
    in_norm = isinstance(module, _TORCH_NORMS) or (is_vector and is_norm(module))
    is_bias = _BIAS.search(name) and "weight" not in name
    if is_bias or (in_norm and name in ("beta", "b", "shift")):
        init.zeros_(parameter)
    elif in_norm:
        init.ones_(parameter)
    else:
        init.normal_(parameter, std=std)


def _zero_padding(embedding: nn.Embedding | nn.EmbeddingBag) -> None:
    if (row := embedding.padding_idx) is None:
        return
    if not is_distributed(embedding.weight):
        embedding.weight[row].zero_()
        return
    for piece in layout_of(embedding.weight).pieces:
        if 0 <= (local_row := row - piece.window.offsets[0]) < len(piece.tensor):
            piece.tensor[local_row].zero_()
