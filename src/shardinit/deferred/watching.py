"""The class that a tensor has from `defer` until `materialize`, and that its views get too."""

import copy
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, ClassVar, SupportsIndex

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from shardinit._torch import (
    Watched,
    install_,
    interrupt_safe,
    is_view,
    is_wrapper,
    leaves,
    local_tensor,
    no_function_modes,
    no_subclass_functions,
    unwatch,
    unwatched,
    watch,
)
from shardinit.deferred.edits import FunctionCall, follow
from shardinit.deferred.values import TWIN_ATTRIBUTE, WRITTEN, contents_of, hold, lose, recipe_for
from shardinit.recipe import Constant, Recipe
from shardinit.recording import is_recording

_GETTERS = "shape dtype device is_meta is_cpu is_cuda ndim layout itemsize nbytes is_leaf"
_GETTERS += " requires_grad grad grad_fn is_sparse is_quantized is_nested"
_METHODS = "size dim numel stride storage_offset untyped_storage element_size is_contiguous"
_METHODS += " is_floating_point is_complex is_inference is_conj is_neg requires_grad_"
_TOUCH_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _GETTERS.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}
_CONSTANTS_LIKE = {torch.zeros_like, torch.ones_like, torch.full_like}

# Constants in the shape of a deferred tensor, such as Adagrad's sums, each with that tensor.
_COMPANIONS: Any = WeakIdKeyDictionary()


class Deferred(Watched):
    """A plain deferred tensor or a `DTensor`. Each call on it outside `defer` is followed."""

    __slots__ = ()
    _passed_through: ClassVar[Set[object]] = _TOUCH_NO_VALUES

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function in cls._passed_through:
            with no_subclass_functions():
                return function(*args, **kwargs or {})
        if function == Tensor.data.__get__:  # type: ignore[attr-defined]
            function = Tensor.detach  # which differs only in sharing the count of writes
        return cls._run(FunctionCall(function, args, kwargs or {}))

    @classmethod
    def _run(cls, call: FunctionCall) -> Any:
        if is_recording():
            with unwatched(_with_shards(call.tensors())):
                return call.run()
        result = followed(call)
        if call.function in _CONSTANTS_LIKE and call.args and isinstance(result, Deferred):
            _COMPANIONS[result] = call.args[0]
        return result

    def on_skipped_write(self: Any) -> None:
        with no_function_modes():
            lose(self, WRITTEN)

    def on_filled(self: Any) -> None:
        with no_function_modes():
            if contents := contents_of(self):
                contents.is_filled = True

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        with unwatched(_with_shards([self])):
            if is_recording():
                return copy.deepcopy(self, memo)  # type: ignore[no-any-return]
            return _deferred(copy.deepcopy(self, memo), recipe_for(self))

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        with unwatched([self]):
            reduced = self.__reduce_ex__(protocol)
            return reduced if is_recording() else (_unpickled, (*reduced, recipe_for(self)))


class DeferredWrapper(Deferred):
    """A wrapper's ops are its own, so none is followed. Each write shows in its version."""

    __slots__ = ()

    _passed_through: ClassVar[Set[object]] = frozenset()  # its class may answer for its shape too

    @classmethod
    def _run(cls, call: FunctionCall) -> Any:
        function, args, _ = call
        with unwatched(call.tensors()):
            result = call.run()
            if function == Tensor.data.__set__ and not is_recording():  # type: ignore[attr-defined]
                torch.autograd.graph.increment_version(args[0])
        with no_function_modes():
            for tensor in leaves(result, Tensor):
                is_alias = function is Tensor.detach or is_view(tensor)
                if is_alias and type(tensor) is cls.own_class and tensor.is_meta:
                    watch(tensor, DeferredWrapper)
        return result

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Give the wrapper its own class, which its ops may insist on, if functions are off."""
        call = FunctionCall(function, args, kwargs or {})
        with unwatched(call.tensors()):
            return call.run()

    def on_skipped_write(self: Any) -> None:
        torch.autograd.graph.increment_version(self)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        with unwatched([self]):
            return _watched_wrapper(copy.deepcopy(self, memo))

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        with unwatched([self]):
            return _rebuilt_wrapper, self.__reduce_ex__(protocol)


@interrupt_safe
def followed(call: FunctionCall) -> Any:
    """Run a call outside `defer`, note its effects, and watch its new tensors."""
    with unwatched(_with_shards(call.tensors())):
        result = follow(call)
    with no_subclass_functions():
        watch_all(filter(contents_of, leaves(result, Tensor)))
    return result


def _rebuilt_wrapper(build: Callable[..., Tensor], args: tuple[Any, ...]) -> Tensor:
    return _watched_wrapper(build(*args))


def _watched_wrapper(wrapper: Tensor) -> Tensor:
    if not is_recording():
        watch(wrapper, DeferredWrapper)
    return wrapper


def watch_all(tensors: Iterable[Tensor]) -> None:
    """Watch deferred tensors, and the local shards of those that are DTensors."""
    for tensor in tensors:
        is_other_wrapper = is_wrapper(tensor) and not isinstance(tensor, DTensor)
        watch(tensor, DeferredWrapper if is_other_wrapper else Deferred)
        if isinstance(tensor, DTensor) and contents_of(local := local_tensor(tensor)):
            watch(local, Deferred)


def release(tensor: Tensor) -> None:
    """Give a tensor its own class again."""
    unwatch(tensor)
    vars(tensor).pop(TWIN_ATTRIBUTE, None)


def fill_companions() -> None:
    """Give memory to the constants that were made like a deferred tensor which now has some."""
    for companion, model in list(_COMPANIONS.items()):
        if not model.is_meta:
            del _COMPANIONS[companion]
            recipe = recipe_for(companion) if companion.is_meta else None
            match [write.step for write in recipe.view.live] if recipe else None:
                case [Constant(value)] if companion.shape == model.shape:
                    install_(companion, torch.full_like(model, value, dtype=companion.dtype))
                    release(companion)


def _with_shards(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        yield tensor
        if isinstance(tensor, DTensor):
            yield local_tensor(tensor)


def _unpickled(
    build: Callable[..., Tensor], args: tuple[Any, ...], recipe: Recipe | None
) -> Tensor:
    return _deferred(build(*args), recipe)


def _deferred(tensor: Tensor, recipe: Recipe | None) -> Tensor:
    if recipe is not None:
        with no_function_modes():
            vars(tensor).pop(TWIN_ATTRIBUTE, None)
            hold(tensor, recipe)
            watch_all([tensor])
    return tensor
