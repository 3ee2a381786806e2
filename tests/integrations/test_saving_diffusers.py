"""`save` of a diffusers model writes what diffusers opens."""

import pytest
import torch

import shardinit
from tests.integrations.test_saving_transformers import opened_files
from tests.support.bits import model_bytes
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.integration
diffusers = needs("diffusers")
peft = needs("peft")


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=6,
    )


def with_lora():
    model = unet()
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_v"]))
    return model


def train_and_save(root):
    results = []
    for build in (unet, with_lora):
        model = shardinit.shard(shardinit.defer(build))
        shardinit.materialize(model, seed=0)
        model(torch.rand(1, 4, 4, 4), 3, torch.rand(1, 2, 6)).sample.square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1, foreach=False).step()
        shardinit.save(model, root / build.__name__, max_file_mb=0.03)
        results.append(model_bytes(model))
    return results


def test_a_trained_model_and_a_trained_adapter_open_bit_for_bit(tmp_path):
    (whole, adapted), _ = run_ranks(2, train_and_save, tmp_path)
    assert (tmp_path / "unet/diffusion_pytorch_model.safetensors.index.json").exists()
    opened = diffusers.AutoModel.from_pretrained(str(tmp_path / "unet"))
    assert type(opened) is diffusers.UNet2DConditionModel
    assert model_bytes(opened) == whole

    opened.load_lora_adapter(
        tmp_path / "with_lora", prefix=None, adapter_name="default", use_safetensors=True
    )
    lora = {key: value for key, value in model_bytes(opened).items() if "lora" in key}
    assert lora == {key: value for key, value in adapted.items() if "lora" in key} != {}
    assert opened.peft_config["default"].lora_alpha == 6


def test_the_files_are_those_of_save_pretrained(tmp_path):
    model = unet()
    shardinit.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert opened_files(tmp_path / "ours") == opened_files(tmp_path / "theirs")


def test_force_keeps_variants_and_refuses_weights_that_would_be_loaded_instead(tmp_path):
    model = unet()
    model.save_pretrained(tmp_path, max_shard_size=30_000)
    model.save_pretrained(tmp_path, max_shard_size=30_000, variant="fp16")
    variant = {path.name for path in tmp_path.glob("*fp16*")}
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(shardinit.CheckpointError, match=r"holds model\.safetensors.*Remove"):
        shardinit.save(model, tmp_path, force=True)
    (tmp_path / "model.safetensors").unlink()
    shardinit.save(model, tmp_path, force=True)
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {
        "config.json",
        "diffusion_pytorch_model.safetensors",
        "rescued-state-dict-1",
        *variant,
    }
    shardinit.materialize(again := shardinit.defer(unet), checkpoint=tmp_path)
    assert model_bytes(again) == model_bytes(model)
