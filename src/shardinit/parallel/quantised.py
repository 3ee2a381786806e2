"""Refuse the quantised weights that FSDP2 cannot cut, before it fails halfway through the model."""

import torch
from torch import Tensor

from shardinit._torch import is_wrapper, own_class, with_subclass_functions
from shardinit.errors import ConfigError
from shardinit.layout import is_distributed
from shardinit.messages import listed
from shardinit.parallel.owners import Slots


def check_can_be_cut(slots: Slots) -> None:
    """Raise for parameters such as torchao's weights for inference, which lack FSDP2's ops."""
    if torch.__version__ < "2.12.dev0":
        _refuse_integers(slots)
    by_class: dict[type[Tensor], list[Tensor]] = {}
    for parameter in slots:
        if is_wrapper(parameter) and not is_distributed(parameter):
            by_class.setdefault(own_class(parameter), []).append(parameter)
    for kind, parameters in by_class.items():
        if hasattr(kind, "fsdp_pre_all_gather"):
            continue
        try:
            with torch.no_grad(), with_subclass_functions():
                parameters[0].new_zeros(torch.chunk(parameters[0], 2)[0].shape)
        except NotImplementedError as error:
            raise ConfigError(
                f"FSDP2 cannot shard a {kind.__name__}, as in "
                f"{listed(slots[parameter][0].name for parameter in parameters)}. Quantise for "
                "training, as with bitsandbytes' 4 bits or torchao's NF4WeightOnlyConfig, or keep "
                "these whole with ignored_modules."
            ) from error


def integer_names(slots: Slots) -> list[str]:
    return [
        held[0].name for p, held in slots.items() if not (p.is_floating_point() or p.is_complex())
    ]


def _refuse_integers(slots: Slots) -> None:
    if found := integer_names(slots):
        raise ConfigError(
            f"FSDP2 shards integers, such as the 4-bit codes in {listed(found)}, from torch 2.12 "
            "on. Upgrade torch, or keep these whole with ignored_modules."
        )
