"""Windows of packed weights, against values that are worked out element by element."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from shardinit import CheckpointError
from shardinit.formats import Quantisation, unpacked
from shardinit.sources import computed, in_memory
from tests.support import packed
from tests.support.bits import same_bits
from tests.support.packed import compressed

KEY = "layer.weight"
FLOAT8 = {"quant_method": "fp8", "weight_block_size": [12, 20]}
INT4 = compressed("pack-quantized", num_bits=4, group_size=16, symmetric=False)
BY_ROW = partial(packed.integers, group=None)
FORMATS = {
    "float8": (packed.float8, (50, 70), FLOAT8),
    "float8 experts": (packed.float8, (3, 50, 70), FLOAT8),
    "mxfp4": (packed.mxfp4, (3, 96, 10), None),
    "mxfp4 of one block": (packed.mxfp4, (1, 32, 1), {"quant_method": "mxfp4"}),
    "nvfp4": (packed.nvfp4, (9, 64), None),
    "nvfp4 experts": (packed.nvfp4_experts, (3, 32, 32), {"quant_algo": "NVFP4"}),
    "int4": (packed.integers, (21, 64), INT4),
    "int4 in numbers of other types": (
        packed.integers,
        (21, 64),
        compressed("pack-quantized", num_bits=4.0, group_size="16"),
    ),
    "int4 with no config": (packed.integers, (21, 64), None),
    "int4 experts": (packed.integers, (2, 21, 64), INT4),
    "int4 reordered": (partial(packed.integers, is_reordered=True), (21, 64), INT4),
    "int4 by row": (BY_ROW, (21, 45), compressed("pack-quantized", num_bits=4)),
    "int8 by row": (partial(BY_ROW, bits=8), (21, 45), None),
    "int2": (partial(packed.integers, bits=2), (21, 64), None),
    "many tiles": (partial(packed.float8, block=(128, 128)), (576, 2048), None),
}


def opened(stored, settings, names=()):
    tensors = {key: in_memory(key, tensor) for key, tensor in stored.items()}
    return unpacked(tensors, names, settings and Quantisation(settings))


@pytest.mark.parametrize("name", FORMATS)
def test_any_window_has_the_bits_of_the_whole(name):
    packer, shape, settings = FORMATS[name]
    stored, meant = packer(KEY, shape)
    ((key, weight),) = opened(stored, settings).tensors.items()
    assert key == KEY
    assert same_bits(weight.read().float(), meant)
    rng = random.Random(0)
    for dtype in (torch.float32, torch.bfloat16) * 10:
        cuts = tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in shape)
        out = torch.empty(meant[cuts].mT.shape, dtype=dtype).mT
        weight.read_(out, tuple(cut.start for cut in cuts))
        assert same_bits(out, meant[cuts].to(dtype))


@pytest.mark.parametrize("name", ["float8 experts", "mxfp4", "nvfp4 experts", "int4 experts"])
def test_one_expert_reads_only_its_own_codes_and_scales(name):
    packer, shape, settings = FORMATS[name]
    stored, counts = packer(KEY, shape)[0], {}

    def serve(read, reader):
        counts[read.tensor.key] = counts.get(read.tensor.key, 0) + read.out.numel()
        read.out.copy_(stored[read.tensor.key][read.window.slices])

    tensors = {key: computed(key, tuple(t.shape), t.dtype, serve) for key, t in stored.items()}
    weight = unpacked(tensors, (), settings and Quantisation(settings)).tensors[KEY]
    assert not counts
    replace(weight, key="renamed").read_(torch.empty(1, *shape[1:]), (1, 0, 0))
    large = {key: tensor[0].numel() for key, tensor in stored.items() if tensor.ndim > 2}
    assert {key: counts[key] for key in large} == large


@pytest.mark.parametrize("rows", [4, 8, 16, 12])
@pytest.mark.parametrize("grid", [(3, 8, 1), (3, 1, 8)])
def test_fbgemms_experts_have_a_scale_for_each_column(rows, grid):
    """transformers stores down_proj's in the first shape, and gate_up_proj's in the other."""
    stored, meant = packed.float8("proj", (3, rows, 8), block=(rows, 1))
    stored["proj_scale"] = stored.pop("proj_scale_inv").view(grid)
    weight = opened(stored, {"quant_method": "fbgemm_fp8"}).tensors["proj"]
    assert same_bits(weight.read(), meant)
    weight.read_(out := torch.empty(1, 2, 3), (1, 2, 4))
    assert same_bits(out, meant[1:2, 2:4, 4:7])


def test_groups_of_two_widths_are_told_apart():
    """4 bits in groups of 32 and 8 bits in groups of 16 have the same headers."""
    first, one = packed.integers("a.weight", (8, 64), bits=4, group=32)
    second, other = packed.integers("b.weight", (8, 32), bits=8, group=16)
    settings = compressed("mixed-precision", num_bits=4, group_size=32)
    settings["config_groups"]["group_1"] = {"weights": {"num_bits": 8, "group_size": 16}}
    tensors = opened(first | second, settings).tensors
    assert same_bits(tensors["a.weight"].read().float(), one)
    assert same_bits(tensors["b.weight"].read().float(), other)


def test_an_order_of_minus_one_is_no_order():
    stored, meant = packed.integers(KEY, (8, 64))
    stored[f"{KEY}_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    assert same_bits(opened(stored, INT4).tensors[KEY].read().float(), meant)


@pytest.mark.parametrize("name", ["float8", "mxfp4", "nvfp4", "int4"])
def test_a_model_that_has_the_same_tensors_gets_them_as_they_are(name):
    packer, shape, settings = FORMATS[name]
    stored, _ = packer(KEY, shape)
    result = opened(stored, settings, names=stored)
    assert (list(result.tensors), result.packed_keys, result.refusal) == ([*stored], set(), "")


ROTATED = {
    "config_groups": {"u": {"apply": [{"location": "weight_output"}, {"location": "output"}]}}
}


@pytest.mark.parametrize(
    ("name", "edits", "settings", "message"),
    [
        ("int4", {"weight_scale": None}, {}, "scales of layer.weight_packed are missing"),
        ("int4", {"weight_zero_point": None}, {}, "has zero points, but there are none"),
        ("int4", {"weight_zero_point": torch.ones(5, 4).int()}, {}, "depend on .*zero_point"),
        ("int4", {"weight_g_idx": torch.ones(5).int()}, {}, "depend on .*g_idx"),
        ("int4", {"weight_scale": torch.ones(21, 3)}, {}, "not blocks of 16"),
        ("int4", {"weight": torch.ones(21, 64)}, {}, "both packed and plain"),
        ("int4", {}, compressed("pack-quantized", num_bits=3), "2, 4 or 8 bits"),
        ("int4", {}, compressed("pack-quantized", num_bits="N/A"), "Cannot read the quantization"),
        ("int4", {}, {"format": "marlin-24"}, "marlin-24"),
        ("int4", {}, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("int4", {}, {"transform_config": ROTATED}, "transform 'u' in each forward pass"),
        ("int4", {}, {"config_groups": ["W4A16"]}, "Cannot read the quantization_config"),
        ("float8", {}, {"weight_block_size": 128}, "Cannot read the quantization_config"),
        ("nvfp4", {"pre_quant_scale": torch.ones(64)}, {}, "depend on .*pre_quant_scale"),
        ("nvfp4", {}, {"quant_algo": "W4A8_AWQ"}, "modelopt, as W4A8_AWQ"),
        ("nvfp4", {"weight_scale_2": None}, {"quant_algo": "NVFP4"}, "has scales, but is"),
        ("mxfp4", {"weight_scales": torch.ones(3, 10, 3)}, {"quant_method": "mxfp4"}, "do not fit"),
    ],
)
def test_what_cannot_be_decoded_is_refused(name, edits, settings, message):
    packer, shape, stated = FORMATS[name]
    stored = packer(KEY, shape)[0] | {f"layer.{part}": each for part, each in edits.items()}
    stored = {key: tensor for key, tensor in stored.items() if tensor is not None}
    with pytest.raises(CheckpointError, match=message):
        opened(stored, (stated or {}) | settings or None)
