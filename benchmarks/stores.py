"""Loading from a remote store as one of 8 ranks: the bytes that it sends, and refused requests."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import fsspec
import torch
from safetensors.torch import save
from torch import nn

import shardinit
from benchmarks.results import Result
from benchmarks.timing import threads
from tests.support.memory import MiB
from tests.support.ranks import fake_rank
from tests.support.servers import Answer, Asked, Store, answering, part_of

LATENCY = 0.02
REFUSED = 20  # one request in so many
ROUNDS = 7


def run() -> Iterator[Result]:
    data = save(_layers().state_dict())
    with threads(1), fake_rank(3, 8):
        yield _bytes_sent(data)
        yield _with_refusals(data)


def _layers() -> nn.Module:
    return nn.Sequential(*(nn.Linear(1024, 1024, dtype=torch.bfloat16) for _ in range(100)))


def _load(url: str) -> tuple[float, int]:
    """Return the seconds that opening and reading took, and the bytes of the shard."""
    model = shardinit.shard(shardinit.defer(_layers))
    start = time.perf_counter()
    report = shardinit.materialize(model, checkpoint=url, progress=False)
    return time.perf_counter() - start, report.local_bytes


def _bytes_sent(data: bytes) -> Result:
    fsspec.register_implementation("store", Store)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.safetensors").write_bytes(data)
        shard = _load(f"store://{folder}")[1] / MiB
    sent = sum(Store.sent) / MiB
    return Result("Bytes fetched from a store", sent, "MiB", "the shard", shard, within=1.1)


def _with_refusals(data: bytes) -> Result:
    numbers = itertools.count()

    def answer(asked: Asked, refuses: bool) -> Answer:
        time.sleep(LATENCY)
        return Answer(503) if refuses and next(numbers) % REFUSED == 0 else part_of(data, asked)

    with (
        answering(partial(answer, refuses=True)) as busy,
        answering(partial(answer, refuses=False)) as calm,
    ):
        rounds = [
            [_load(f"{address}/model.safetensors")[0] for address in (busy, calm)]
            for _ in range(ROUNDS)
        ]
    # Not the least, which would be the round whose refusals fell most luckily.
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    work = (
        f"A load with {LATENCY * 1e3:.0f} ms of latency and {1 / REFUSED:.0%} of requests refused"
    )
    return Result(work, ours, "s", "none refused", theirs, within=1.5)
