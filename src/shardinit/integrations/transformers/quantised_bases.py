"""Keep the Trainer from gathering a quantised base when it saves the adapter on top of it.

torch cannot gather torchao's weights, and peft would drop the base in any case.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from accelerate.utils import is_peft_model
from torch import nn

from shardinit.exchange import has_plain_values
from shardinit.layout import is_distributed, local_tensors


@contextlib.contextmanager
def without_quantised_base(model: nn.Module) -> Iterator[None]:
    """Leave the sharded quantised weights out of a `PeftModel`'s state dict, inside the block."""
    with contextlib.ExitStack() as stack:
        if is_peft_model(model) and getattr(model, "is_quantized", False):
            stack.enter_context(model.register_state_dict_post_hook(_drop_quantised))
        yield


def _drop_quantised(model: nn.Module, state: dict[str, Any], *_: object) -> None:
    for key, value in list(state.items()):
        if is_distributed(value) and not (
            value.is_floating_point() and all(map(has_plain_values, local_tensors(value)))
        ):
            del state[key]
