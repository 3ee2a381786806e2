"""How the requests for many files are spread over threads and ranks."""

import threading
import time

from shardinit.storage.workers import parallel_map
from tests.support.ranks import fake_rank


def test_after_one_item_has_waited_the_others_wait_together():
    together = threading.Barrier(8, timeout=60)

    def work(item):
        time.sleep(0.01) if item == 0 else together.wait()
        return -item

    assert parallel_map(work, range(9)) == [-item for item in range(9)]


def test_ranks_start_at_different_items_and_give_one_order():
    firsts = []
    for rank in range(4):
        seen = []
        with fake_rank(rank, 4):
            assert parallel_map(lambda item, seen=seen: seen.append(item) or item, "abc") == [
                *"abc"
            ]
        firsts.append(seen[0])
    assert firsts == [*"abca"]
