"""Checkpoints of real sizes that take no disk. The page cache tells what a load has brought in."""

import ctypes
import json
import mmap
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shardinit.formats import DTYPES


def published(model: nn.Module) -> dict[str, torch.Size]:
    """The hub's layout, in which each expert has its own tensors."""
    shapes = {}
    for key, tensor in model.state_dict().items():
        prefix, _, names = key.rpartition(".experts.")
        if not prefix:
            shapes[key] = tensor.shape
            continue
        kinds = names.removesuffix("_proj").split("_")
        for number in range(len(tensor)):
            for kind, part in zip(kinds, tensor[number].chunk(len(kinds)), strict=True):
                shapes[f"{prefix}.experts.{number}.{kind}_proj.weight"] = part.shape
    return shapes


def write_holes(
    folder: Path,
    shapes: Mapping[str, torch.Size],
    count: int = 4,
    dtypes: Mapping[str, str] | None = None,
) -> list[Path]:
    """Write safetensors files of zeros. A key that `dtypes` lacks is BF16."""
    paths = [folder / f"{number}.safetensors" for number in range(count)]
    for number, path in enumerate(paths):
        header, end = {}, 0
        for key, shape in list(shapes.items())[number::count]:
            dtype = (dtypes or {}).get(key, "BF16")
            offsets = [end, end := end + DTYPES[dtype].itemsize * shape.numel()]
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end)
    return paths


def cached_bytes(path: Path) -> int:
    with path.open("rb") as file:
        mapped = np.memmap(file, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), pages.ctypes):
        raise OSError("mincore failed")
    return int((pages & 1).sum()) * mmap.PAGESIZE
