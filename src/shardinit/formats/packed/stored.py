"""The tensors that a checkpoint stores beside a weight's codes, and the blocks that they imply."""

import functools
import math
from collections.abc import Collection, Mapping

import torch

from shardinit.errors import CheckpointError
from shardinit.formats.packed.configs import DEQUANTISE, Quantisation
from shardinit.formats.packed.numbers import Numbers
from shardinit.sources import LazyTensor, Read, Reader


def last_part(key: str) -> str:
    return key.rpartition(".")[2]


def module_of(key: str) -> str:
    """Return all but the last part of `key`, with the dot."""
    return key.removesuffix(last_part(key))


class StoredTensors:
    """A checkpoint's tensors, of which those that the model has a name for describe no other."""

    def __init__(
        self, tensors: Mapping[str, LazyTensor], names: Collection[str], stated: Quantisation | None
    ) -> None:
        own = set(map(last_part, names))
        self.tensors, self.stated = tensors, stated
        self.foreign = {key: each for key, each in tensors.items() if last_part(key) not in own}
        self.schemes = stated.schemes if stated else frozenset()

    def beside(self, key: str, *patterns: str) -> LazyTensor | None:
        """Return the first foreign tensor that one of `patterns` names for the weight `key`."""
        names = names_beside(key, patterns)
        return next((self.foreign[name] for name in names if name in self.foreign), None)

    @functools.cached_property
    def shapes(self) -> dict[LazyTensor, tuple[int, ...]]:
        """The values of the tensors that hold a weight's shape. They are read in one batch."""
        reads = [
            Read(each, torch.empty(each.shape, dtype=torch.int64, device="cpu"), (0,))
            for key, each in self.foreign.items()
            if key.endswith("_shape") and each.shape in ((2,), (3,))
        ]
        with Reader.verifying() as reader:
            reader.read_many(reads)
        return {read.tensor: tuple(read.out.tolist()) for read in reads}

    def in_blocks(
        self, key: str, shape: tuple[int, ...], scales: LazyTensor
    ) -> tuple[Numbers, tuple[int, ...]]:
        """Return the `scales` of a weight of `shape`, and the shape of a block that shares one."""
        grid = _grid(key, shape, scales.shape)
        stated: list[set[int | None]] = [set() for _ in shape]
        for dim in range(-min(2, len(shape)), 0):
            stated[dim] = {scheme.block[dim] for scheme in self.schemes}
        block = (
            _block(key, size, count, sorted(filter(None, steps)))
            for size, count, steps in zip(shape, grid, stated, strict=True)
        )
        return Numbers.of(scales, grid), tuple(block)


def names_beside(key: str, patterns: Collection[str]) -> list[str]:
    """Return the keys that `patterns` give for `key`. One with only {module} is for `weight`."""
    fitting = [each for each in patterns if "{key}" in each or last_part(key) == "weight"]
    return [each.format(key=key, module=module_of(key)) for each in fitting]


def _grid(key: str, shape: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the scales, with as many dims as the weight has."""
    if shape and math.prod(scales) == 1:
        return (1,) * len(shape)
    # Some models keep their stacked experts transposed, so in a square one rows may be columns.
    is_unclear = (len(shape), len(scales)) == (3, 2) and shape[1] == shape[2]
    if shape and scales == shape[: len(scales)] and not is_unclear:  # for each row or expert
        return (*scales, *[1] * (len(shape) - len(scales)))
    if len(shape) == 3 and scales == (shape[0], shape[2]) and not is_unclear:  # transposed experts
        return shape[0], 1, shape[2]
    if len(shape) == 2 and len(scales) == 4 and scales[1] == scales[3] == 1:  # ModelOpt's blocks
        return scales[0], scales[2]
    leading = zip(scales[:-2], shape[:-2], strict=False)
    if 2 <= len(shape) == len(scales) and all(count in (1, size) for count, size in leading):
        return scales
    raise CheckpointError(
        f"{key} is {list(shape)}, and its scales are {list(scales)}, which is no grid of blocks. "
        f"{DEQUANTISE}"
    )


def _block(key: str, size: int, count: int, stated: list[int]) -> int:
    """Return the length of the blocks that cut `size` into `count`. The last one may be short."""
    if count in (1, size):
        return max(1, size) if count == 1 else 1

    def fitting(blocks: Collection[int]) -> list[int]:
        return [block for block in blocks if block and -(-size // block) == count]

    if len(found := fitting(stated)) == 1:
        return found[0]
    if not found and count:
        shortest = -(-size // count)
        found = fitting({1 << (shortest - 1).bit_length(), 0 if size % count else shortest})
        if stated:  # a checkpoint may mix formats, but only whole blocks of a usual size show that
            found = [block for block in found if block * count == size and block.bit_count() == 1]
    if len(found) != 1:
        problem = "which does not tell their size"
        if stated and not found:
            problem = f"which is not blocks of {' or '.join(map(str, stated))}"
        raise CheckpointError(
            f"{key} has {count} scales for the blocks along a dim of {size}, {problem}. Load a "
            "folder whose config.json has a quantization_config with the checkpoint's "
            "weight_block_size. Or dequantise the checkpoint with the tool that wrote it."
        )
    return found[0]
