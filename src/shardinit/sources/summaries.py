"""A few numbers that depend on all of a vector, such as the mean of a weight's scales.

Every rank needs them, so each would read the whole vector. `pool_summaries` has each rank read one
part, and then all of them reduce the same joined vector. The bits are those of one process.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardinit.dtypes import copy_
from shardinit.kernels import one_thread
from shardinit.ranks import Ranks
from shardinit.sources.functions import computed
from shardinit.sources.lazy_tensors import LazyTensor, Read, Reader

_INT32_MIN = torch.iinfo(torch.int32).min


@dataclass(eq=False)
class _Summary:
    vector: LazyTensor
    reduce: Callable[[Tensor], Tensor]
    result: Tensor | None = None

    def __call__(self, read: Read, reader: Reader) -> None:
        if self.result is None:
            self.reduce_(self.part(0, 1, read.out.device))
        assert self.result is not None
        copy_(read.out, self.result[read.window.slices])

    def part(self, index: int, count: int, device: torch.device) -> Tensor:
        """Return the vector's bits, with the lowest integer outside one of `count` parts."""
        (length,) = self.vector.shape
        start, stop = length * index // count, length * (index + 1) // count
        bits = torch.full((length,), _INT32_MIN, dtype=torch.int32, device=device)
        self.vector.read_(bits[start:stop].view(self.vector.dtype), (start,))
        return bits

    def reduce_(self, bits: Tensor) -> None:
        with one_thread():  # the order of a sum follows the number of threads
            self.result = self.reduce(bits.view(self.vector.dtype)).cpu()


def summary(
    key: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    vector: LazyTensor,
    reduce: Callable[[Tensor], Tensor],
) -> LazyTensor:
    """Return the small tensor `reduce(vector)`, which is computed once.

    `vector` has one dim and elements of four bytes, and must fit into each rank's scratch.
    """
    return computed(key, shape, dtype, _Summary(vector, reduce), made_from=vector.made_from)


def is_summary(tensor: LazyTensor) -> bool:
    return isinstance(tensor.location, _Summary)


def pool_summaries(tensors: Iterable[LazyTensor], ranks: Ranks, device: torch.device) -> None:
    """Compute these summaries on `device`, with the largest group whose ranks all want them.

    Every rank calls it. It makes three all-reduces for each summary. A rank that finds no such
    group computes its summaries alone, when they are read.
    """
    tensors, errors = list(tensors), list[Exception]()
    for group in sorted(ranks.shared_groups(), key=lambda group: -group.size()):
        peers = Ranks((group,), ranks.device)
        wanted = [tensor for tensor in tensors if tensor.location.result is None and not errors]
        if peers.all_equal([(tensor.key, tensor.location.vector.shape) for tensor in wanted]):
            try:
                for tensor in wanted:
                    _pool(tensor.location, peers, device)
            except Exception as error:  # all `peers` have it, and their other groups still wait
                errors.append(error)
    with ranks.fail_together():
        if errors:
            raise errors[0]


def _pool(wanted: _Summary, peers: Ranks, device: torch.device) -> None:
    (group,) = peers.groups
    with peers.fail_together():
        bits = wanted.part(group.rank(), group.size(), device)
    joined = peers.max(bits)
    with peers.fail_together():
        wanted.reduce_(joined.to(device))
