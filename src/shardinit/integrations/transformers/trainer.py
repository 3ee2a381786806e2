"""`TrainerMixin`: the Trainer and its subclasses take a deferred model.

Under FSDP, the Trainer hands its model to `accelerator.prepare` before it trains, evaluates or
resumes, so the model gets its values there. Otherwise the Trainer's constructor moves the model to
its device, so it gets them just before.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import StateDictType
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME

from shardinit.deferred import is_deferred
from shardinit.integrations.accelerate import (
    check_options,
    check_sharding,
    fill_undeferred,
    head_in_root,
    is_sharded,
    materialize_first,
    prepare_with,
    warn_of_lost_settings,
)
from shardinit.integrations.transformers import internals
from shardinit.integrations.transformers.quantised_bases import without_quantised_base
from shardinit.integrations.transformers.trainer_checkpoints import (
    exact_loading,
    exact_saving,
    remove_ours,
)
from shardinit.integrations.trl import is_from_trl, while_constructing
from shardinit.saving import save

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Lets transformers' `Trainer`, or a subclass such as TRL's, take a deferred model.

    List it before the trainer's class. The trainer's own arguments decide the sharding, precision
    and recomputation, and `args.seed` is the seed. The constructor takes one more keyword,
    `materialize_options`, a mapping that is passed to `materialize`. Its `checkpoint` and `rules`
    also apply to a model that has values.

    With TRL, the model may also be a name. Reference and reward models, whether deferred or loaded
    by TRL, are sharded as the model is, and `peft_config` and `chat_template_path` are recorded.

    `resume_from_checkpoint` and `load_best_model_at_end` restore every trained weight, also of a
    model whose saved keys are renamed or fused.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> class MyTrainer(shardinit.integrations.transformers.TrainerMixin, Trainer):
        ...     pass
        >>> model = shardinit.defer(GPT2LMHeadModel, GPT2Config(n_layer=1, n_head=1, n_embd=8))
        >>> trainer = MyTrainer(model, TrainingArguments("run", seed=0, use_cpu=True))
        >>> shardinit.is_deferred(trainer.model)
        False
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"TrainerMixin has no effect after the trainer's class. List it first: "
                f"class {cls.__name__}(TrainerMixin, Trainer)."
            )

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        materialize_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._materialize_options = dict(materialize_options or {})
        self._received: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        check_options(self._materialize_options)
        internals.SAVE_OPTIMIZER.place()  # raises if our override would never be called
        with while_constructing(self, self._options, self._prepare_model):
            super().__init__(model, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        accelerator, own_prepare = self.accelerator, self.accelerator.prepare

        def prepare_for_trl(*objects: Any, **keywords: Any) -> Any:
            """TRL uses the head's weight without calling the head: see `trl/heads.py`."""
            with contextlib.ExitStack() as stack:
                for model in objects:
                    if isinstance(model, nn.Module) and not is_sharded(model):
                        stack.enter_context(head_in_root(model))
                return own_prepare(*objects, **keywords)

        def prepare(*objects: Any, **keywords: Any) -> Any:
            is_for_trl = accelerator.is_fsdp2 and is_from_trl(self)
            own = functools.partial(prepare_for_trl if is_for_trl else own_prepare, **keywords)
            return prepare_with(own, accelerator, objects, self._options())

        accelerator.prepare = prepare
        if self.model is not None:
            self._receive(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model: nn.Module = super().call_model_init(*args, **kwargs)
        self._receive(model)
        return model

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.torch_compile and is_deferred(self.model):  # it is evaluated unsharded
            materialize_first(self.accelerator, self.model, self._options())
        return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._prepare_model()
        if not _internal_call and _has_sharded_state_dict(self.accelerator):
            self._save_from_shards(self.args.output_dir if output_dir is None else output_dir)
        elif _internal_call and output_dir is not None and self.args.save_only_model:
            remove_ours(self, output_dir)  # otherwise, `exact_saving` does
        with without_quantised_base(self.model):
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with exact_saving(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        with exact_loading():
            super()._load_optimizer_and_scheduler(*args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with exact_loading():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with exact_loading():
            super()._load_best_model()

    def _save_from_shards(self, folder: str) -> None:
        """With a sharded state dict, the Trainer's own `save_model` writes nothing."""
        save(self.model, folder, force=True)
        if self.args.should_save:
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))

    def _prepare_model(self) -> None:
        """Shard and materialise the model, if it is needed before the Trainer would do that."""
        if is_deferred(self.model):
            self.model: Any = self.accelerator.prepare(self.model)
            self.model_wrapped = self.model

    def _options(self) -> dict[str, Any]:
        return {"seed": self.args.seed, **self._materialize_options}

    def _receive(self, model: nn.Module) -> None:
        """Check a new model, and materialise it now unless FSDP is going to shard it."""
        is_by_transformers = getattr(model, "is_distributed_loading_by_transformers", False)
        if not is_by_transformers:
            check_sharding(self.accelerator, model)
        elif self.is_fsdp_enabled:
            warn_of_lost_settings(self.accelerator, keeps_precision=True)
        args = self.args
        is_moved_whole = args.place_model_on_device or args.fp16_full_eval or args.bf16_full_eval
        can_wait = self.is_fsdp_enabled and not is_moved_whole and not is_by_transformers
        if is_deferred(model) and not can_wait:
            materialize_first(self.accelerator, model, self._options())
        elif not is_deferred(model) and model not in self._received:  # later, it may be trained
            fill_undeferred(self.accelerator, model, self._options())
        self._received.add(model)


def _has_sharded_state_dict(accelerator: Accelerator) -> bool:
    return bool(
        accelerator.is_fsdp2
        and accelerator.state.fsdp_plugin.state_dict_type == StateDictType.SHARDED_STATE_DICT
    )
