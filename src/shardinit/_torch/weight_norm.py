"""The old `weight_norm` is a hook, and a module lists its hooks only under a private name."""

from torch import nn
from torch.nn.utils.weight_norm import WeightNorm


def refresh_normed_weights_(model: nn.Module) -> None:
    """Compute each normed weight from its two parameters, as the next forward would."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                hook(module, ())
