"""Float8 weights through diffusers' `from_pretrained`."""

import json

import pytest
import torch
from safetensors.torch import save_file

import shardinit
from tests.integrations.test_saving_diffusers import unet
from tests.support.bits import model_bytes

pytestmark = pytest.mark.integration
STEM = "diffusion_pytorch_model"


@pytest.mark.parametrize("is_split", [False, True])
def test_scales_are_applied_or_refused(tmp_path, is_split):
    model = unet()
    model.save_config(tmp_path)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    scales = torch.rand(len(model.conv_in.weight), 1, 1, 1) / 99 + 1e-3
    state["conv_in.weight"] = (state["conv_in.weight"] / scales).to(torch.float8_e4m3fn)
    model.conv_in.weight.data = state["conv_in.weight"].float() * scales

    def opened(key):
        files = {f"{STEM}.safetensors": state | {key: scales}}
        if is_split:
            files = {"a.safetensors": state, "b.safetensors": {key: scales}}
            homes = {key: name for name, held in files.items() for key in held}
            index = json.dumps({"metadata": {}, "weight_map": homes})
            (tmp_path / f"{STEM}.safetensors.index.json").write_text(index)
        for name, held in files.items():
            save_file(held, tmp_path / name)
        return shardinit.defer(type(model).from_pretrained, tmp_path)

    shardinit.materialize(again := opened("conv_in.weight_scale"))
    assert model_bytes(again) == model_bytes(model)
    with pytest.raises(shardinit.CheckpointError, match="a cast would change the meaning"):
        opened("conv_in.odd_scale")


def test_a_saved_folder_does_not_state_the_publishers_quantisation(tmp_path):
    model = unet()
    model.register_to_config(quantization_config={"quant_method": "modelopt"})
    shardinit.save(model, tmp_path)
    assert model_bytes(type(model).from_pretrained(tmp_path)) == model_bytes(model)
