"""The order in which whole-tensor calls run, when their results are freed, and what that costs."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from shardinit.recipe.steps import Call, Write
from shardinit.recipe.tasks import Task, run

MAX_SCRATCH_BYTES = 2 * 2**30


class Job(NamedTuple):
    work: Call | Write
    frees: list[Call]


def schedule(writes: Iterable[Write]) -> list[Job]:
    """Each write after the calls that it needs. A result lives until its last reader has run."""
    jobs: dict[Call | Write, Job] = {}
    last_reader: dict[Call, Job] = {}

    def add(work: Call | Write) -> Task[None]:
        needed = sorted(work.traits.calls, key=lambda call: call.order)
        for call in needed:
            if call not in jobs:
                yield add(call)
        jobs[work] = Job(work, [])
        last_reader.update(dict.fromkeys(needed, jobs[work]))

    for write in writes:
        run(add(write))
    for call, job in last_reader.items():
        job.frees.append(call)
    return list(jobs.values())


def scratch_bytes(jobs: Iterable[Job]) -> dict[Call, int]:
    """What whole tensors take while each call runs."""
    held, needs = 0, {}
    for work, frees in jobs:
        if isinstance(work, Call):
            held += _result_bytes(work)
            inputs = sum(view.place.numel * view.dtype.itemsize for view in work.inputs)
            needs[work] = held + inputs
        held -= sum(map(_result_bytes, frees))
    return needs


def _result_bytes(call: Call) -> int:
    return sum(math.prod(result.shape) * result.dtype.itemsize for result in call.results)
