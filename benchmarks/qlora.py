"""Memory and reads while a rank quantises its part of a Llama 70B layer, from a sparse file."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from torch import nn

import shardinit
from benchmarks.results import Result
from benchmarks.surgery import write_sparse
from shardinit.layout import local_tensors
from tests.support.memory import MiB, bytes_read, peak_growth
from tests.support.ranks import run_ranks

RANKS = 2
SIZES = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 1024,  # the tables are not quantised, and would hide the layer
}
TINY = SIZES | {"hidden_size": 128, "intermediate_size": 128}
KINDS = {"NF4": False, "NF4 with double quantisation": True}


class Cost(NamedTuple):
    peak: int
    held: int
    read: int
    seconds: float


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_sparse(root / "tiny", TINY)
        write_sparse(root / "large", SIZES)
        share = (root / "large" / "model.safetensors").stat().st_size / RANKS
        by_rank = run_ranks(RANKS, _costs, root, timeout=900)
    for kind, *costs in zip(KINDS, *by_rank, strict=True):
        peak, held, read, seconds = map(max, zip(*costs, strict=True))
        peak, held = peak / MiB, held / MiB
        yield Result(f"{kind}: peak growth", peak, "MiB", "the shard", held, limit=held + 256)
        yield Result(f"{kind}: read", read / MiB, "MiB", "its share of the file", share / MiB)
        yield Result(f"{kind}: time", seconds, "s")


def _qlora(folder: Path, is_nested: bool) -> nn.Module:
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=is_nested
    )
    model = transformers.LlamaForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.bfloat16
    )
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def _costs(root: Path) -> list[Cost]:
    _cost(root / "tiny", True)  # imports take memory, and read files
    return [_cost(root / "large", is_nested) for is_nested in KINDS.values()]


def _cost(folder: Path, is_nested: bool) -> Cost:
    before, start = bytes_read(), time.perf_counter()
    with peak_growth() as growth:
        model = shardinit.shard(shardinit.defer(_qlora, folder, is_nested))
        shardinit.materialize(model, seed=0, progress=False)
    seconds = time.perf_counter() - start
    held = sum(local.nbytes for p in model.parameters() for local in local_tensors(p))
    return Cost(growth.bytes, held, bytes_read() - before, seconds)
