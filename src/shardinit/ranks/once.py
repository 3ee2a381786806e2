"""Have one rank of a job ask a question for all, with no collective.

The ranks meet in the store of the default process group. Any of them may ask, at any time: the
first to come does the work, so no rank waits for one that never comes. Each rank's first call
belongs to the first *round*, its second to the second, and so on. A round has one outcome.
"""

import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from shardinit.ranks.collectives import identify

T = TypeVar("T")

FRESH_SECONDS = 60  # after its outcome, in which a rank may still join a round


class _Outcome(NamedTuple):
    time: float
    answer: Any = None
    failure: str | None = None  # empty for an error that other ranks need not have


def once_per_job(
    question: object, ask: Callable[[], T], shared_error: type[Exception], timeout: float
) -> T:
    """Return what `ask()` gave on the first rank that came to this round of `repr(question)`.

    No rank is in a round twice, so calling again sees a change. With no real process group, this
    is `ask()`.

    Args:
        shared_error: If `ask` raises this, so do the other ranks of the round. After any other
            error they ask for themselves.
        timeout: The seconds after which a waiting rank asks for itself.
    """
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return ask()
    store, outcome = _join_round(question)
    if outcome is None and store.add("members", 1) > 1:
        deadline, pause = time.monotonic() + timeout, 0.005
        while (outcome := _outcome_in(store)) is None and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 1.0))
    if outcome is None:
        try:
            answer = ask()
        except BaseException as error:
            failure = str(error) if type(error) is shared_error else ""
            _settle(store, _Outcome(time.time(), failure=failure))
            raise
        outcome = _settle(store, _Outcome(time.time(), answer))
        return outcome.answer if outcome.failure is None else answer
    if outcome.failure:
        raise shared_error(outcome.failure)
    return outcome.answer if outcome.failure is None else ask()


def _join_round(question: object) -> tuple[dist.Store, _Outcome | None]:
    """Return the store of this rank's next round, and its outcome if it has one yet.

    Old rounds are skipped: they are calls that other ranks made without this one.
    """
    assert dist.group.WORLD is not None
    rounds = dist.PrefixStore(f"shardinit/{identify(question)}", dist.group.WORLD.get_group_store())
    while True:
        store = dist.PrefixStore(str(rounds.add(f"rank {dist.get_rank()}", 1)), rounds)
        outcome = _outcome_in(store)
        if outcome is None or time.time() - outcome.time < FRESH_SECONDS:
            return store, outcome


def _outcome_in(store: dist.Store) -> _Outcome | None:
    return _decoded(store.get("outcome")) if store.check(["outcome"]) else None


def _settle(store: dist.Store, outcome: _Outcome) -> _Outcome:
    """Make `outcome` the round's, unless that has one already. Return the one that counts."""
    return _decoded(store.compare_set("outcome", "", pickle.dumps(outcome).hex()))


def _decoded(stored: bytes) -> _Outcome:
    outcome: _Outcome = pickle.loads(bytes.fromhex(stored.decode()))
    return outcome
