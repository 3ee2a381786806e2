"""Draws, loads and saves on one CUDA or ROCm device."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.nn import init as torch_init

import shardinit
from benchmarks.results import Result
from benchmarks.timing import best_times, in_fresh_process
from shardinit import init
from tests.support.models import llama

SHAPE = (2**14, 2**14)
CALLS = 10  # in a row, so that the device hides the cost of a launch
KEY = shardinit.Key(0, "weight")
LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled"):
            seconds = in_fresh_process(_first_draw_seconds, cache)
            yield Result(f"A process's first draw, Triton's cache {state}", seconds, "s")
    shardinit.warmup("cuda")
    for dtype in ("float32", "bfloat16"):
        yield from _draws(dtype)
    with tempfile.TemporaryDirectory() as folder:
        yield from _save_and_load(Path(folder))


def _first_draw_seconds(cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    out = torch.zeros(1024, device="cuda")
    start = time.perf_counter()
    init.normal_(out, key=KEY)[0].item()
    return time.perf_counter() - start


def _draws(dtype: str) -> Iterator[Result]:
    out = torch.zeros(SHAPE, dtype=getattr(torch, dtype), device="cuda")

    def costs(rivals: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """Picoseconds for each element."""
        times = best_times({name: partial(_repeat, call) for name, call in rivals.items()})
        return {name: seconds * 1e12 / CALLS / out.numel() for name, seconds in times.items()}

    for name, target in (("normal_", 1.2), ("uniform_", None), ("trunc_normal_", None)):
        ours = partial(getattr(init, name), out, key=KEY)
        cost = costs({"ours": ours, "torch": partial(getattr(torch_init, name), out)})
        work = f"`{name}()`, {dtype}"
        yield Result(work, cost["ours"], "ps", "torch", cost["torch"], faster=target)

    columns = out.view(-1, 64)
    window = shardinit.Window((len(columns), 4096), (0, 1024))
    others = {
        "A window 64 columns wide": partial(init.normal_, columns, key=KEY, window=window),
        "`normal_()`, transposed": partial(init.normal_, out.t(), key=KEY),
        "`fingerprint`": partial(shardinit.fingerprint, out),
    }
    whole, copy = partial(init.normal_, out, key=KEY), partial(out.clone().copy_, out)
    cost = costs(others | {"whole": whole, "copy": copy})
    yield Result(f"`normal_()`, {dtype}", cost["whole"], "ps", "a copy on the device", cost["copy"])
    for work in others:
        yield Result(f"{work}, {dtype}", cost[work], "ps", "our whole `normal_`", cost["whole"])


def _save_and_load(folder: Path) -> Iterator[Result]:
    model = shardinit.defer(lambda: llama(**LLAMA).bfloat16())
    shardinit.materialize(model, seed=0, device="cuda")
    size = f"{sum(parameter.nbytes for parameter in model.parameters()) / 1e9:.1f} GB"
    saves = {
        "ours": partial(shardinit.save, model, folder / "ours", force=True),
        "theirs": partial(model.save_pretrained, folder / "theirs"),
    }
    ours, theirs = best_times(saves, rounds=2).values()
    yield Result(f"`save` a Llama of {size}", ours, "s", "`save_pretrained`", theirs)

    options = {"dtype": "bfloat16", "use_kernels": False}  # which it would fetch from the Hub
    read = partial(transformers.LlamaForCausalLM.from_pretrained, folder / "ours", **options)

    def load() -> torch.nn.Module:
        loaded = shardinit.defer(read)
        shardinit.materialize(loaded, device="cuda")
        return loaded

    loads = {"ours": load, "theirs": partial(read, device_map="cuda")}
    if {shardinit.fingerprint(call()) for call in loads.values()} != {shardinit.fingerprint(model)}:
        raise RuntimeError("A loaded model differs from the saved one.")
    rivals = {name: partial(_repeat, call, 1) for name, call in loads.items()}
    ours, theirs = best_times(rivals, rounds=3).values()
    peer = '`from_pretrained(device_map="cuda")`'
    yield Result("Load it from the page cache", ours, "s", peer, theirs, faster=1)


def _repeat(call: Callable[[], object], times: int = CALLS) -> object:
    for _ in range(times):
        result = call()
    torch.cuda.synchronize()
    return result
