"""`save` of a deferred model writes the bits of `materialize`."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import shardinit
from tests.support.bits import bytes_of
from tests.support.models import Net, llama
from tests.support.ranks import run_ranks


def written(folder):
    files = folder.glob("*.safetensors")
    return {key: bytes_of(tensor) for file in files for key, tensor in load_file(file).items()}


def state_of(model):
    return {key: bytes_of(tensor) for key, tensor in model.state_dict().items()}


def materialized(model):
    shardinit.materialize(model, seed=3)
    return state_of(model)


def with_a_trained_head():
    model = shardinit.defer(Net)
    model.head = nn.Linear(6, 11, bias=False)
    nn.init.constant_(model.head.weight, 0.5)
    return model


def stage(number):
    model = shardinit.defer(Net)
    model.layers[1 - number] = nn.Identity()
    setattr(model, "embed" if number else "head", None)
    return model


def seeded(seed):
    torch.manual_seed(seed)
    return Net()


def save_in_every_layout(root):
    rank = dist.get_rank()
    models = {
        "replicated": shardinit.defer(Net),
        "sharded": shardinit.shard(shardinit.defer(Net)),
        "stages": stage(rank),
        "partly": with_a_trained_head(),
        "seeded": shardinit.shard(shardinit.defer(seeded, rank)),
    }
    for name, model in models.items():
        shardinit.save(model, root / name, seed=3, max_file_mb=0.0002)
    with pytest.raises(shardinit.RecordingError, match="disagree on the seed"):
        shardinit.save(shardinit.defer(Net), root / "refused", seed=rank)
    with pytest.raises(shardinit.RecordingError, match="disagree on 1 of"):
        shardinit.save(shardinit.defer(nn.PReLU, init=rank), root / "refused")
    with pytest.raises(shardinit.CheckpointError, match=r"deferred \(11, 6\) .* on ranks 0 and 1"):
        shardinit.save(Net() if rank else shardinit.defer(Net), root / "refused", seed=3)
    torch.save(
        seeded(0).state_dict() | {"head.weight": torch.ones(11, 6) * rank}, root / f"{rank}.pt"
    )
    with pytest.raises(shardinit.CheckpointError, match=r"head\.weight"):
        shardinit.save(shardinit.load(shardinit.defer(Net), root / f"{rank}.pt"), root / "refused")
    return materialized(models["seeded"])


def test_ranks_write_the_bits_of_materialize(tmp_path):
    own_seeds, _ = run_ranks(2, save_in_every_layout, tmp_path)
    for name in ("replicated", "sharded", "stages"):
        assert written(tmp_path / name) == materialized(shardinit.defer(Net))
    assert written(tmp_path / "partly") == materialized(with_a_trained_head())
    assert written(tmp_path / "seeded") == own_seeds
    assert not (tmp_path / "refused").exists()


def test_the_model_stays_deferred_and_needs_a_seed(tmp_path):
    model = shardinit.defer(Net)
    with pytest.raises(ValueError, match="seed is required"):
        shardinit.save(model, tmp_path)
    shardinit.save([stage(0), stage(1)], tmp_path / "stages", seed=3)
    shardinit.save(model, tmp_path / "half", seed=3, dtype=torch.bfloat16)
    assert written(tmp_path / "stages") == materialized(model)
    assert written(tmp_path / "half") == state_of(model.bfloat16())


def test_the_scratch_limit_holds_and_its_advice_works(tmp_path):
    model = shardinit.defer(Net)
    shardinit.defer(lambda model: nn.init.orthogonal_(model.head.weight), model)
    with pytest.raises(shardinit.RecordingError, match="Raise max_scratch_bytes"):
        shardinit.save(model, tmp_path, seed=3, max_scratch_bytes=100)
    shardinit.save(model, tmp_path, seed=3, max_scratch_bytes=10**4)
    assert written(tmp_path) == materialized(model)


def test_an_edit_replaces_the_folder_that_it_reads(tmp_path):
    llama().save_pretrained(tmp_path)

    def edit():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        for weight in model.parameters():
            weight.data = weight.data.flip(0) / (1 + weight.data.norm())
        return model

    expected = state_of(edit())
    shardinit.save(shardinit.defer(edit), tmp_path, force=True, max_file_mb=0.02)
    assert state_of(AutoModelForCausalLM.from_pretrained(tmp_path)) == expected


def test_a_damaged_input_is_refused_though_only_its_norm_is_used(tmp_path):
    shardinit.save(Net(), tmp_path / "in")
    content = bytearray((file := tmp_path / "in/model.safetensors").read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)

    def edit():
        model = shardinit.load(Net(), tmp_path / "in")
        model.head.weight.data = torch.ones(11, 6) * model.head.weight.data.norm()
        return model

    with pytest.raises(shardinit.CheckpointError, match=r"head\.weight(?s:.*)verify=False"):
        shardinit.save(shardinit.defer(edit), tmp_path / "out")
    shardinit.save(shardinit.defer(edit), tmp_path / "out", verify=False)
    assert written(tmp_path / "out").keys() == written(tmp_path / "in").keys()
