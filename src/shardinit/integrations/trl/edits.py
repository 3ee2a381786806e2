"""Record the edits that a trainer's constructor makes to a deferred model.

The trainer still decides on them, so what it does around them stays: TRL makes the rows of new
tokens trainable, and keeps a frozen copy of an adapter only if that came with the model.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from shardinit.deferred import defer, is_deferred
from shardinit.integrations.accelerate import is_sharded
from shardinit.integrations.trl.heads import share_new_rows_
from shardinit.recording import is_recording

Function = Callable[..., Any]


def get_peft_model(
    own: Function, /, model: nn.Module, peft_config: Any, *args: Any, **kw: Any
) -> Any:
    _check_unsharded(
        model, "leave peft_config out and call shardinit.defer(peft.get_peft_model, model, config)"
    )
    share_new_rows_(model, peft_config)
    return _edit(own, model, peft_config, *args, **kw)


def add_adapter(own: Function, model: Any, /, adapter_name: str, *args: Any, **kw: Any) -> None:
    if is_sharded(model) and adapter_name in model.peft_config:
        return  # the user has added it before sharding, as the error advises
    _check_unsharded(
        model,
        f"call shardinit.defer(model.add_adapter, {adapter_name!r}, model.peft_config['default'])",
    )
    _edit(own, model, adapter_name, *args, **kw)


def clone_chat_template(own: Function, /, model: nn.Module, *args: Any, **kw: Any) -> Any:
    _check_unsharded(
        model,
        "leave chat_template_path out, call model, tokenizer, added = shardinit.defer("
        "trl.clone_chat_template, model, tokenizer, path), and give any LoraConfig "
        "trainable_token_indices=added and, if the head is not tied, modules_to_save=['lm_head']",
    )
    return _edit(own, model, *args, **kw)


def _edit(own: Function, model: nn.Module, /, *args: Any, **kw: Any) -> Any:
    return defer(own, model, *args, **kw) if is_deferred(model) else own(model, *args, **kw)


def _check_unsharded(model: nn.Module, advice: str) -> None:
    if not is_recording() and is_deferred(model) and is_sharded(model):
        raise ValueError(
            "The trainer would add parameters that the model's sharding does not know. Pass the "
            f"model without sharding it. Or, before you shard it, {advice}."
        )
