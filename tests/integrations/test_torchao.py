"""torchao's weights, converted inside `defer`, equal those that it converts in memory."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardinit
from shardinit._torch import inner_tensors
from shardinit.layout import local_tensors
from tests.support.bits import bytes_of
from tests.support.memory import bytes_read
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.integration
needs("torchao")


def plain():
    """With a bias, FSDP2 gathers bytes. Gloo could not gather float8 itself."""
    return nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 128)).bfloat16()


def float8(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(model, config=config)


def int8(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


def int8_training(model):
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model, int8_weight_only_quantized_training())
    return model


def nf4(model):
    from torchao.quantization import to_nf4

    for layer in model:
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach()), requires_grad=False)
    return model


@pytest.fixture
def path(tmp_path):
    save_file(plain().state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def eager(convert, path):
    model = plain()
    model.load_state_dict(load_file(path))
    return convert(model)


def deferred(convert, path):
    return shardinit.defer(lambda: convert(shardinit.load(plain(), path)))


def contents(model):
    shards = [local_tensors(parameter)[0] for parameter in model.parameters()]
    return [(type(t), t.device, [*map(bytes_of, inner_tensors(t) or [t])]) for t in shards]


def assert_alike(ours, theirs):
    assert contents(ours) == contents(theirs)
    inputs = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    outputs = [
        model(inputs.clone().requires_grad_(model[0].weight.requires_grad))
        for model in (ours, theirs)
    ]
    assert torch.equal(*outputs)
    for output in outputs:
        if output.requires_grad:
            output.sum().backward()


@pytest.mark.parametrize("convert", [float8, int8, int8_training, nf4])
def test_on_one_process(convert, path):
    model = deferred(convert, path)
    weight = model[0].weight
    assert shardinit.materialize(model).loaded == ("0.weight", "0.bias", "1.weight", "1.bias")
    assert model[0].weight is weight
    assert_alike(model, eager(convert, path))


def _sharded(path):
    for convert in (float8, int8_training, nf4):
        model = shardinit.shard(deferred(convert, path))
        shardinit.materialize(model)
        assert_alike(model, shardinit.shard(eager(convert, path)))
    late = shardinit.shard(shardinit.defer(lambda: float8(plain())))
    shardinit.materialize(late, checkpoint=path)
    assert_alike(late, shardinit.shard(eager(float8, path)))


def test_under_fsdp(path):
    run_ranks(2, _sharded, path)


def _wide():
    return nn.Sequential(nn.Linear(1024, 2048, bias=False)).bfloat16()


def _read_for_nf4(path):
    for _ in range(2):  # imports read files too
        model = shardinit.shard(shardinit.defer(lambda: nf4(shardinit.load(_wide(), path))))
        before = bytes_read()
        shardinit.materialize(model)
        read = bytes_read() - before
    assert contents(model) == contents(shardinit.shard(nf4(shardinit.load(_wide(), path))))
    return read


def test_a_rank_reads_only_its_own_part_for_nf4(tmp_path):
    save_file(_wide().state_dict(), path := tmp_path / "wide.safetensors")
    share = path.stat().st_size / 2
    assert max(run_ranks(2, _read_for_nf4, path)) < 5.2 * share  # once for each use by torchao


def test_float8_keeps_the_draws_of_the_plain_model():
    models = shardinit.defer(plain), shardinit.defer(float8, shardinit.defer(plain))
    for model in models:
        shardinit.materialize(model, seed=0)
    assert contents(models[1])[0][2] == [bytes_of(models[0][0].weight)]


def test_a_quantised_weight_takes_no_plain_values(path):
    model = shardinit.defer(lambda: int8(plain()))
    with pytest.raises(shardinit.RecordingError, match="convert it last"):
        shardinit.materialize(model, checkpoint=path)
    with pytest.raises(shardinit.CheckpointError, match="Load before you convert"):
        shardinit.load(model, path)
