"""One packed layer of gpt-oss-120b and of DeepSeek-V3, as one of 64 ranks."""

import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DeepseekV3Config, GptOssConfig, PreTrainedConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.utils.logging import disable_progress_bar

import shardinit
from benchmarks.results import Result
from benchmarks.sparse_files import cached_bytes, published, write_holes
from benchmarks.timing import best_times, in_fresh_process, threads
from shardinit.formats import DTYPES
from tests.support.memory import MiB, peak_growth
from tests.support.models import on_meta
from tests.support.ranks import fake_rank

RANK, RANKS = 3, 64
ROUNDS = 3
_ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 1024, "dtype": "bfloat16"}

_Headers = dict[str, tuple[torch.Size, str]]  # each key's shape and dtype


def _gpt_oss() -> tuple[PreTrainedConfig, _Headers]:
    config = GptOssConfig(**_ONE_LAYER, quantization_config={"quant_method": "mxfp4"})
    headers = {}
    for key, tensor in on_meta(AutoModelForCausalLM.from_config, config).state_dict().items():
        if re.search(r"experts\.\w+_proj$", key):
            experts, inner, outer = tensor.shape
            headers[f"{key}_blocks"] = torch.Size([experts, outer, inner // 32, 16]), "U8"
            headers[f"{key}_scales"] = torch.Size([experts, outer, inner // 32]), "U8"
        else:
            headers[key] = tensor.shape, "BF16"
    return config, headers


def _deepseek() -> tuple[PreTrainedConfig, _Headers]:
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = DeepseekV3Config(**_ONE_LAYER, first_k_dense_replace=0, quantization_config=settings)
    headers = {}
    for key, shape in published(on_meta(AutoModelForCausalLM.from_config, config)).items():
        headers[key] = shape, "F8_E4M3" if "_proj" in key else "BF16"
        if "_proj" in key:
            headers[f"{key}_scale_inv"] = torch.Size(-(-size // 128) for size in shape), "F32"
    return config, headers


@cache
def _random(shape: torch.Size, dtype: str) -> Tensor:
    """Codes, or usual scales. Zeros would make look-ups too easy, and some scales subnormal."""
    if dtype == "U8":
        return torch.randint(*((256,) if len(shape) == 4 else (119, 125)), shape, dtype=torch.uint8)
    if dtype == "F8_E4M3":
        return torch.randint(127, shape, dtype=torch.uint8).view(DTYPES[dtype])
    return torch.rand(shape) + 0.5


def _own_experts(headers: _Headers) -> dict[str, Tensor]:
    """Return values for this rank's experts: its rows of a stack, or its own keys."""
    numbers = {key: int(n[1]) for key in headers if (n := re.search(r"experts\.(\d+)\.", key))}
    if numbers:
        each = (max(numbers.values()) + 1) // RANKS
        return {key: _random(*headers[key]) for key, n in numbers.items() if n // each == RANK}
    return {
        key: _random(torch.Size([shape[0] // RANKS, *shape[1:]]), dtype)
        for key, (shape, dtype) in headers.items()
        if dtype == "U8"
    }


def _fill_in(path: Path, values: dict[str, Tensor]) -> None:
    with path.open("r+b") as file:
        header = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
        for key, tensor in values.items():
            skipped = 0 if list(tensor.shape) == header[key]["shape"] else RANK * tensor.nbytes
            file.seek(8 + size + header[key]["data_offsets"][0] + skipped)
            file.write(tensor.view(torch.uint8).numpy().data)


def _by_transformers(values: dict[str, Tensor]) -> list[Tensor]:
    decode = partial(Fp8Dequantize(None)._dequantize_one, output_dtype=torch.bfloat16)
    return [
        convert_moe_packed_tensors(codes, values[key.removesuffix("blocks") + "scales"])
        if key.endswith("_blocks")
        else decode(codes, values[f"{key}_scale_inv"])
        for key, codes in values.items()
        if "scale" not in key
    ]


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _deferred(folder: Path) -> nn.Module:
    return shardinit.shard(shardinit.defer(AutoModelForCausalLM.from_pretrained, folder))


def _layer(name: str, describe: Callable[[], tuple[PreTrainedConfig, _Headers]]) -> list[Result]:
    disable_progress_bar()
    config, headers = describe()
    share = sum(shape.numel() * DTYPES[dtype].itemsize for shape, dtype in headers.values()) / RANKS
    # Not in /tmp, which may be memory: there, nothing is ever cold.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as root, threads(1):
        config.save_pretrained(folder := Path(root))
        shapes, dtypes = ({key: each[n] for key, each in headers.items()} for n in range(2))
        (holes,) = write_holes(folder, shapes, 1, dtypes)
        path = holes.rename(folder / "model.safetensors")
        with fake_rank(RANK, RANKS):
            model = _deferred(folder)
            before = _bytes_read()
            with peak_growth() as growth:
                shard = shardinit.materialize(model, progress=False).local_bytes
            brought = max(_bytes_read() - before, cached_bytes(path))  # pages may be evicted
            _fill_in(path, values := _own_experts(headers))
            numel = sum(p.to_local().numel() for p in model.parameters())
            models = [_deferred(folder) for _ in range(ROUNDS)]
            rivals = {
                "ours": lambda: shardinit.materialize(models.pop(), progress=False),
                "theirs": partial(_by_transformers, values),
            }
            times = best_times(rivals, ROUNDS, time.process_time)
    decoded = sum(
        t.numel() * (2 if t.ndim == 4 else 1) for k, t in values.items() if "scale" not in k
    )
    ours, theirs = times["ours"] / numel * 1e9, times["theirs"] / decoded * 1e9
    return [
        Result(f"{name}: brought in", brought / MiB, "MiB", "its share", share / MiB, within=1.1),
        Result(f"{name}: scratch", (growth.bytes - shard) / MiB, "MiB", limit=64),
        Result(f"{name}: each element", ours, "ns", "transformers", theirs, faster=1),
    ]


def run() -> Iterator[Result]:
    yield from in_fresh_process(_layer, "gpt-oss-120b in MXFP4", _gpt_oss)
    yield from in_fresh_process(_layer, "DeepSeek-V3 in float8", _deepseek)
