"""TRL computes log-probabilities from the head's `weight` and `bias`, and never calls the head.

A head that is an FSDP2 unit by itself is then never gathered. TRL gathers the weight itself, but
that way its gradient is not reduced: each rank's rows would learn from that rank's batch alone.
"""

import warnings
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard


def check_head(model: nn.Module) -> None:
    """Refuse a model that is sharded so that its head would get wrong gradients."""
    head = _head_of(model)
    if not isinstance(head, FSDPModule) or not any(p.requires_grad for p in head.parameters()):
        return
    state_of = fully_shard.state
    if sum(state_of(module) is state_of(head) for module in model.modules()) == 1:
        raise ValueError(
            "The model's head is an FSDP2 unit by itself. TRL does not call the head, so its "
            "gradients would not be averaged over the ranks. Leave the head in the root unit: take "
            "it out of sub_modules_to_wrap, or pass the model without sharding it."
        )


def share_new_rows_(model: Any, peft_config: Any) -> None:
    """Let a tied head train the embeddings' new rows, and not a copy of itself.

    TRL asks for both. peft then nests the two wrappers, and the head cannot run.
    """
    copied = getattr(peft_config, "modules_to_save", None) or ()
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    if is_tied and "lm_head" in copied and getattr(peft_config, "trainable_token_indices", None):
        warnings.warn(
            "lm_head is tied to the embeddings and trains their new rows with them, so it is taken "
            "out of modules_to_save.",
            stacklevel=2,
        )
        peft_config.modules_to_save = [name for name in copied if name != "lm_head"] or None


def show_absent_bias_(model: nn.Module) -> None:
    """Give peft's wrapper of a tied head the `bias` that TRL reads, if that is None."""
    head: Any = _head_of(model)
    wrapped = getattr(head, "original_module", None)
    if isinstance(wrapped, nn.Linear) and wrapped.bias is None and not hasattr(head, "bias"):
        head.bias = None


def _head_of(model: nn.Module) -> nn.Module | None:
    return getattr(model, "get_output_embeddings", lambda: None)()
