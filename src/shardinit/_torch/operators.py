"""What an op reads, writes and returns. Torch gives that only through its private schemas."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils import _pytree as pytree

OpOverload = torch._ops.OpOverload  # what a dispatch mode is given
T = TypeVar("T")

# Public functions reach a dispatch mode as these private ops.
TO_COPY = torch.ops.aten._to_copy  # `to`
INDEX_PUT_IMPL = torch.ops.aten._index_put_impl_  # `tensor[index] = values`
IS_ALL_TRUE = torch.ops.aten._is_all_true  # the argument checks of `torch.distributions`
_PUBLIC_NAMES = {
    "_index_put_impl_": "index_put_",
    "_local_scalar_dense": "item",
    "_unique2": "unique",
}

_KEYS = torch._C.DispatchKey
# Ops that write arguments which their schemas call read-only.
_UNDECLARED_WRITES = {"aten::native_batch_norm": ("running_mean", "running_var")}
# Their results' shapes depend on values only with some options, which replay would notice.
_USUALLY_STATIC = {"aten::linalg_lstsq"}
_DRAWS_IN_PLACE = {"random_", "uniform_", "normal_", "log_normal_", "exponential_", "geometric_"}
# Elementwise, though torch does not tag every overload so.
_ALSO_ELEMENTWISE = {"masked_fill", "where", "floor_divide", "lerp", "complex", "polar", "softplus"}


@dataclass(frozen=True, eq=False)
class Operator:
    """An op whose arguments all go by name."""

    op: OpOverload
    names: tuple[str, ...]
    defaults: Mapping[str, Any]
    written: tuple[str, ...]
    unread: tuple[str, ...]  # tensors that only give a shape, or take a result
    is_view: bool
    is_elementwise: bool
    is_random: bool
    is_composite: bool  # it only calls other ops; a mode sees it where autograd is skipped
    returns_value: bool  # a Python value that depends on the elements
    has_dynamic_shape: bool
    returns_nothing: bool

    def __str__(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def public_name(self) -> str:
        return _PUBLIC_NAMES.get(str(self), str(self).lstrip("_"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_name, (str(self.op),)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """The op's return value."""
        count = self._positional_count
        args = [arguments[name] for name in self.names[:count]]
        return self.op(*args, **{name: arguments[name] for name in self.names[count:]})

    @functools.cached_property
    def _positional_count(self) -> int:
        return sum(not argument.kwarg_only for argument in self.op._schema.arguments)

    def run(self, arguments: Mapping[str, Any]) -> tuple[Any, list[torch.Tensor]]:
        """The op's return value, and the tensors that it wrote or made."""
        returned = self.call(arguments)
        tensors = leaves([[arguments[name] for name in self.written], returned], torch.Tensor)
        return returned, list({id(tensor): tensor for tensor in tensors}.values())

    def pack(self, tensors: list[torch.Tensor]) -> Any:
        """`tensors` in the form that the op returns them in."""
        returns = self.op._schema.returns
        if len(returns) != 1:
            return tuple(tensors) if returns else None
        return tensors if isinstance(returns[0].type, torch.ListType) else tensors[0]

    def decompose(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)

    @functools.cached_property
    def with_generator(self) -> "Operator | None":
        """This op's overload that takes `generator=`."""
        packet, wanted = self.op.overloadpacket, {*self.names, "generator"}
        siblings = (operator(getattr(packet, name)) for name in packet.overloads())
        return next((other for other in [self, *siblings] if set(other.names) == wanted), None)


@functools.cache
def operator(op: OpOverload) -> Operator:
    schema = op._schema
    written = [a for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    is_random = torch.Tag.nondeterministic_seeded in op.tags or any(
        a.name == "generator" for a in schema.arguments
    )
    return Operator(
        op,
        names=tuple(a.name for a in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=(*(a.name for a in written), *_UNDECLARED_WRITES.get(schema.name, ())),
        unread=(*(a.name for a in written if a.is_out), *["self"] * _ignores_self(op)),
        is_view=op.is_view or torch.Tag.inplace_view in op.tags,
        is_elementwise=not is_random and len(schema.returns) == 1 and _is_elementwise(op),
        is_random=is_random,
        is_composite=_is_composite(op),
        returns_value=torch.Tag.data_dependent_output in op.tags,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in op.tags
        and schema.name not in _USUALLY_STATIC,
        returns_nothing=not schema.returns and not written,
    )


def leaves(value: Any, kind: type[T]) -> Iterator[T]:
    """The instances of `kind` among an op's arguments or results."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, kind)


def map_leaves(value: Any, kind: type[T], function: Callable[[T], Any]) -> Any:
    """`value` with `function` applied to each of its `leaves`."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: map_leaves(item, kind, function) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, kind, function) for item in value)
    return value


def _is_composite(op: OpOverload) -> bool:
    name, has_kernel = op.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, _KEYS.CompositeImplicitAutograd)
        and not any(has_kernel(name, key) for key in (_KEYS.CPU, _KEYS.CUDA))
    )


def _ignores_self(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_") or name in _DRAWS_IN_PLACE


def _is_elementwise(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    if torch.Tag.pointwise in op.tags or name.removesuffix("_") in _ALSO_ELEMENTWISE:
        return True
    twin = getattr(torch.ops.aten, name.removesuffix("_"), None) if op.namespace == "aten" else None
    return twin is not None and any(
        torch.Tag.pointwise in getattr(twin, overload).tags
        for overload in twin.overloads()
        if overload == op._overloadname
    )


def _by_name(name: str) -> Operator:
    return operator(functools.reduce(getattr, name.split("."), torch.ops))


def flatten(
    tree: object, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Callable[[Any], Any]]:
    """Return the leaves of nested containers, and a function that puts new ones in their places.

    Torch has no public pytree that knows the classes registered with it.
    """
    leaves, spec = pytree.tree_flatten(tree, is_leaf)
    return leaves, functools.partial(pytree.tree_unflatten, treespec=spec)
