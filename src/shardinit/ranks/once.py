"""Have one rank of a job ask a question for all, with no collective.

The ranks meet in the store of the default process group. Any of them may ask, at any time: the
first to come does the work, so no rank waits for one that never comes.
"""

import pickle
import time
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from shardinit.ranks.collectives import identify

T = TypeVar("T")


def once_per_job(
    question: object, ask: Callable[[], T], shared_error: type[Exception], timeout: float
) -> T:
    """Return the first result that any rank's `ask()` gave for `repr(question)`.

    A failure is not kept, so a later call asks again. With no real process group, this is `ask()`.

    Args:
        shared_error: If `ask` raises this, so do the ranks that wait for it. After any other error
            they ask for themselves.
        timeout: The seconds after which a waiting rank asks for itself.
    """
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return ask()
    assert dist.group.WORLD is not None
    store = dist.PrefixStore(f"shardinit/{identify(question)}", dist.group.WORLD.get_group_store())
    turn = store.add("failures", 0)
    is_first = store.add(f"{turn}/comers", 1) == 1
    deadline, pause = time.monotonic() + timeout, 0.005
    while not store.check(["answer"]):
        has_failed = store.check([f"{turn}/failure"])
        if has_failed and (message := store.get(f"{turn}/failure")):
            raise shared_error(message.decode())
        if is_first or has_failed or time.monotonic() > deadline:
            try:
                answer = pickle.dumps(ask()).hex()
            except BaseException as error:
                if is_first:
                    store.add("failures", 1)
                    store.set(f"{turn}/failure", str(error) if type(error) is shared_error else "")
                raise
            store.compare_set("answer", "", answer)
        else:
            time.sleep(pause := min(2 * pause, 1.0))
    result: T = pickle.loads(bytes.fromhex(store.get("answer").decode()))
    return result
