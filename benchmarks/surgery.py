"""Merges of a bf16 Llama of 1B, from folders to a folder, against the same code run eagerly."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from torch import Tensor, nn

import shardinit
from benchmarks.results import Result
from tests.support.memory import MiB, peak_growth
from tests.support.models import LLAMA_405B, llama, on_meta
from tests.support.ranks import run_alone

SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 20,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
}
_open = transformers.LlamaForCausalLM.from_pretrained


def _linear(a: Tensor, b: Tensor) -> Tensor:
    return 0.7 * a + 0.3 * b


def _slerp(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.float(), b.float()
    cosine = (a * b).sum() / (a.norm() * b.norm())
    if cosine.abs() > 0.9995:
        return _linear(a, b)
    angle = cosine.acos()
    return (0.7 * angle).sin() / angle.sin() * a + (0.3 * angle).sin() / angle.sin() * b


def _ties(base: Tensor, *tuned: Tensor) -> Tensor:
    deltas = [weight - base for weight in tuned]
    sizes = [delta.abs() for delta in deltas]
    cuts = [size.flatten().kthvalue(size.numel() * 4 // 5).values for size in sizes]
    deltas = [delta * (size > cut) for delta, size, cut in zip(deltas, sizes, cuts, strict=True)]
    sign = sum(deltas).sign()
    agreeing = [delta * (delta.sign() == sign) for delta in deltas]
    return base + sum(agreeing) / sum(delta.sign().abs() for delta in agreeing).clamp(min=1)


def _merged(merge: Callable[..., Tensor] | None, folders: list[Path]) -> nn.Module:
    """With no `merge`, the second folder is an adapter."""
    if merge is None:
        return peft.PeftModel.from_pretrained(_open(folders[0]), folders[1]).merge_and_unload()
    models = [_open(folder) for folder in folders]
    for weights in zip(*(model.parameters() for model in models), strict=True):
        weights[0].data.copy_(merge(*(weight.data for weight in weights)))
    return models[0]


MERGES = {
    "A linear merge": (_linear, ["base", "first"]),
    "SLERP": (_slerp, ["base", "first"]),
    "TIES": (_ties, ["base", "first", "second"]),
    "A LoRA merge": (None, ["base", "adapter"]),
}


class Cost(NamedTuple):
    seconds: float  # until the files are on the disk
    extra_mib: float
    reads: float  # of each byte of the inputs


def _ours(merge: Callable[..., Tensor] | None, folders: list[Path], out: Path) -> None:
    shardinit.save(shardinit.defer(_merged, merge, folders), out)


def _eager(merge: Callable[..., Tensor] | None, folders: list[Path], out: Path) -> None:
    _merged(merge, folders).save_pretrained(out)
    for path in out.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _cost(
    work: Callable[..., None], merge: Callable[..., Tensor] | None, folders: list[Path]
) -> Cost:
    """Measure `work` in a process that has done it once on tiny models, and so imported all."""
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    root = folders[0].parents[1]
    work(merge, [root / "tiny" / folder.name for folder in folders], root / "out")
    shutil.rmtree(root / "out")
    with peak_growth() as growth:
        start, before = time.perf_counter(), _bytes_read()
        work(merge, folders, root / "out")
        seconds, read = time.perf_counter() - start, _bytes_read() - before
    shutil.rmtree(root / "out")
    stored = sum(path.stat().st_size for folder in folders for path in folder.iterdir())
    return Cost(seconds, growth.bytes / MiB, round(read / stored, 2))


def _write_inputs(root: Path, sizes: dict[str, int]) -> int:
    """Return the bytes of the largest tensor."""
    model = shardinit.defer(lambda: llama(**sizes).to(torch.bfloat16))
    for seed, name in enumerate(["base", "first", "second"]):
        shardinit.save(model, root / name, seed=seed)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    adapted = shardinit.defer(lambda: peft.get_peft_model(_open(root / "base"), config))
    shardinit.save(adapted, root / "adapter", seed=0)
    return max(weight.nbytes for weight in model.parameters())


def write_sparse(folder: Path, sizes: dict[str, int]) -> None:
    """Write a model of zeros, as a hole that takes no room."""
    model = on_meta(lambda: llama(**sizes, tie_word_embeddings=True))
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    fields, end = {}, 0
    for name, weight in model.named_parameters():
        span = [end, end := end + 2 * weight.numel()]
        fields[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": span}
    header = json.dumps(fields).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def _huge_merge_peak(root: Path) -> float:
    write_sparse(root / "sparse", LLAMA_405B | {"num_hidden_layers": 1})
    _ours(_linear, [root / "sparse"] * 2, root / "out")
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        _write_inputs(root / "tiny", {})
        largest = _write_inputs(root / "real", SIZES) / MiB
        for work, (merge, names) in MERGES.items():
            folders = [root / "real" / each for each in names]
            ours, eager = (
                run_alone(_cost, way, merge, folders, timeout=900) for way in (_ours, _eager)
            )
            limit = 256 + (largest if merge is _ties else 0)
            yield Result(f"{work}: time", ours.seconds, "s", "eager", eager.seconds, within=1.5)
            yield Result(f"{work}: reads of each byte", ours.reads, "times", limit=3)
            memory = f"{work}: extra memory"
            yield Result(memory, ours.extra_mib, "MiB", "eager", eager.extra_mib, limit=limit)
    with tempfile.TemporaryDirectory() as name:
        peak = run_alone(_huge_merge_peak, Path(name), timeout=900)
    work = "A merge of one layer and the embedding of Llama 405B: peak memory"
    yield Result(work, peak, "MiB", limit=1024)
