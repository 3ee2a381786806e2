"""The old `weight_norm` is a hook, and a module lists its hooks only under a private name."""

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def recomputed_attributes(module: nn.Module) -> set[str]:
    """The attributes that `weight_norm`, `spectral_norm` or pruning set before each forward."""
    hooks = getattr(module, "_forward_pre_hooks", {}).values()
    normed = {hook.name for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)}
    return normed | {hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)}


def refresh_normed_weights_(model: nn.Module) -> None:
    """Compute each normed weight from its two parameters, as the next forward would."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                hook(module, ())
