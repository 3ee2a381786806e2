"""Defer the models that TRL loads by name, and shard the frozen ones as the policy is."""

import contextlib
import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from accelerate import Accelerator
from torch import nn

from shardinit.checks import fingerprint
from shardinit.deferred import defer, is_deferred
from shardinit.errors import ConfigError
from shardinit.integrations.accelerate import is_sharded, materialize_first, prepare_frozen
from shardinit.integrations.parts import names_a_source, without_sources
from shardinit.parallel import sharding_of

Function = Callable[..., Any]


@dataclass
class Models:
    """The hooks for one trainer. Each takes the function that it stands for first."""

    trainer: Any
    options: Callable[[], dict[str, Any]]
    prepare_policy: Callable[[], None]
    own_prepare_fsdp: Function = field(init=False)
    loaded: list[nn.Module] = field(default_factory=list)
    prepared: dict[nn.Module, nn.Module] = field(default_factory=dict)  # FSDP1 wraps a model

    def load(self, own: Function, /, *args: Any, **kwargs: Any) -> nn.Module:
        kwargs.setdefault("device_map", None)  # TRL's default on a GPU is "auto"
        model: nn.Module = defer(own, *args, **kwargs)
        self.loaded.append(model)
        return model

    def before_preparing(self, own: Function, /, model: nn.Module, *args: Any, **kw: Any) -> Any:
        return own(self._ready(model), *args, **kw)

    def prepare_model(
        self,
        own: Function,
        accelerator: Accelerator,
        /,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        if evaluation_mode and is_deferred(model):
            if not (self._runs_on_every_rank(model) or is_sharded(model)):
                materialize_first(accelerator, model, self._options_for(model))
            model, device_placement = self._ready(model), False  # moving would undo an offload
        return own(accelerator, model, device_placement, evaluation_mode)

    def hash(self, own: Function, /, module: nn.Module) -> str:
        """Name the cache of the reference's log-probabilities, which TRL is about to compute."""
        if not (is_deferred(module) or is_sharded(module) or self.trainer.is_deepspeed_enabled):
            return str(own(module))
        is_flat = self._ready(module) is not module or self.trainer.is_deepspeed_enabled
        if not is_flat:
            with contextlib.suppress(TypeError):  # on every rank, for quantised weights
                return fingerprint(module)
        return uuid.uuid4().hex  # never reuse a cache. TRL takes the first rank's name.

    def fill_unprepared(self) -> None:
        """Give values to what a subclass loaded for itself, since it expects an ordinary model."""
        in_policy = set(self.trainer.model.modules())
        for model in self.loaded:
            if model not in in_policy and is_deferred(model):
                materialize_first(self.trainer.accelerator, model, self._options_for(model))

    def _runs_on_every_rank(self, model: nn.Module) -> bool:
        """Only such a model may be sharded. A rank skips a teacher that it has no example for."""
        reference = getattr(self.trainer, "ref_model", None)
        judges = getattr(self.trainer, "reward_funcs", None) or ()
        return any(model is known for known in (self.trainer.model, reference, *judges))

    def _ready(self, model: nn.Module) -> nn.Module:
        """Return `model` with values, or its wrapper."""
        if is_deferred(model) and model is self.trainer.model:
            self.prepare_policy()
            self.prepared[model] = self.trainer.model
        elif is_deferred(model):
            options, accelerator = self._options_for(model), self.trainer.accelerator
            if not is_sharded(model):
                self._shard_like_policy(model)
            wrap_fsdp1 = functools.partial(self.own_prepare_fsdp, accelerator=accelerator)
            self.prepared[model] = prepare_frozen(accelerator, model, options, wrap_fsdp1)
        return self.prepared.get(model, model)

    def _shard_like_policy(self, model: nn.Module) -> None:
        """Repeat the call of `shard` that sharded the policy, if one did."""
        sharding = next(filter(None, map(sharding_of, self.trainer.model.modules())), None)
        try:
            if sharding is not None:
                sharding(model)
        except ConfigError as error:
            error.add_note(
                f"The trainer shards its {type(model).__name__} with the config of the model that "
                "trains. For another config, defer and shard it yourself, and pass it as a model."
            )
            raise

    def _options_for(self, model: nn.Module) -> dict[str, Any]:
        """A reference that TRL makes must start as the policy does. Other models need not."""
        options = self.options()
        if model is not getattr(self.trainer, "ref_model", None):
            return without_sources(options)
        if model not in self.loaded and names_a_source(options):
            raise ValueError(
                "It is not clear if the checkpoint or the rules in materialize_options also apply "
                "to ref_model. Leave ref_model out, and it starts as the model does. Or leave them "
                "out, and call shardinit.load(model, checkpoint) on each model that needs it."
            )
        return options
