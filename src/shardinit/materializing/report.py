"""What `materialize` did."""

from dataclasses import dataclass

import torch

from shardinit.model import without_indices


@dataclass(frozen=True)
class ReportEntry:
    """How `materialize` filled one tensor.

    Attributes:
        names: Its dotted names in the model: several, if it is tied.
        name: The first of those.
        shape: Its global shape.
        dtype: Its dtype.
        source: "constructor", "init", "rule" or "checkpoint".
        description: Its values in words, or the key that they were read from.
        local_bytes: What this rank allocated for it.
        device_dependent: Whether elementwise steps ran on its device, so that another kind of
            device may round them differently.
        seed_set_aside: Whether the code drew it from a seed of its own, and it has the stream's
            values for that seed and `seed`, in place of torch's.

    Examples:
        >>> entry = shardinit.materialize(shardinit.defer(nn.Embedding, 10, 4), seed=0)["weight"]
        >>> entry.shape, entry.source, entry.description
        ((10, 4), 'constructor', 'normal(mean=0, std=1)')
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: str
    description: str
    local_bytes: int
    device_dependent: bool = False
    seed_set_aside: bool = False

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass(frozen=True, repr=False)
class Report:
    """Where each tensor's values came from. Printing it folds repeated layers into one line.

    `report[name]` is the entry of one tensor, or raises `KeyError` if that was not filled.

    Attributes:
        entries: A `ReportEntry` for each tensor that `materialize` filled.
        unused: Keys of the checkpoint that nothing read.
        seconds: How long the call took on this rank.
        loaded: Names of the tensors that were read from the checkpoint.
        initialized: Names of the others.
        local_bytes: What this rank allocated for them all.

    Examples:
        >>> report = shardinit.materialize(shardinit.defer(nn.Linear, 8, 2), seed=0)
        >>> report.initialized, report.loaded, report.local_bytes
        (('weight', 'bias'), (), 72)
    """

    entries: tuple[ReportEntry, ...]
    unused: tuple[str, ...]
    seconds: float

    @property
    def loaded(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.entries if entry.source == "checkpoint")

    @property
    def initialized(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.entries if entry.source != "checkpoint")

    @property
    def local_bytes(self) -> int:
        return sum(entry.local_bytes for entry in self.entries)

    def __getitem__(self, name: str) -> ReportEntry:
        for entry in self.entries:
            if name in entry.names:
                return entry
        raise KeyError(f"materialize did not fill a tensor called {name!r}")

    def __repr__(self) -> str:
        return f"<Report: {self._summary()}>"

    def __str__(self) -> str:
        rows: dict[tuple[object, ...], list[ReportEntry]] = {}
        for entry in self.entries:
            rows.setdefault((without_indices(entry.name), entry.shape, _values(entry)), []).append(
                entry
            )
        table = [
            (_title(entries), str(list(entries[0].shape)), _values(entries[0], len(entries) > 1))
            for entries in rows.values()
        ]
        widths = [max((len(row[column]) for row in table), default=0) for column in range(2)]
        lines = [f"  {n:{widths[0]}}  {shape:{widths[1]}}  {values}" for n, shape, values in table]
        unused = [f"  {key} (x{n})" if n > 1 else f"  {key}" for key, n in self._unused().items()]
        return "\n".join([self._summary(), *lines, *["unused keys:"] * bool(unused), *unused])

    def _unused(self) -> dict[str, int]:
        alike: dict[str, list[str]] = {}
        for key in self.unused:
            alike.setdefault(without_indices(key), []).append(key)
        return {pattern if keys[1:] else keys[0]: len(keys) for pattern, keys in alike.items()}

    def _summary(self) -> str:
        return (
            f"{len(self.initialized)} tensors initialised, {len(self.loaded)} loaded, "
            f"{self.local_bytes / 2**20:,.1f} MiB on this rank, in {self.seconds:.2f} s"
        )


def _title(entries: list[ReportEntry]) -> str:
    names = " = ".join(entries[0].names[:2]) + " = ..." * (len(entries[0].names) > 2)
    return f"{without_indices(names)} (x{len(entries)})" if len(entries) > 1 else names


def _values(entry: ReportEntry, fold: bool = True) -> str:
    is_key = entry.source == "checkpoint" and fold
    description = without_indices(entry.description) if is_key else entry.description
    notes = " (device-dependent)" * entry.device_dependent
    return f"{entry.source}: {description}{notes}" + " (own seed)" * entry.seed_set_aside
