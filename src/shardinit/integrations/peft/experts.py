"""LoRA on stacked experts (`target_parameters`), for expert parallelism."""

import sys
from typing import Any

from torch import nn

from shardinit.integrations.peft.internals import PARAM_WRAPPER
from shardinit.parallel import AdaptedExperts


def adapted_experts(module: nn.Module, ranks: int) -> AdaptedExperts | None:
    """peft gives each expert consecutive rows of `lora_A`, but every n-th column of `lora_B`."""
    is_in_use = PARAM_WRAPPER.module in sys.modules and PARAM_WRAPPER.is_present()
    if not is_in_use or not isinstance(module, PARAM_WRAPPER.get()):
        return None
    wrapper: Any = module
    if wrapper.get_param().ndim != 3:
        raise ValueError(
            f"has LoRA on {wrapper.parameter_name!r}, which is not a stack of matrices, so its "
            "factors cannot be split by expert. Leave it out of target_parameters."
        )
    attributes = {
        "num_experts": wrapper.num_experts // ranks,
        # peft takes a single expert for a linear layer, whose orientation this flag gives.
        "fan_in_fan_out": bool(getattr(wrapper.get_base_layer(), "is_transposed", False)),
    }
    factors = [layer.weight for layer in wrapper.lora_B.values()]
    return AdaptedExperts(wrapper.base_layer, factors, attributes)
