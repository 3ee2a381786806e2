"""Record the edits that a trainer's constructor makes to a deferred model.

The trainer still decides on them, so what it does around them stays: TRL makes the rows of new
tokens trainable, and keeps a frozen copy of an adapter only if that came with the model.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardinit._torch import replaced
from shardinit.deferred import defer, is_deferred
from shardinit.integrations.accelerate import is_sharded
from shardinit.integrations.peft import ADD_ADAPTER, GET_PEFT_MODEL
from shardinit.integrations.trl import internals
from shardinit.internals import Target
from shardinit.recording import is_recording

# How to make each edit yourself.
_BEFORE_SHARDING = {
    GET_PEFT_MODEL: "leave peft_config out and call shardinit.defer(peft.get_peft_model, model, "
    "peft_config)",
    ADD_ADAPTER: "call shardinit.defer(model.add_adapter, 'ref', model.peft_config['default'])",
    internals.CLONE_TEMPLATE: "leave chat_template_path out, call model, tokenizer, added = "
    "shardinit.defer(trl.clone_chat_template, model, tokenizer, path), and give any LoraConfig "
    "trainable_token_indices=added and modules_to_save=['lm_head']",
}


@contextlib.contextmanager
def recorded(edit: Target) -> Iterator[None]:
    """Run `edit` under `defer` whenever the model that it is given is deferred."""

    def record(*args: Any, **kwargs: Any) -> Any:
        model = next((v for v in (*args, *kwargs.values()) if isinstance(v, nn.Module)), None)
        if model is None or is_recording() or not is_deferred(model):
            return own(*args, **kwargs)
        if is_sharded(model):
            if edit is ADD_ADAPTER and args[1:] and args[1] in args[0].peft_config:
                return None  # the user has added it before sharding, as the error advises
            raise ValueError(
                f"The trainer's call of {edit.name} would make parameters that the model's "
                "sharding does not know. Pass the model without sharding it. Or, before you shard "
                f"it, {_BEFORE_SHARDING[edit]}."
            )
        return defer(own, *args, **kwargs)

    with replaced(*edit.place(), record) as own:
        yield


@contextlib.contextmanager
def recorded_adapters() -> Iterator[None]:
    """Record the adapters that any trainer adds. One that does has imported peft."""
    if "peft" not in sys.modules:
        yield
        return
    with recorded(GET_PEFT_MODEL), recorded(ADD_ADAPTER):
        yield
