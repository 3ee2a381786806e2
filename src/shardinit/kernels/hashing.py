"""The sum behind fingerprints and checksums. docs/reference/fingerprint.md defines it for ever."""

import ctypes
import functools
import struct
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardinit.dtypes import as_bits, bits_dtype
from shardinit.kernels.backends import forced_backend
from shardinit.kernels.library import PATHS, load_library, supported_paths
from shardinit.layout import chunks
from shardinit.stream import Window

MODULUS = 2**64
GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31


def chunk_numel(tensor: Tensor) -> int:
    """Return how many elements fit a CPU's cache, or take longer than a launch on a device."""
    return 2**17 if tensor.is_cpu else 2**22


def window_sum(tensor: Tensor, window: Window | None = None) -> int:
    """Return the sum of the hashes of a plain tensor's elements. Scratch is bounded."""
    if not tensor.numel():
        return 0
    window = window or Window(tensor.shape, (0,) * tensor.dim())
    if tensor.is_conj() or tensor.is_neg():
        sums = (
            _sum(
                tensor[c.slices].resolve_conj().resolve_neg(),
                window.start + c.start(window.steps),
                window.steps,
            )
            for c in chunks(tensor.shape, chunk_numel(tensor))
        )
        return signed(sum(sums))
    return signed(_sum(tensor, window.start, window.steps))


def memory_sum(
    memory: memoryview,
    itemsize: int,
    shape: Sequence[int],
    strides: Sequence[int],
    start: int,
    steps: Sequence[int],
) -> int:
    """Return `window_sum` of the elements that lie in `memory`, on the calling thread alone.

    `start` and `steps` give their global indices. There is at least one.
    """
    if forced_backend() == "reference" or _entry_point() is None:
        words = torch.frombuffer(
            memory, dtype=bits_dtype(itemsize), count=memory.nbytes // itemsize
        )
        return torch_sum(words.as_strided(shape, strides), start, steps)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return _call(address, itemsize, shape, strides, start, steps, path=None, threads=1)


def signed(value: int) -> int:
    """Return the int64 that equals `value` modulo 2**64."""
    return (value + MODULUS // 2) % MODULUS - MODULUS // 2


def _sum(tensor: Tensor, start: int, steps: Sequence[int]) -> int:
    if tensor.dtype == torch.complex128:  # The one dtype with two words in an element.
        tensor, start, steps = torch.view_as_real(tensor), 2 * start, [*(2 * s for s in steps), 1]
    words = as_bits(tensor)
    is_native = words.is_cpu and forced_backend() != "reference" and _entry_point() is not None
    return (native_sum if is_native else torch_sum)(words, start, steps)


def native_sum(words: Tensor, start: int, steps: Sequence[int], path: str | None = None) -> int:
    """Compute the sum in C++. `path` is an instruction set, by default the fastest supported."""
    memory = words.data_ptr(), words.dtype.itemsize, words.shape, words.stride()
    return _call(*memory, start, steps, path=path, threads=torch.get_num_threads())


def _call(
    address: int,
    itemsize: int,
    shape: Sequence[int],
    strides: Sequence[int],
    start: int,
    steps: Sequence[int],
    *,
    path: str | None,
    threads: int,
) -> int:
    call = struct.pack(  # `HashCall` in native/hash.cpp
        f"{6 + 3 * len(shape)}Q",
        address,
        start,
        itemsize,
        PATHS.index(path or supported_paths()[-1]),
        threads,
        len(shape),
        *shape,
        *strides,
        *steps,
    )
    function = _entry_point()
    assert function is not None
    return signed(function(call))


@functools.cache
def _entry_point() -> Callable[[bytes], int] | None:
    try:
        function = load_library().shardinit_hash_sum
    except OSError as error:
        warnings.warn(f"{error} Until then, fingerprints are the same but slower.", stacklevel=2)
        return None
    function.restype = ctypes.c_uint64
    return function


def torch_sum(words: Tensor, start: int, steps: Sequence[int]) -> int:
    """Compute the sum in torch ops, on any device. They wrap around, as the definition does."""
    total = torch.zeros((), dtype=torch.int64, device=words.device)
    for chunk in chunks(words.shape, chunk_numel(words)):
        state = words[chunk.slices].to(torch.int64, copy=True)
        if words.dtype.itemsize < 8:
            state &= 2 ** (8 * words.dtype.itemsize) - 1
        state += signed((start + chunk.start(steps) + 1) * GAMMA)
        for dim, (size, step) in enumerate(zip(chunk.shape, steps, strict=True)):
            along = torch.arange(size, device=words.device).mul_(signed(step * GAMMA))
            state += along.view(size, *[1] * (words.dim() - dim - 1))
        for shift, multiplier in _ROUNDS:
            _xorshift_(state, shift).mul_(signed(multiplier))
        total += _xorshift_(state, _LAST_SHIFT).sum()
    return int(total)


def _xorshift_(state: Tensor, shift: int) -> Tensor:
    # Torch's shift copies the sign bit in, which the mask takes out.
    return state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1))
