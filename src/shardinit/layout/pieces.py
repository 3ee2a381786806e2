"""A tensor's local data as windows of its global shape, and the protocol for sharded tensors."""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardinit._torch import is_meta, is_wrapper
from shardinit.layout.chunking import Chunk
from shardinit.ranks import Ranks
from shardinit.stream import Window

T = TypeVar("T", bound=Tensor)
K = TypeVar("K", bound="ShardedKind[Any]")


@dataclass(frozen=True, eq=False)
class Piece:
    """A plain, detached view of live local data, and the window that it holds."""

    tensor: Tensor
    window: Window

    @property
    def chunk(self) -> Chunk:
        """Its offsets in the global tensor, and its shape."""
        return Chunk(self.window.offsets, tuple(self.tensor.shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that cuts this piece out of the global tensor."""
        return self.chunk.slices


@dataclass(frozen=True, eq=False)
class Layout:
    """What this rank holds of one tensor. No piece is empty, and there may be none.

    Over all `ranks`, the pieces of those with `is_first_replica` hold each element once. A plain
    shard does not know its ranks: see `first_holders`.
    """

    global_shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    is_first_replica: bool
    _tensor: Tensor = field(repr=False)

    @staticmethod
    def of_shards(
        tensor: Tensor,
        global_shape: tuple[int, ...],
        shards: Iterable[tuple[Tensor, Sequence[int]]],
    ) -> "Layout":
        """Return the layout of a tensor without replicas, from its local shards and offsets."""
        pieces = []
        for shard, offsets in shards:
            if shard.numel():
                window = Window(global_shape, offsets)
                _check_fit(tuple(shard.shape), window)
                pieces.append(Piece(shard.detach(), window))
        return Layout(global_shape, tuple(pieces), True, tensor)

    @property
    def ranks(self) -> Ranks:
        """The ranks that hold the tensor. Not a field, since `torch.compile` cannot trace it."""
        return ranks_of([self._tensor])


class ShardedKind(abc.ABC, Generic[T]):
    """All that the library needs to know of one kind of sharded tensor.

    To add a kind, write a file with a subclass under `@register_kind`, and import that file in this
    package's `__init__`. No method may make a collective.

    Attributes:
        is_followed_by_defer: Whether `deferred/` passes a recipe on to a tensor of this kind. For
            other kinds, `materialize` plans on a plain meta tensor of the global shape.
        has_plain_class: Whether a tensor with no `__torch_dispatch__`, such as a plain `Parameter`,
            can be of this kind. Only such kinds are asked about those tensors.
    """

    is_followed_by_defer: ClassVar[bool] = False
    has_plain_class: ClassVar[bool] = False

    @abc.abstractmethod
    def matches(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is of this kind."""

    @abc.abstractmethod
    def pieces(self, tensor: T) -> Layout:
        """Return this rank's pieces and the global shape, also for a meta tensor."""

    @abc.abstractmethod
    def local_tensors(self, tensor: T) -> Sequence[Tensor]:
        """Return the tensors that hold this rank's data."""

    @abc.abstractmethod
    def spread_over(self, tensor: T) -> DeviceMesh | ProcessGroup | None:
        """Return the ranks that hold `tensor` between them, or None if it does not say."""

    @abc.abstractmethod
    def allocate(self, tensor: T, memory_for: Callable[[Tensor], Tensor]) -> T:
        """Return a new tensor like `tensor`, with `memory_for(local)` for each local tensor."""

    @abc.abstractmethod
    def install_(self, tensor: T, values: T) -> Tensor:
        """Make the object `tensor` hold `values`, a result of `allocate`.

        Return what it held before, in a form that can be installed again.
        """

    def is_meta(self, tensor: T) -> bool:
        """Return whether `tensor` has no memory. Override it if a rank may have no local tensor."""
        return any(map(is_meta, self.local_tensors(tensor)))


_KINDS: list[ShardedKind[Any]] = []
_KINDS_WITH_PLAIN_CLASS: list[ShardedKind[Any]] = []


def register_kind(cls: type[K]) -> type[K]:
    """Decorate a subclass of `ShardedKind`, so that every job knows its tensors."""
    _KINDS.append(kind := cls())
    if kind.has_plain_class:
        _KINDS_WITH_PLAIN_CLASS.append(kind)
    return cls


def kind_of(tensor: Tensor) -> ShardedKind[Any] | None:
    """Return the kind of a sharded tensor, or None for any other."""
    may_wrap = type(tensor) is not Tensor and type(tensor) is not nn.Parameter
    for kind in _KINDS if may_wrap and is_wrapper(tensor) else _KINDS_WITH_PLAIN_CLASS:
        if kind.matches(tensor):
            return kind
    return None


def is_distributed(tensor: Tensor) -> bool:
    return kind_of(tensor) is not None


def can_be_deferred(tensor: Tensor) -> bool:
    """Return False for a sharded tensor whose kind cannot carry a recipe."""
    kind = kind_of(tensor)
    return kind is None or kind.is_followed_by_defer


def local_tensors(tensor: Tensor) -> Sequence[Tensor]:
    """Return the tensors that hold this rank's data. Unlike `layout_of`, it takes any placement."""
    return kind.local_tensors(tensor) if (kind := kind_of(tensor)) else [tensor]


def has_no_values(tensor: Tensor) -> bool:
    """Return whether `tensor` is on meta or lazy."""
    if kind := kind_of(tensor):
        return kind.is_meta(tensor)
    return is_meta(tensor) or nn.parameter.is_lazy(tensor)


def ranks_of(tensors: Iterable[Tensor], more: Iterable[ProcessGroup | None] = ()) -> Ranks:
    """Return the ranks that share any of `tensors` with this one, and those of `more` groups."""
    more = [group for group in more if group is not None]
    if not all(isinstance(group, ProcessGroup) for group in more):
        raise TypeError("process_group must be a process group that this rank belongs to.")
    spreads = [kind.spread_over(tensor) for tensor in tensors if (kind := kind_of(tensor))]
    groups: list[ProcessGroup | None] = []
    for spread in {id(spread): spread for spread in spreads}.values():
        if not isinstance(spread, DeviceMesh):
            groups.append(spread)
        elif spread.get_coordinate() is not None:
            groups += spread.get_all_groups()
    # Torch gives a rank outside a group a number in its place.
    return Ranks(tuple(g for g in dict.fromkeys([*groups, *more]) if isinstance(g, ProcessGroup)))


def layout_of(tensor: Tensor, window: Window | None = None) -> Layout:
    """Return the layout of a plain or sharded tensor. No collectives, no host syncs."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}.")
    if window is not None and is_distributed(tensor):
        raise ValueError(
            f"window is for plain tensors: a {type(tensor).__name__} knows its own windows. "
            "Leave window out."
        )
    return kind.pieces(tensor) if (kind := kind_of(tensor)) else _plain_layout(tensor, window)


def _plain_layout(tensor: Tensor, window: Window | None) -> Layout:
    shape = tuple(tensor.shape)
    if window is None:
        window = Window(shape, (0,) * len(shape))
    else:
        _check_fit(shape, window)
    pieces = (Piece(tensor.detach(), window),) if all(shape) else ()
    return Layout(window.global_shape, pieces, True, tensor)


def _check_fit(shape: tuple[int, ...], window: Window) -> None:
    if not isinstance(window, Window):
        raise TypeError(f"window must be a shardinit.Window, not {type(window).__name__}.")
    problem = f"window does not fit: a tensor of shape {shape} at offsets {window.offsets}"
    if len(shape) != len(window.global_shape):
        raise ValueError(f"{problem} needs as many dims as global shape {window.global_shape}.")
    for dim, (size, offset) in enumerate(zip(shape, window.offsets, strict=True)):
        if offset + size > window.global_shape[dim]:
            raise ValueError(f"{problem} leaves global shape {window.global_shape} in dim {dim}.")


def check_local_shape(local: Tensor, expected: tuple[int, ...], source: str) -> None:
    """Raise unless `local` has the shape that `source`, a phrase for the error, gives it."""
    # Torch gives empty shards several shapes.
    if local.shape == expected or (0 in expected and local.numel() == 0):
        return
    raise ValueError(
        f"The local tensor has shape {tuple(local.shape)}, but {source} gives this rank "
        f"{expected}, so its place in the global tensor is unknown. Shard it as fully_shard "
        "does, or pass the local tensor with a Window."
    )
