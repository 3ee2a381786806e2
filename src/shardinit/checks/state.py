"""A model's tensors by canonical name, and the ranks that hold them."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from shardinit.checks.torch_internals import has_own_data, inner_tensors, non_persistent_names
from shardinit.layout import Ranks, is_distributed, layout_of
from shardinit.names import canonical, join, named_modules


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of `model.state_dict()`, without extra state, as if no wrapper were there.

    Going through `state_dict` makes FSDP2 reshard, and TorchRec hand out its `ShardedTensor`s.
    """
    data_parallel = [
        canonical(path)
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    ]
    tensors = {}
    for key, value in model.state_dict(keep_vars=True).items():
        name = canonical(key)
        for path in reversed(data_parallel):  # Inner ones first: their paths name the outer ones.
            if name.startswith(prefix := join(path, "module.")):
                name = join(path, name.removeprefix(prefix))
        if isinstance(value, Tensor) and name.rpartition(".")[2] != "_extra_state":
            tensors[name] = value
    return tensors


def unsaved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in named_modules(model):
        for name in sorted(non_persistent_names(module)):
            if isinstance(buffer := getattr(module, name, None), Tensor):
                yield join(path, name), buffer


def attributes(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that modules keep as neither parameter nor buffer."""
    for path, module in named_modules(model):
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield join(path, name), value


def first_names(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Each tied tensor once, under the first of its names."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in tensors:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def has_no_values(tensor: Tensor) -> bool:
    if is_distributed(tensor) and not isinstance(tensor, DTensor):
        return any(piece.tensor.is_meta for piece in layout_of(tensor).pieces)
    return nn.parameter.is_lazy(tensor) or tensor.is_meta


def is_readable(tensor: Tensor) -> bool:
    """False for sparse and quantised tensors, and for subclasses that keep their data elsewhere."""
    return all(map(has_own_data, inner_tensors(tensor) if is_distributed(tensor) else [tensor]))


def ranks_of(tensors: Iterable[Tensor], more: Iterable[ProcessGroup | None]) -> Ranks:
    """The ranks that hold any of the tensors, and those of some more groups."""
    groups = [*Ranks.of(tensors).groups, *(group for group in more if group is not None)]
    if not all(isinstance(group, ProcessGroup) for group in groups):
        raise TypeError("process_group must be a process group that this rank belongs to.")
    return Ranks(tuple(dict.fromkeys(groups)))
