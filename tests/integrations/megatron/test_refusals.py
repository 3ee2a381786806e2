"""What cannot be placed is refused, and the error's advice works."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import shardinit
from tests.integrations.megatron.models import DENSE, MOE, built, enter_layout, fingerprint, gpt
from tests.test_internals import unresolved


def _every_entry_resolves():
    assert not unresolved("integrations.megatron.internals:TABLE")


def test_megatron_has_the_names_that_we_use(on_ranks):
    on_ranks(_every_entry_resolves)


def _seeding_inside_defer():
    build = gpt(enter_layout(pp=2, ep=2), **MOE)

    def seeding():
        torch.manual_seed(0)
        return build()

    with pytest.raises(shardinit.RecordingError, match=r"Call torch\.manual_seed before defer"):
        shardinit.defer(seeding)
    want = fingerprint(built(build))
    torch.manual_seed(torch.distributed.get_rank())
    assert fingerprint(built(build)) == want


def test_seeding_inside_defer(on_ranks):
    on_ranks(_seeding_inside_defer)


def _factories():
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
    from megatron.core.transformer.module import MegatronModule

    class Custom(MegatronModule):
        def __init__(self, cut, ranks):
            super().__init__(None)
            self.weight, self.cut, self.ranks = (
                nn.Parameter(torch.randn(3, 12 // ranks)),
                cut,
                ranks,
            )

        def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
            def build(key, tensor, *_):
                place = 1, torch.distributed.get_rank() % self.ranks, self.ranks
                parts = enumerate(self.cut(tensor))
                return [ShardedTensor.from_rank_offsets(f"{key}.{n}", t, place) for n, t in parts]

            return {"weight": ShardedTensorFactory("fused", self.weight, build, None)}

    def uneven(tensor):
        return tensor.tensor_split([tensor.shape[1] // 3], dim=1)

    whole, mine = (built(lambda n=n: Custom(uneven, n)).weight for n in (1, 4))
    rank = torch.distributed.get_rank()
    assert torch.equal(mine, whole[:, [rank, 4 + 2 * rank, 5 + 2 * rank]])
    for cut in [lambda t: [t.T], lambda t: [t.clone()], lambda t: [t[:1]], lambda t: [t[None]]]:
        with pytest.raises(shardinit.Error, match="copies, reshapes or transposes fused"):
            shardinit.defer(Custom, cut, 4)


def test_a_factory_may_only_slice(on_ranks):
    on_ranks(_factories)


def _under_fsdp():
    from megatron.core import parallel_state

    def sharded(**layout):
        model = shardinit.defer(gpt(enter_layout(**layout), **DENSE))
        mesh = DeviceMesh.from_group(parallel_state.get_data_parallel_group(), "cpu")
        shardinit.materialize(fully_shard(model, mesh=mesh), seed=0)
        return model

    with pytest.raises(shardinit.Error, match="FSDP2 has sharded it again"):
        sharded(tp=2)
    assert fingerprint(sharded(pp=2)) == fingerprint(built(gpt(enter_layout(), **DENSE)))


def test_fsdp2_works_only_without_tensor_parallelism(on_ranks):
    on_ranks(_under_fsdp)


def _checkpoints_of_other_models(folder):
    shardinit.save(built(gpt(enter_layout())), folder)
    layout = enter_layout(tp=2, pp=2)
    for options, message in [
        ({"vocab_size": 64}, r"word_embeddings.weight is \[48, 32\] there and \[64, 32\]"),
        ({"positions": "rope"}, r"no place for .* embedding\.position_embeddings\.weight"),
        ({"tied": True}, r"output_layer\.weight is its embedding\.word_embeddings\.weight"),
        ({"num_layers": 6}, r"no values for .* decoder\.layers\.4\."),
        ({"num_layers": 2}, r"no place for .* decoder\.layers\.2\."),
    ]:
        model = shardinit.defer(gpt(layout, **options))
        with pytest.raises(shardinit.Error, match=message):
            shardinit.materialize(
                model, checkpoint=folder, process_group=torch.distributed.group.WORLD
            )
        assert shardinit.is_deferred(model)
    built(gpt(layout, tied=True), checkpoint=folder, key_map={"output_layer.weight": None})


def test_checkpoints_of_other_models(on_ranks, tmp_path):
    on_ranks(_checkpoints_of_other_models, tmp_path)
