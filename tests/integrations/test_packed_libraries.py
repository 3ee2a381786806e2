"""Each packed format against its own library's decoder, on a folder that the library wrote."""

import importlib.util

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM as Causal

import shardinit
from tests.integrations.test_packed import (
    assert_every_way_in,
    filled,
    gpt_oss,
    llama,
    sharded_bytes,
)
from tests.support import packed
from tests.support.bits import model_bytes, same_bits
from tests.support.needs import needs
from tests.support.ranks import run_alone, run_ranks

pytestmark = pytest.mark.integration

STRATEGIES = {
    "tensor": {},
    "channel": {},
    "group": {"group_size": 16},
    "block": {"block_structure": [24, 32]},
}
PACKED, BYTES = "pack-quantized", "naive-quantized"
FP4 = {"num_bits": 4, "type": "float"}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
SCHEMES = {
    **{
        f"int{bits} {strategy} {layout} {is_symmetric}": (
            layout,
            {"num_bits": bits, "strategy": strategy, "symmetric": is_symmetric, **more},
        )
        for strategy, more in STRATEGIES.items()
        for bits, layout in ((4, PACKED), (8, PACKED), (8, BYTES))
        for is_symmetric in (True, False)
    },
    **{
        f"float8 {strategy}": ("float-quantized", {"type": "float", "strategy": strategy, **more})
        for strategy, more in STRATEGIES.items()
    },
    "int2": (PACKED, {"num_bits": 2, "group_size": 32}),
    "int4 actorder": (PACKED, {"num_bits": 4, "group_size": 16, "actorder": "weight"}),
    "nvfp4": ("nvfp4-pack-quantized", {**FP4, "strategy": "tensor_group", "group_size": 16}),
    "mxfp4": ("mxfp4-pack-quantized", {**FP4, **MX}),
    "mxfp8": ("mxfp8-quantized", {"type": "float", **MX}),
}


def write_compressed(root, layout, weights, dtype):
    """Return a folder that compressed-tensors wrote, and one with what it decodes from that."""
    from compressed_tensors import ModelCompressor, quantization

    model, (folder, plain) = llama().to(dtype), (root / "packed", root / "plain")
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    ignore = ["lm_head", "re:.*v_proj"]
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=ignore)
    quantization.apply_quantization_config(model, config)
    for name, tensor in model.named_parameters():  # in the place of a calibration
        if name.endswith("global_scale"):
            tensor.data.uniform_(500, 900)
        elif name.endswith("scale"):
            tensor.data.uniform_(*((2, 20) if "nvfp4" in layout else (0.002, 0.02)))
        elif name.endswith("zero_point") and not scheme.weights.symmetric:
            tensor.data.random_(-3, 4)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    decoded = llama().to(dtype)
    decoded.load_state_dict({key: model.state_dict()[key] for key in decoded.state_dict()})
    decoded.save_pretrained(plain)
    assert "model.layers.0.mlp.up_proj.weight_scale" in load_file(folder / "model.safetensors")
    return folder, plain


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, tmp_path):
    needs("compressed_tensors")
    dtype = (torch.bfloat16, torch.float16, torch.float32)[list(SCHEMES).index(name) % 3]
    folder, plain = write_compressed(tmp_path, *SCHEMES[name], dtype)
    assert_every_way_in(folder, plain, model_bytes(Causal.from_pretrained(plain)))


def test_compressed_tensors_on_three_ranks(tmp_path):
    needs("compressed_tensors")
    names = [f"int4 group {PACKED} False", f"int8 block {BYTES} False", "nvfp4", "mxfp4"]
    written = [write_compressed(tmp_path / n, *SCHEMES[n], torch.bfloat16) for n in names]
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    expected = [model_bytes(Causal.from_pretrained(plain)) for _, plain in written]
    assert run_ranks(3, sharded_bytes, [folder for folder, _ in written])[0] == expected
    asked = shardinit.defer(Causal.from_pretrained, written[0][0], **options)
    assert model_bytes(filled(asked)) == expected[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mxfp4_is_decoded_as_transformers_does(dtype, tmp_path):
    """Its quantiser needs a GPU, so the codes are random."""
    needs("accelerate")
    settings, keys = {"quant_method": "mxfp4"}, r"experts\.\w+_proj$"
    folder, plain = packed.write_packed(gpt_oss().to(dtype), tmp_path, packed.mxfp4, settings, keys)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    expected = model_bytes(Causal.from_pretrained(folder, **options))
    assert_every_way_in(folder, plain, expected)
    assert (
        model_bytes(filled(shardinit.defer(Causal.from_pretrained, folder, **options))) == expected
    )


def compare_with_modelopt(root):
    """Return how many weights of each recipe have ModelOpt's own bits. It patches transformers."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    def decoded(state, key, shape):
        codes, scale = state[key], state.get(f"{key}_scale", state.get(f"{key}_weight_scale"))
        if codes.dtype == torch.uint8:
            factor = state.get(f"{key}_scale_2", state.get(f"{key}_weight_scale_2"))
            if len(shape) == 3:  # it exports these experts transposed
                codes, scale, shape = codes.mT.contiguous(), scale.mT, (shape[0], *shape[:0:-1])
            weight = qtensor.NVFP4QTensor(shape, torch.float32, codes)
            values = weight.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
            return values.mT if len(shape) == 3 else values
        if scale.dtype == torch.uint8:
            return qtensor.MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
        blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
        scale = scale[:, 0, :, 0] if blocks else scale.view(-1, 1)
        weight = qtensor.FP8QTensor(shape, torch.float32, codes)
        return weight.dequantize(scale=scale, block_sizes=blocks)

    def wide():
        sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
        return Causal.from_config(transformers.LlamaConfig(**llama().config.to_dict() | sizes))

    counts = {}
    recipes = ["NVFP4_DEFAULT", "FP8_DEFAULT", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "MXFP8_DEFAULT"]
    cases = [(wide, name) for name in [*recipes, "FP8_PER_CHANNEL_PER_TOKEN"]]
    for build, recipe in [*cases, (gpt_oss, recipes[0]), (gpt_oss, recipes[1])]:
        model, folder = build().bfloat16(), root / f"{build.__name__} {recipe}"
        model.config.architectures = [type(model).__name__]
        config = getattr(quantization, f"{recipe}_CFG")
        quantization.quantize(model, config, lambda model: model(torch.arange(50)[None]))
        export_hf_checkpoint(model, export_dir=folder)
        state = load_file(folder / "model.safetensors")
        ours = filled(shardinit.defer(Causal.from_pretrained, folder, dtype=torch.float32))
        weights = {k: t for k, t in ours.state_dict().items() if state[k].itemsize == 1}
        for key, weight in weights.items():
            assert same_bits(weight, decoded(state, key, weight.shape)), (folder.name, key)
        counts[folder.name] = len(weights)
    return counts


@pytest.mark.sweep
@pytest.mark.skipif(not importlib.util.find_spec("modelopt"), reason="`make modelopt` runs it")
def test_modelopt(tmp_path):
    assert list(run_alone(compare_with_modelopt, tmp_path).values()) == [7] * 5 + [6] * 2
