import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, zeros

from shardinit.errors import CheckpointError
from shardinit.layout import ranks_of
from shardinit.ranks import Ranks, new_gloo_group
from tests.support.ranks import fake_rank, run_ranks


class NeedsTwoArguments(ValueError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class LooksUpItsCode(Exception):
    def __init__(self, code):
        super().__init__({404: "not found"}[code])


def on(mesh):
    return zeros(2, device_mesh=mesh, placements=[Replicate()] * mesh.ndim)


def outcome(ranks, errors):
    try:
        with ranks.fail_together():
            if dist.get_rank() in errors:
                raise errors[dist.get_rank()]
    except (Exception, KeyboardInterrupt) as error:
        return type(error), str(error)
    return None


LONG = "x" * 10_000


def largest_collective(ranks):
    """The most bytes in one collective, where every rank has a long value of its own."""
    own = f"{dist.get_rank()}{LONG}"
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reducing:
        assert ranks.differences({"key": own}) == {"key": {f"0{LONG}": 0, f"1{LONG}": 1}}
        assert outcome(ranks, {dist.get_rank(): ValueError(own)}) == (ValueError, f"0{LONG}")
    return max(call.args[0].nbytes for call in reducing.call_args_list)


def agree():
    rank = dist.get_rank()
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    line, pair = init_device_mesh("cpu", (4,)), DeviceMesh("cpu", [2, 3])
    ranks = ranks_of([torch.ones(1), on(grid), on(grid["tp"]), on(grid)])
    mixed = ranks_of([on(pair), on(grid["tp"]), on(line)])
    mine = torch.tensor([2**60 + rank, -rank])
    locked = RuntimeError("holds a lock")
    locked.lock = threading.Lock()
    return {
        "groups": len(ranks.groups),
        "sum": ranks.sum(mine).tolist(),
        "max": ranks.max(mine).tolist(),
        "first": ranks.first(mine).tolist(),
        "input kept": mine.tolist() == [2**60 + rank, -rank],
        "gather": ranks.gather(f"from {rank}"),
        "gather, several meshes": mixed.gather(rank),
        "first, several meshes": mixed.first(mine).tolist(),
        "merge": mixed.merge({"all": rank, f"pair {rank // 2}": -rank}),
        "merge, many keys": ranks.merge(dict.fromkeys(range(rank, 4000, 3)))
        == {key: (key % 3, None) for key in range(4000)},
        "differences": ranks.differences({"a": 1, "b": max(rank, 1)} | ({"c": 0} if rank else {})),
        "deliver": [
            sorted(each.deliver({to: (rank, to) for to in range(4)}))
            == [(r, rank) for r in range(4)]
            for each in (ranks, mixed, Ranks((new_gloo_group(dist.group.WORLD),)))
        ],
        "an entry or an error is held once": largest_collective(ranks) < 1.1 * len(LONG),
        "no failure": outcome(ranks, {}),
        "one failure": outcome(ranks, {3: CheckpointError("cut short")}),
        "two failures": outcome(mixed, {1: KeyError("a"), 2: OSError(2, "gone")}),
        "odd constructor": outcome(ranks, {2: NeedsTwoArguments("x", "y")}),
        "does not pickle": outcome(ranks, {0: locked}),
        "nobody waits": outcome(ranks, {1: LooksUpItsCode(404)}) is not None,
        "Ctrl-C": outcome(ranks, {2: KeyboardInterrupt()}),
        "Ctrl-C and a failure": outcome(ranks, {0: KeyError("a"), 3: KeyboardInterrupt()}),
    }


EXPECTED = {
    "groups": 2,
    "sum": [2**62 + 6, -6],
    "max": [2**60 + 3, 0],
    "first": [2**60, 0],
    "input kept": True,
    "gather": [(rank, f"from {rank}") for rank in range(4)],
    "gather, several meshes": [(rank, rank) for rank in range(4)],
    "first, several meshes": [2**60, 0],
    "merge": {"all": (0, 0), "pair 0": (0, 0), "pair 1": (2, -2)},
    "merge, many keys": True,
    "differences": {"b": {1: 0, 2: 2}, "c": {None: 0, 0: 1}},
    "deliver": [True] * 3,
    "an entry or an error is held once": True,
    "no failure": None,
    "one failure": (CheckpointError, "cut short"),
    "two failures": (KeyError, "'a'"),
    "odd constructor": (ValueError, "x and y"),
    "does not pickle": (RuntimeError, "holds a lock"),
    "nobody waits": True,
    "Ctrl-C": (KeyboardInterrupt, ""),
    "Ctrl-C and a failure": (KeyboardInterrupt, ""),
}


@pytest.fixture(scope="module")
def results():
    return run_ranks(4, agree)


@pytest.mark.parametrize("case", EXPECTED)
def test_every_rank_gets_the_same_answer(results, case):
    assert [result[case] for result in results] == [EXPECTED[case]] * 4


def check_alone(ranks, rank):
    values = torch.tensor([5, -7])
    for method in (ranks.sum, ranks.max, ranks.first):
        assert method(values).tolist() == [5, -7]
    assert ranks.gather("x") == [(rank, "x")]
    with ranks.fail_together():
        pass
    error = ValueError("mine")
    with pytest.raises(ValueError, match="mine") as caught, ranks.fail_together():
        raise error
    assert caught.value is error


def test_without_a_process_group_a_rank_agrees_with_itself():
    check_alone(ranks_of([torch.ones(1)]), 0)


def test_on_the_fake_group_a_rank_agrees_with_itself():
    with fake_rank(777, 1024):
        check_alone(ranks_of([on(init_device_mesh("cpu", (32, 32)))]), 777)
