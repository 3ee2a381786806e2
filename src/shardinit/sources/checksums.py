"""Verify saved tensors against their stored checksums, from the reads that a job makes anyway.

A checksum is the sum of docs/reference/fingerprint.md, which is additive over windows. Each rank
tallies the sum of what it reads, and which elements those were. If the ranks' tallies show that
every element was read k times, as by k replicas, their sums must add up to k times the checksum.
"""

import math
import operator
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from shardinit.errors import CheckpointError
from shardinit.kernels import MODULUS, signed
from shardinit.layout import Chunk
from shardinit.messages import listed

SKIP_ADVICE = (
    "If a tool has changed the weights and kept their old metadata, pass verify=False (after "
    "from_pretrained, to materialize or save; on the command line, --no-verify)."
)


@dataclass(frozen=True)
class Checksum:
    """What a file that we wrote says of one of its tensors. Copies of the file give equal ones.

    Attributes:
        save_id: The same for all files of one save.
        key: The tensor's name in the file.
        shape: Its shape in the file.
        total: The sum of its elements' hashes in the file's dtype, from 0 to 2**64 - 1.
        file: The file's name, for errors.
        problem: Why no read of it can be trusted, such as files of another save beside it.
    """

    save_id: str
    key: str
    shape: tuple[int, ...]
    total: int
    file: str = field(compare=False)
    problem: str = field(default="", compare=False)

    def check_problem(self) -> None:
        if self.problem:
            raise CheckpointError(f"{self.problem} {SKIP_ADVICE}")


@dataclass
class Tally:
    """What was read of one tensor. Every field is a sum over reads, so ranks can add theirs up.

    Attributes:
        total: The hashes of the elements.
        count: How many elements there were.
        coverage: A hash of their places, which tells whether all were read equally often.
        firsts: How often the first element was among them.
        lasts: How often the last one was.
    """

    total: int = 0
    count: int = 0
    coverage: int = 0
    firsts: int = 0
    lasts: int = 0

    def add_window(self, window: Chunk, shape: tuple[int, ...]) -> None:
        self.count += math.prod(window.shape)
        self.coverage += _coverage(window)
        self.firsts += not any(window.offsets)
        self.lasts += tuple(map(operator.add, *window)) == shape

    def add_sum(self, total: int) -> None:
        """Add the hashes of some of the windows' elements. Any thread may call it."""
        with _ADDING:
            self.total += total

    def times_read(self, shape: tuple[int, ...]) -> int:
        """Return how often each element was read, or 0 unless all were read equally often."""
        times = self.firsts
        is_even = self.count == times * math.prod(shape)
        whole = _coverage(Chunk((0,) * len(shape), shape))
        return times if is_even and not (self.coverage - times * whole) % MODULUS else 0

    def contradicts(self, checksum: Checksum) -> bool:
        times = self.times_read(checksum.shape)
        return bool(times and (self.total - times * checksum.total) % MODULUS)


_ADDING = threading.Lock()


def packed(tallies: Iterable[Tally]) -> torch.Tensor:
    """Return a row of int64 for each tally. Rows add up as tallies do, and `Tally(*row)` is one."""
    rows = [(signed(t.total), t.count, signed(t.coverage), t.firsts, t.lasts) for t in tallies]
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def refuse_damaged(damaged: Iterable[Checksum]) -> None:
    """Raise if there are any tensors that do not match these checksums."""
    if names := [f"{checksum.key} ({checksum.file})" for checksum in damaged]:
        raise CheckpointError(
            f"The saved values of {listed(names)} do not match their checksums, so the checkpoint "
            f"is damaged. Copy or download it again. {SKIP_ADVICE}"
        )


def _coverage(window: Chunk) -> int:
    """Return the sum of a pseudo-random weight for each element's place, without visiting them.

    Along a dim, the weight of index i is edge(i + 1) - edge(i), so a range's sum telescopes.
    """
    result = 1
    for dim, (start, size) in enumerate(zip(*window, strict=True)):
        result *= _edge(dim, start + size) - _edge(dim, start)
    return result % MODULUS


def _edge(dim: int, index: int) -> int:
    word = (index + 1 + (dim << 48)) * 0x9E3779B97F4A7C15 % MODULUS
    word = (word ^ word >> 32) * 0xBF58476D1CE4E5B9 % MODULUS
    return word ^ word >> 29
