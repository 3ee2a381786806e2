"""One entry in `SHARDED_KINDS` is all that a new class of sharded tensor needs."""

import torch
import torch.distributed as dist

import shardinit
from shardinit import Key, Window, init
from shardinit.layout.pieces import SHARDED_KINDS, Layout, Piece, ShardedKind
from tests.support.ranks import run_ranks


class Columns(torch.Tensor):
    """Each of two ranks holds three of the six columns."""

    def __new__(cls):
        tensor = torch.Tensor._make_wrapper_subclass(cls, (8, 6))
        tensor.mine = torch.empty(8, 3)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)

    def layout_here(self):
        piece = Piece(self.mine, Window((8, 6), (0, 3 * dist.get_rank())))
        return Layout((8, 6), (piece,), True, self)


def _fingerprints():
    SHARDED_KINDS[Columns] = ShardedKind(
        Columns.layout_here, lambda tensor: [tensor.mine], lambda tensor: dist.group.WORLD
    )
    tables = Columns(), torch.empty(8, 6)
    for table in tables:
        init.xavier_normal_(table, key=Key(0, "table"))
        shardinit.init_rows_(
            table, torch.tensor([2, 5]), torch.nn.init.uniform_, key=Key(1, "rows")
        )
    return [shardinit.fingerprint(table) for table in tables]


def test_it_is_filled_updated_and_fingerprinted_like_a_plain_tensor():
    first, second = run_ranks(2, _fingerprints)
    assert first == second == [first[1]] * 2
