"""diffusers' models against eager construction, and against `from_pretrained`."""

import json

import pytest
import torch

import shardinit
from shardinit import RecordingError
from shardinit.integrations.loaders import files
from tests.support.needs import needs
from tests.support.ranks import run_ranks
from tests.zoo.one_process import assert_as_in_one_process, assert_none_failed, failures, perturbed

pytestmark = pytest.mark.integration
diffusers = needs("diffusers")

from tests.zoo.diffusion import LEFT_OUT, classes, constructor  # noqa: E402


def check_class(name, root):
    model_class, last = classes()[name], []

    def build():
        last[:] = [constructor(model_class)()]
        return last[0]

    assert_as_in_one_process(constructor(model_class), reference=build)
    last[0].save_pretrained(root / name)
    assert_as_in_one_process(lambda: model_class.from_pretrained(root / name))


def test_a_model_with_the_old_weight_norm_opens(tmp_path):
    check_class("AutoencoderSAME", tmp_path)


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_every_class_is_built_and_opened_as_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", 0)
    names = [name for name in classes() if name not in LEFT_OUT]
    assert LEFT_OUT.keys() <= classes().keys()
    assert_none_failed([failures(check_class, names, tmp_path)])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = perturbed(diffusers.UNet2DModel(block_out_channels=[32], layers_per_block=1, **blocks))
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(root / "pipeline")
    unet.save_pretrained(root / "pickled", safe_serialization=False)
    unet.half().save_pretrained(root / "parts", variant="fp16", max_shard_size="100KB")
    perturbed(constructor(diffusers.WanTransformer3DModel)()).save_pretrained(root / "wan")
    return root


OPENINGS = {
    "a pipeline's": lambda root: (
        diffusers.DiffusionPipeline.from_pretrained(root / "pipeline").unet
    ),
    "a subfolder": lambda root: diffusers.AutoModel.from_pretrained(
        str(root / "pipeline"), subfolder="unet", disable_mmap=True
    ),
    "pickled": lambda root: diffusers.UNet2DModel.from_pretrained(
        root / "pickled", use_safetensors=False, low_cpu_mem_usage=False
    ),
    "a variant in parts": lambda root: diffusers.UNet2DModel.from_pretrained(
        root / "parts", variant="fp16"
    ),
    "kept in float32": lambda root: diffusers.WanTransformer3DModel.from_pretrained(
        root / "wan", torch_dtype=torch.bfloat16
    ),
}


def check_opening(way, root):
    files.SMALL_FILE_BYTES = 0  # in this rank alone
    diffusers.models.modeling_utils.HF_ENABLE_PARALLEL_LOADING = "parts" in way
    assert_as_in_one_process(lambda: OPENINGS[way](root))
    model = shardinit.defer(OPENINGS[way], root)
    assert set(shardinit.materialize(model).loaded) == set(model.state_dict())


def test_from_pretrained_keeps_its_meaning_on_ranks(root):
    assert_none_failed(run_ranks(2, failures, check_opening, list(OPENINGS), root))


def test_what_cannot_be_deferred_is_refused_by_name(root, tmp_path):
    load = diffusers.UNet2DModel.from_pretrained
    with pytest.raises(RecordingError, match=r"from_pretrained\(device_map=\.\.\.\)"):
        shardinit.defer(load, root / "pickled", device_map="cpu")
    config = json.loads((root / "pickled/config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(RecordingError, match="quantised with bitsandbytes"):
        shardinit.defer(load, tmp_path)
