"""The order in which whole-tensor calls run, when their results are freed, and what that costs."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from shardinit.recipe.reductions import is_streamed
from shardinit.recipe.steps import Call, Write
from shardinit.recipe.trampoline import Task, run_task

MAX_SCRATCH_BYTES = 2 * 2**30


class Stage(NamedTuple):
    """Run a call or replay a write, then free the results that nothing later reads."""

    work: Call | Write
    frees: list[Call]


def schedule(
    writes: Iterable[Write], is_known: Callable[[Call], bool] = lambda call: False
) -> list[Stage]:
    """Put each write after the calls that it needs. Free a result after its last reader.

    A call whose results are known needs no others.
    """
    stages: dict[Call | Write, Stage] = {}
    last_reader: dict[Call, Stage] = {}

    def add(work: Call | Write) -> Task[None]:
        is_done = isinstance(work, Call) and is_known(work)
        needed = [] if is_done else sorted(work.traits.calls, key=lambda call: call.order)
        for call in needed:
            if call not in stages:
                yield add(call)
        stages[work] = Stage(work, [])
        last_reader.update(dict.fromkeys(needed, stages[work]))

    for write in writes:
        run_task(add(write))
    for call, stage in last_reader.items():
        stage.frees.append(call)
    return list(stages.values())


def scratch_bytes(stages: Iterable[Stage]) -> dict[Call, int]:
    """Return what whole tensors take while each call runs."""
    held, needs = 0, {}
    for work, frees in stages:
        if isinstance(work, Call):
            held += result_bytes(work)
            whole = () if is_streamed(work) else work.inputs
            needs[work] = held + sum(view.region.numel * view.dtype.itemsize for view in whole)
        held -= sum(map(result_bytes, frees))
    return needs


def result_bytes(call: Call) -> int:
    return sum(math.prod(result.shape) * result.dtype.itemsize for result in call.results)
