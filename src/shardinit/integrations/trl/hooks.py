"""The functions that are replaced while a trainer is built."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import Accelerator
from transformers import AutoModelForSequenceClassification

from shardinit._torch import patched, replaced
from shardinit.integrations.peft import ADD_ADAPTER, GET_PEFT_MODEL
from shardinit.integrations.trl import edits, internals
from shardinit.integrations.trl.heads import check_head, show_absent_bias_
from shardinit.integrations.trl.models import Models

Function = Callable[..., Any]


def is_from_trl(trainer: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "trl" for kind in type(trainer).__mro__)


@contextlib.contextmanager
def while_constructing(
    trainer: Any, options: Callable[[], dict[str, Any]], prepare_policy: Callable[[], None]
) -> Iterator[None]:
    """Wrap the constructor of `trainer`. Unless it is TRL's, only its adapters are recorded.

    Args:
        trainer: It has no attributes yet.
        options: Returns the policy's options for `materialize`, once the trainer has arguments.
        prepare_policy: Shards and materialises the policy, ahead of the Trainer.
    """
    with contextlib.ExitStack() as stack:

        def hook(place: tuple[object, str], around: Function, patch: Function = replaced) -> Any:
            """Make a function call `around(original, ...)`, and return the original."""
            own: Function = stack.enter_context(
                patch(*place, lambda *args, **kw: around(own, *args, **kw))
            )
            return own

        if "peft" in sys.modules:
            hook(GET_PEFT_MODEL.place(), edits.get_peft_model)
            hook(ADD_ADAPTER.place(), edits.add_adapter)
        if not is_from_trl(trainer):
            yield
            return
        models = Models(trainer, options, prepare_policy)
        hook(internals.CLONE_TEMPLATE.place(), edits.clone_chat_template)
        models.own_prepare_fsdp = hook(internals.PREPARE_FSDP.place(), models.before_preparing)
        hook(internals.PREPARE_DEEPSPEED.place(), models.before_preparing)
        hook(internals.CREATE_MODEL.place(), models.load)
        if internals.HASH_MODULE.is_present():
            hook(internals.HASH_MODULE.place(), models.hash)
        # For reward models, TRL calls these two libraries directly.
        hook((AutoModelForSequenceClassification, "from_pretrained"), models.load, patched)
        hook((Accelerator, "prepare_model"), models.prepare_model, patched)
        yield
    models.fill_unprepared()
    check_head(trainer.model)
    show_absent_bias_(trainer.model)
