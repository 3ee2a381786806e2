"""Choose the dim on which FSDP2 splits stacked experts, which may be fewer than the ranks."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from shardinit._torch import is_wrapper, local_tensor, no_subclass_functions, parameter_dict

MIN_NUMEL = 2**20  # an uneven split of a smaller tensor costs a rank at most a few megabytes

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def even_placement(parameter: Tensor, ranks: int) -> Shard:
    """Choose the first dim that `ranks` divides, so that a few experts spread over all ranks."""
    shape = _local(parameter).shape
    return Shard(next((dim for dim, size in enumerate(shape) if size % ranks == 0), 0))


def placement_of_stacks(
    model: nn.Module, named: Iterable[Tensor], ranks: int
) -> Callable[[nn.Parameter], Shard | None] | None:
    """Return FSDP2's `shard_placement_fn` for `named`, and for large stacks with too few rows."""
    found = (
        parameter
        for module in model.modules()
        if not isinstance(module, _CONVOLUTIONS)
        for parameter in parameter_dict(module).values()
        if parameter is not None and parameter.ndim >= 3 and _is_short_stack(parameter, ranks)
    )
    with no_subclass_functions():
        stacks = {id(parameter): parameter for parameter in (*named, *found)}
    placements = {key: even_placement(parameter, ranks) for key, parameter in stacks.items()}
    return (lambda parameter: placements.get(id(parameter))) if placements else None


def _is_short_stack(parameter: Tensor, ranks: int) -> bool:
    local = _local(parameter)  # a quantised one has its own all-gather, which expects dim 0
    return len(local) < ranks and local.numel() >= MIN_NUMEL and not is_wrapper(local)


def _local(parameter: Tensor) -> Tensor:
    return local_tensor(parameter) if isinstance(parameter, DTensor) else parameter
