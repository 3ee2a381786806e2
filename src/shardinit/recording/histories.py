"""The state of every meta storage during one recording."""

from typing import NoReturn, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from shardinit._torch import OpOverload, has_own_data, no_function_modes, no_modes, operator
from shardinit.errors import RecordingError
from shardinit.layout import StridedRegion
from shardinit.recipe import (
    Call,
    Constant,
    Copy,
    FullTensorOp,
    Literal,
    Step,
    TensorSpec,
    View,
    Write,
    blank,
    evaluate,
    unwritten_parts,
)
from shardinit.recording.seeds import OwnSeeds
from shardinit.user_frame import user_line

aten = torch.ops.aten

RANDOM_INTO_REAL = (
    "this writes values that are not known yet into a tensor that was made outside defer, and "
    "that materialize would leave alone. Make the tensor inside defer, or clone it first."
)

UNSEEN_STATE = (
    "this draw repeats others, from a state that was taken with torch.default_generator's own "
    "get_state() or clone_state(), or outside defer. Take it inside defer with "
    "torch.get_rng_state(), or use torch.random.fork_rng()."
)

VALUES_ATTRIBUTE = "_shardinit_values"
"""Where a meta storage keeps the `EarlierValues` that a finished recording gave it."""


class EarlierValues(Protocol):
    def state_for(self, tensor: Tensor) -> Write:
        """Return the state of the storage, which `tensor` lies on."""


class StorageHistories:
    """The writes made so far to each meta storage. The two modes of a `Recording` share it.

    `read`, `write` and `state` run for every op, from the dispatch mode, where the modes are off
    already. Any other caller of those turns them off first.
    """

    def __init__(self) -> None:
        self.states: WeakKeyDictionary[UntypedStorage, Write] = WeakKeyDictionary()
        # Meta storages that stand for real memory, which NumPy may still write to.
        self.borrowed: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._has_borrowed = False  # quicker to ask than a weak dictionary
        self.adopted: set[UntypedStorage] = set()  # those that are older than this recording
        self.edited: set[UntypedStorage] = set()  # those of them that it wrote to
        self.on_cpu: WeakSet[UntypedStorage] = WeakSet()  # the code asked for the CPU by name
        self.has_drawn = False
        self.seeds = OwnSeeds()
        self.in_seeded_draw = False  # its parts are no further uses of the generator
        self.refusal: RecordingError | None = None

    def refuse(self, message: str) -> NoReturn:
        """Raise now, and again when the recording ends, in case the constructor swallows it."""
        error = RecordingError(f"{user_line()}: {message}")
        self.refusal = self.refusal or error
        raise error

    def note_unseeded_draw(self) -> None:
        """Note a draw from the default generator, which the code has neither seeded nor saved."""
        if self.seeds.generators.step_default():
            self.refuse(UNSEEN_STATE)

    def start(self, tensor: Tensor) -> None:
        """Note that `tensor` has a new storage, which nothing has written yet."""
        self.states[tensor.untyped_storage()] = blank(tensor.dtype)

    def start_from(self, tensor: Tensor, view: View) -> None:
        """Note that `tensor` has the values of `view`, with no copy if the layouts agree."""
        storage, region = tensor.untyped_storage(), StridedRegion.of(tensor)
        if view.region == region and (_covers(region, tensor) or not region.is_nested):
            self.states[storage] = view.state
            return
        self.states.setdefault(storage, Write.nothing(tensor.dtype))
        if region.is_nested:
            self.write(tensor, Copy(view))

    def adopt(self, tensor: Tensor, view: View | None) -> None:
        """Note that `tensor` is older than the recording. See `Recording.adopt`."""
        storage = tensor.untyped_storage()
        self.adopted.add(storage)
        if view is not None:
            self.start_from(tensor, view)
            self.edited.discard(storage)
        elif storage not in self.states:
            self.states[storage] = _earlier_state(tensor) or blank(tensor.dtype)

    @no_modes()
    def borrow(self, real: Tensor) -> Tensor:
        """Return a meta tensor that stands for `real`, and for the rest of its storage."""
        storage = UntypedStorage(real.untyped_storage().nbytes(), device="meta")
        self.borrowed[storage], self._has_borrowed = real.untyped_storage(), True
        return _viewing(real, storage)

    @no_modes()
    def share(self, tensor: Tensor, purpose: str) -> Tensor:
        """Return a real tensor with the values of `tensor`. The recording sees writes to it."""
        storage = tensor.untyped_storage()
        if storage not in self.borrowed:
            flat = StridedRegion.contiguous((storage.nbytes() // tensor.itemsize,))
            everything = self.seeds.exact(View(self.state(tensor), flat))
            if everything.traits.needs_seed:
                self.compute(tensor, purpose)
                self.refuse(f"{purpose} shares memory with random values. Clone the tensor first.")
            self.borrowed[storage] = evaluate(everything).untyped_storage()
            self._has_borrowed = True
        return _viewing(tensor, self.borrowed[storage])

    @no_modes()
    def compute(self, tensor: Tensor, purpose: str) -> Tensor:
        """Return the real values of `tensor`. If that fails, the error names `purpose`."""
        if not tensor.is_meta:
            return tensor
        view = self.seeds.exact(self.read(tensor))
        if view.traits.needs_seed:
            self.refuse(
                f"{purpose} needs random values, but the seed is not known until materialize. "
                "Keep them in tensors (torch.where can stand for a branch), take them from "
                "Python's `random` with one seed on all ranks, or use rules=."
            )
        if unwritten_parts(view):
            self.refuse(f"{purpose} reads elements that have no values. Write them first.")
        return evaluate(view)

    def storage_of(self, tensor: Tensor) -> UntypedStorage | None:
        """Return the tensor's storage if it is a meta storage with a history here, or else None."""
        with no_function_modes():
            if not tensor.is_meta or not has_own_data(tensor):
                return None
            storage = tensor.untyped_storage()
        return storage if storage in self.states or storage in self.borrowed else None

    @no_modes()
    def is_known(self, tensor: Tensor) -> bool:
        """Return whether the tensor's values are all written, and need no seed."""
        if not tensor.is_meta:
            return True
        view = self.read(tensor)
        return not view.traits.needs_seed and not unwritten_parts(view)

    def read(self, tensor: Tensor) -> View:
        """Return the values that `tensor` has now. Later writes do not change the result."""
        if (real := self._real(tensor)) is not None:
            snapshot = real.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            view = View.of(Literal(snapshot), tuple(tensor.shape), tensor.dtype)
        else:
            view = View(self.state(tensor), StridedRegion.of(tensor))
        if tensor.is_meta and tensor.is_conj():
            view = _applied(
                aten.conj_physical.default, view, TensorSpec(view.region.shape, view.dtype)
            )
        if tensor.is_meta and tensor.is_neg():
            view = _applied(aten.neg.default, view, TensorSpec(view.region.shape, view.dtype))
        return view

    def write(self, tensor: Tensor, step: Step) -> None:
        """Note that `step` overwrites `tensor`. Real or borrowed memory is written at once."""
        region = StridedRegion.of(tensor)
        if 0 in region.shape:
            return
        storage = tensor.untyped_storage()
        if self._is_whole_and_new(tensor, storage):
            self.states[storage] = Write(tensor.dtype, region, step, blank(tensor.dtype))
            return
        if isinstance(step, Constant):  # torch lets a constant into an expanded tensor
            shape = (n if s else 1 for n, s in zip(region.shape, region.strides, strict=True))
            region = region._replace(shape=tuple(shape))
        if not (tensor.is_contiguous() or region.is_nested) or tensor.is_conj() or tensor.is_neg():
            self.refuse("this writes through an overlapping or conjugated view. Clone it first.")
        if (real := self._real(tensor)) is not None:
            values = View.of(step, region.shape, tensor.dtype)
            stays_lazy = values.traits.is_saved and tensor.is_meta
            if not (values.traits.needs_seed or values.traits.has_unwritten or stays_lazy):
                region.view_of(real).copy_(evaluate(values))
                return
            self._stop_borrowing(tensor)
        previous = self.state(tensor)
        if _covers(region, tensor):
            previous = Write.nothing(tensor.dtype)
        self.states[storage] = Write(tensor.dtype, region, step, previous)
        if storage in self.adopted:
            self.edited.add(storage)

    def _is_whole_and_new(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Return whether a write covers a storage of this recording, and so needs no checks."""
        return (
            tensor.is_contiguous()
            and tensor.nbytes == storage.nbytes()
            and storage in self.states
            and storage not in self.adopted
            and not (self._has_borrowed and storage in self.borrowed)
            and not (tensor.is_conj() or tensor.is_neg())
        )

    def _real(self, tensor: Tensor) -> Tensor | None:
        """Return the real memory that `tensor` has or borrows, if any."""
        if not tensor.is_meta:
            return tensor
        storage = self.borrowed.get(tensor.untyped_storage())
        return None if storage is None else _viewing(tensor, storage)

    def _stop_borrowing(self, tensor: Tensor) -> None:
        if not tensor.is_meta:
            self.refuse(RANDOM_INTO_REAL)
        storage = tensor.untyped_storage()
        flat = tensor.new_empty(0, device="cpu").set_(self.borrowed.pop(storage).cpu())
        self.states[storage] = self.read(flat).state

    def final_state(self, tensor: Tensor) -> Write:
        """Return `state`, after taking a last copy of any memory that the tensor borrows."""
        if self._has_borrowed and tensor.untyped_storage() in self.borrowed:
            self._stop_borrowing(tensor)
        return self.state(tensor)

    def state(self, tensor: Tensor) -> Write:
        """Return the state of `tensor`'s storage, in `tensor`'s dtype."""
        storage = tensor.untyped_storage()
        if (state := self.states.get(storage)) is None:
            if earlier := _earlier_state(tensor):
                self.adopted.add(storage)
            reason = "reads a meta tensor that defer did not record"
            state = self.states[storage] = earlier or Write.nothing(tensor.dtype, reason)
        if state.dtype == tensor.dtype:
            return state
        if state.previous is None:
            return Write(tensor.dtype, state.region, state.step, None)
        size = storage.nbytes() - storage.nbytes() % max(tensor.itemsize, state.dtype.itemsize)
        before = View(state, StridedRegion.contiguous((size // state.dtype.itemsize,)))
        after = TensorSpec((size // tensor.itemsize,), tensor.dtype)
        if all(isinstance(w.step, Constant) and w.step.is_zero for w in before.live):
            return View.of(Constant(0), *after).state
        return _applied(aten.view.dtype, before, after, dtype=tensor.dtype).state


def _earlier_state(tensor: Tensor) -> Write | None:
    earlier: EarlierValues | None = vars(tensor.untyped_storage()).get(VALUES_ATTRIBUTE)
    return None if earlier is None else earlier.state_for(tensor)


def _applied(op: OpOverload, view: View, result: TensorSpec, **options: object) -> View:
    arguments = {"self": view, **options}
    call = Call(operator(op), arguments, (result,), torch.get_default_dtype(), user_line())
    return View.of(FullTensorOp(call, 0), *result)


def _covers(region: StridedRegion, tensor: Tensor) -> bool:
    """Return whether `tensor`, whose region is `region`, has each element of its storage once."""
    is_nested = tensor.is_contiguous() or region.is_nested
    return is_nested and tensor.nbytes == tensor.untyped_storage().nbytes()


def _viewing(like: Tensor, storage: UntypedStorage) -> Tensor:
    """Return the elements of `storage` with the offset, shape, strides and dtype of `like`."""
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device).view(like.dtype)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride()).data
