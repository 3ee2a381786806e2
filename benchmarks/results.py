"""One row of a table: our cost for some work, beside a peer's cost in the same run."""

import importlib
import math
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Result:
    """Both figures are costs, such as a time or memory, so less is better.

    Result("`normal_`", 0.5, "ns", "torch", 2.0, faster=2.5)
    Result("A window", 0.6, "ns", "the whole", 0.5, within=1.5)
    Result("Peak growth", 410, "MiB", "the shard", 400, limit=472)
    Result("`shardinit plan`", 4.2, "s")
    """

    work: str
    ours: float
    unit: str
    peer: str | None = None
    theirs: float | None = None
    _: KW_ONLY
    faster: float | None = None
    """Target: the peer costs at least this many times as much as we do."""
    within: float | None = None
    """Target: we cost at most this many times as much as the peer."""
    limit: float | None = None
    """Target: our figure is at most this, in `unit`."""

    def __post_init__(self) -> None:
        if (self.peer is None) != (self.theirs is None):
            raise ValueError(f"{self.work}: give both peer and theirs, or neither.")
        if [self.faster, self.within, self.limit].count(None) < 2:
            raise ValueError(f"{self.work}: give one of faster, within and limit, or add a row.")
        if self.peer is None and (self.faster, self.within) != (None, None):
            raise ValueError(f"{self.work}: faster and within need a peer.")

    @property
    def ratio(self) -> float | None:
        """The peer's cost over ours: above 1, we are ahead."""
        if self.theirs is None:
            return None
        return self.theirs / self.ours if self.ours > 0 else math.inf

    @property
    def least_ratio(self) -> float | None:
        return self.faster if self.within is None else 1 / self.within

    @property
    def met(self) -> bool | None:
        """None where there is no target."""
        if self.limit is not None:
            return self.ours <= self.limit
        return None if self.least_ratio is None else self.ratio >= self.least_ratio


def results_of(name: str) -> list[Result]:
    """Run the benchmark `name` in this process."""
    return list(importlib.import_module(f"benchmarks.{name}").run())
