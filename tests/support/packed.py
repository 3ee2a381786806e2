"""Packed weights with random codes, each beside the values that it stands for.

A packer takes a weight's key and shape, and returns what is stored and what that means. The values
are worked out element by element, from the formats' descriptions.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FLOAT8 = torch.float8_e4m3fn


def compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def _each(by_block, shape, rows, columns):
    by_row = by_block[..., torch.arange(shape[-2]) // rows, :]
    return by_row[..., torch.arange(shape[-1]) // columns]


def _grid(shape, rows, columns):
    return (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))


def _pairs(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _words(integers, bits):
    padded = torch.nn.functional.pad(
        integers + 2 ** (bits - 1), (0, -integers.shape[-1] % (32 // bits))
    )
    return (padded.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def float8(key, shape, block=(12, 20)):
    codes, scales = (torch.randn(shape) * 50).to(FLOAT8), torch.rand(_grid(shape, *block)) / 999
    return {key: codes, f"{key}_scale_inv": scales}, codes.float() * _each(scales, shape, *block)


def mxfp4(key, shape):
    """Stacked experts, which the model keeps transposed."""
    shape = (shape[0], shape[2], shape[1])
    codes, powers = torch.randint(16, shape), torch.randint(115, 123, _grid(shape, 1, 32))
    stored = {
        f"{key}_blocks": _pairs(codes).unflatten(-1, (-1, 16)),
        f"{key}_scales": powers.byte(),
    }
    return stored, (E2M1[codes] * 2.0 ** _each(powers - 127, shape, 1, 32)).mT


def nvfp4(key, shape):
    codes, scales = torch.randint(16, shape), (torch.rand(_grid(shape, 1, 16)) * 99).to(FLOAT8)
    factor = torch.rand(()) / 9999
    stored = {key: _pairs(codes), f"{key}_scale": scales, f"{key}_scale_2": factor}
    stored[key.replace("weight", "input_scale")] = torch.tensor(7.0)
    return stored, (E2M1[codes] + 0.0) * _each(scales.float() * factor, shape, 1, 16)


def nvfp4_experts(key, shape):
    """ModelOpt packs transposed experts down their columns."""
    stored, meant = nvfp4("weight", (shape[0], shape[2], shape[1]))
    stored = {name: each.mT if each.ndim else each for name, each in stored.items()}
    return {key if n == "weight" else f"{key}_{n}": each for n, each in stored.items()}, meant.mT


def integers(key, shape, bits=4, group=16, is_reordered=False):
    """With zero points. A `group` of None is a whole row."""
    half, group = 2 ** (bits - 1), group or shape[-1]
    codes, grid = torch.randint(-half, half, shape), _grid(shape, 1, group)
    scales, zeros = (torch.rand(grid) / 99).bfloat16(), torch.randint(-half, half, grid)
    stored = {"packed": _words(codes, bits), "scale": scales, "shape": torch.tensor(shape)}
    stored["zero_point"] = _words(zeros.mT, bits).mT
    groups = torch.arange(shape[-1]) // group
    if is_reordered:
        stored["g_idx"] = groups = groups[torch.randperm(shape[-1])].int()
    meant = (codes - zeros[..., groups]).bfloat16() * scales[..., groups]
    return {f"{key}_{name}": each for name, each in stored.items()}, meant.float()


def write_packed(model, folder, packer, settings, keys=r"(proj|w\d)\.weight$", part=None):
    """Write `model` to folder/packed, and what that stands for to folder/plain. Return both.

    `settings` become the `quantization_config` of the config, or of its `part`.
    """
    packed, plain = folder / "packed", folder / "plain"
    for each in (packed, plain):
        model.save_pretrained(each)
    stored, meant = {}, {}
    for key, tensor in load_file(plain / "model.safetensors").items():
        parts, values = {key: tensor}, tensor
        if re.search(keys, key):
            parts, values = packer(key, tuple(tensor.shape))
        stored |= parts
        meant[key] = values.to(tensor.dtype)
    for each, state in ((packed, stored), (plain, meant)):
        state = {key: t.clone(memory_format=torch.contiguous_format) for key, t in state.items()}
        save_file(state, each / "model.safetensors", {"format": "pt"})
    if settings:
        config = json.loads((packed / "config.json").read_text())
        (config[part] if part else config)["quantization_config"] = settings
        (packed / "config.json").write_text(json.dumps(config))
    return packed, plain
