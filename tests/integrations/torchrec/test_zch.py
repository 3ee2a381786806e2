"""Zero-collision-hash tables: their fingerprints, and their saved id maps."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import ShardingEnv
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan

import shardinit
from shardinit import CheckpointError, create_init_fn, fingerprint
from shardinit.integrations.torchrec import distribute
from tests.integrations.torchrec.models import META, SEED, first_ranks
from tests.integrations.torchrec.test_distribute import _zch

INIT_FN = create_init_fn("uniform_,1,2")
ID_MAP = "_managed_collision_collection._managed_collision_modules.a"
IDS = torch.tensor([60, 3, 41, 20, 9, 35, 50, 28])  # two for each of four ranks


def _build(kind=EmbeddingBagConfig):
    return shardinit.defer(_zch, kind, torch.device("cpu"), INIT_FN)


def _on(size, module, seed=SEED, **options):
    """The model on the first `size` ranks, and None on the others."""
    if (group := first_ranks(size)) is None:
        return None
    placement = {"a": row_wise(compute_kernel="fused")}
    sizes = {"local_size": size, "world_size": size, "device_type": "cpu"}
    plan = ShardingPlan({"": construct_module_sharding_plan(module, placement, **sizes)})
    env = ShardingEnv.from_process_group(group)
    return distribute(module, seed=seed, env=env, plan=plan, **options)


def _look_up(model):
    with torch.no_grad():
        found = model(KeyedJaggedTensor(["a"], IDS, lengths=torch.ones_like(IDS)))[0].wait()["a"]
    return found if torch.is_tensor(found) else found.values()


def _fingerprints():
    four, two = _on(4, _build()), _on(2, _build())
    alone = _zch(EmbeddingBagConfig, torch.device("cpu"), INIT_FN)
    INIT_FN(next(alone.parameters()).data, key=shardinit.Key(SEED, "a"))
    assert fingerprint(four) == fingerprint(alone)
    if two is not None:
        boundaries = f"{ID_MAP}._output_segments_tensor"
        assert not torch.equal(four.state_dict()[boundaries], two.state_dict()[boundaries])
        assert fingerprint(two) == fingerprint(alone)

    four.state_dict()[f"{ID_MAP}._mch_sorted_raw_ids"].local_shards()[0].tensor[0] = 5
    assert fingerprint(four) != fingerprint(alone)


def test_the_fingerprint_leaves_out_only_the_shards_boundaries(on_ranks):
    on_ranks(_fingerprints)


def _resumed(folder, kind):
    torch.manual_seed(dist.get_rank())  # for the rows that admitted ids get
    trained = _on(4, _build(kind), seed=SEED + 1)
    for _ in range(4):
        _look_up(trained)  # in training mode, it admits the ids
    expected = _look_up(trained.eval())
    assert len(expected.unique(dim=0)) == len(IDS)
    dcp.save(trained.state_dict(), checkpoint_id=folder)

    for size, module in [(4, _build(kind)), (4, _zch(kind, META, INIT_FN)), (2, _build(kind))]:
        if (model := _on(size, module, checkpoint=folder)) is not None:
            assert torch.equal(_look_up(model.eval()), expected)

    # `load` has sorted the ids of all shards together.
    module = shardinit.load(_build(kind), folder, allow_missing=f"{ID_MAP}._output_segments_tensor")
    with pytest.raises(CheckpointError, match="Pass checkpoint= to distribute, not to load"):
        _on(4, module)
    no_ids = {"checkpoint": folder, "key_map": {ID_MAP: None}}
    with pytest.raises(CheckpointError, match=r"no values for.*_mch_sorted_raw_ids"):
        _on(4, _build(kind), **no_ids)
    model = _on(4, _build(kind), **no_ids, allow_missing=ID_MAP)
    assert len(_look_up(model.eval()).unique(dim=0)) == 4  # each rank's row for unknown ids


@pytest.mark.parametrize("kind", [EmbeddingBagConfig, EmbeddingConfig])
def test_saved_ids_find_their_rows_again(on_ranks, tmp_path, kind):
    on_ranks(_resumed, tmp_path, kind)


def _split(path):
    module = _build()
    with pytest.raises(CheckpointError, match=r"4 shards, which cannot be made by merging the 1"):
        _on(4, module, checkpoint=path)
    assert all(parameter.is_meta for parameter in module.parameters())


def test_a_saved_id_map_is_not_split(on_ranks, tmp_path):
    dcp.save(
        _zch(EmbeddingBagConfig, torch.device("cpu"), INIT_FN).state_dict(),
        checkpoint_id=tmp_path,
        no_dist=True,
    )
    on_ranks(_split, tmp_path)


def _live_id_map(folder):
    def loaded():
        module = _zch(EmbeddingBagConfig, torch.device("cpu"), INIT_FN)
        module._embedding_module.to("meta")
        module._embedding_module._device = META
        return shardinit.load(module, folder)

    if (trained := _on(1, _build())) is not None:
        for _ in range(4):
            _look_up(trained)
        state = trained.state_dict().items()
        whole = {k: v.local_tensor() if hasattr(v, "local_shards") else v for k, v in state}
        dcp.save(whole, checkpoint_id=folder, no_dist=True)
    dist.barrier()
    with pytest.raises(CheckpointError, match="cannot be made by merging"):
        _on(4, loaded())
    if (model := _on(1, loaded())) is not None:
        assert torch.equal(_look_up(model.eval()), _look_up(trained.eval()))


def test_ids_that_were_loaded_into_a_map_with_values_are_not_lost(on_ranks, tmp_path):
    on_ranks(_live_id_map, tmp_path)
