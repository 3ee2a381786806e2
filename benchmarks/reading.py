"""Loading a checkpoint as one of many ranks: time, bytes brought in, files opened, and latency."""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, DeepseekV3Config
from transformers.distributed import DistributedConfig
from transformers.utils.logging import disable_progress_bar

import shardinit
from benchmarks.results import Result
from benchmarks.sparse_files import cached_bytes, published, write_holes
from benchmarks.timing import best_times, threads, warm_free_memory
from shardinit.kernels import allocate
from shardinit.materializing.filling import _write_all
from shardinit.storage import workers
from tests.support.memory import MiB, peak_growth
from tests.support.models import LLAMA_405B, llama, on_meta
from tests.support.ranks import fake_rank

T = TypeVar("T")

RANK = 3
ROUNDS = 15
LATENCY = 0.002
_ONE_GB = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
}
_EXPERTS = {
    "n_routed_experts": 384,
    "first_k_dense_replace": 0,
    "hidden_size": 1024,
    "moe_intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 4096,
}


def run() -> Iterator[Result]:
    # Not in /tmp, which may be memory: there, nothing is ever cold.
    with threads(1), tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
        for rows in (_one_gigabyte, _one_of_1024_ranks, _many_experts, _many_small_tensors):
            yield from rows(Path(tempfile.mkdtemp(dir=folder)))


def _one_gigabyte(folder: Path) -> Iterator[Result]:
    os.environ["LOCAL_RANK"] = "0"
    disable_progress_bar()
    ways = {"`checkpoint=`": _by_checkpoint, "`defer(from_pretrained)`": _by_from_pretrained}
    peer = "`from_pretrained(distributed_config=...)`"
    rivals = {**ways, peer: _by_transformers}
    _save(folder / "tiny", {})
    for load in rivals.values():  # imports, before any clock starts
        _load_seconds(load, folder / "tiny")
    _forked(_save, folder, _ONE_GB)
    rounds = [
        [_forked(_load_seconds, load, folder) for load in rivals.values()] for _ in range(ROUNDS)
    ]
    times = dict(zip(rivals, map(min, zip(*rounds, strict=True)), strict=True))
    for name in ways:
        work = f"1 GB as one of 8 ranks, by {name}"
        yield Result(work, times[name], "s", peer, times[peer], faster=1.3)
    for cache, within in {"warm": 1.5, "cold": 1.5}.items():
        rounds = [
            [
                _forked(_read_seconds, prepare, folder, cache)
                for prepare in (_materializing, _preading)
            ]
            for _ in range(ROUNDS)
        ]
        ours, theirs = (min(each) * 1e3 for each in zip(*rounds, strict=True))
        work = f"Its `materialize` alone, after `load`, {cache}"
        yield Result(work, ours, "ms", "`pread` into huge pages", theirs, within=within)


def _forked(function: Callable[..., T], *arguments: object) -> T:
    """As in a real job, the memory is new, and the files are not mapped yet."""
    # After a fork, torch makes its thread pool again, and fails if two threads do that at once.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork, torch.set_num_threads, (torch.get_num_threads(),)) as pool:
        return pool.submit(function, *arguments).result()


def _save(folder: Path, sizes: Mapping[str, int]) -> None:
    shardinit.materialize(model := shardinit.defer(lambda: llama(**sizes).bfloat16()), seed=0)
    model.save_pretrained(folder, max_shard_size="300MB")
    os.sync()


def _by_checkpoint(folder: Path) -> nn.Module:
    model = shardinit.shard(shardinit.defer(_from_config, folder))
    shardinit.materialize(model, checkpoint=folder, progress=False)
    return model


def _by_from_pretrained(folder: Path) -> nn.Module:
    model = shardinit.shard(shardinit.defer(AutoModelForCausalLM.from_pretrained, folder))
    shardinit.materialize(model, progress=False)
    return model


def _by_transformers(folder: Path) -> nn.Module:
    config = DistributedConfig(fsdp_size=dist.get_world_size())
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def _from_config(folder: Path) -> nn.Module:
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def _load_seconds(load: Callable[[Path], nn.Module], folder: Path) -> float:
    gc.collect()
    warm_free_memory(2**30)
    with fake_rank(RANK, 8):
        start = time.process_time()
        for parameter in (_kept := load(folder)).parameters():
            _touch(parameter.to_local())
        return time.process_time() - start


def _touch(tensor: Tensor) -> None:
    """A mapping alone reads nothing. A wider sum would copy, which outlasts the load."""
    tensor.view(torch.int16).sum(dtype=torch.int16)


def _read_seconds(
    prepare: Callable[[Path], Callable[[], object]], folder: Path, cache: str
) -> float:
    clock = time.perf_counter if cache == "cold" else time.process_time
    with fake_rank(RANK, 8):
        read = prepare(folder)
        gc.collect()
        warm_free_memory(2**30)
        for path in folder.glob("*.safetensors") if cache == "cold" else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = clock()
        _kept = read()  # freeing it is not part of the work
        return clock() - start


def _materializing(folder: Path) -> Callable[[], object]:
    model = shardinit.load(shardinit.shard(shardinit.defer(_from_config, folder)), folder)
    return partial(shardinit.materialize, model, progress=False)


def _preading(folder: Path) -> Callable[[], object]:
    return partial(
        _pread, {path: _ranges_of_an_eighth(path) for path in folder.glob("*.safetensors")}
    )


def _ranges_of_an_eighth(path: Path) -> list[tuple[int, int]]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    spans = sorted(entry["data_offsets"] for entry in header.values() if "data_offsets" in entry)
    return [(data + a + (b - a) // 8 * RANK, (b - a) // 8) for a, b in spans]


def _pread(ranges: Mapping[Path, list[tuple[int, int]]]) -> Tensor:
    total = sum(count for each in ranges.values() for _, count in each)
    memory = allocate((total,), torch.uint8, "cpu")
    rest = memory.numpy().data
    for path, each in ranges.items():
        with path.open("rb") as file:
            for start, count in each:
                rest = rest[os.preadv(file.fileno(), [rest[:count]], start) :]
    return memory


def _one_of_1024_ranks(folder: Path) -> Iterator[Result]:
    """The files are all holes, so they take no disk. The page cache tells what was brought in."""
    config = DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=0)
    builds = {
        "4 layers of Llama 405B": lambda: llama(**LLAMA_405B | {"num_hidden_layers": 4}),
        "2 expert layers of DeepSeek-V3": lambda: AutoModelForCausalLM.from_config(config),
    }
    opened: Counter[str] = Counter()
    sys.addaudithook(lambda event, about: event == "open" and opened.update([str(about[0])]))
    for name, build in builds.items():
        paths = write_holes(Path(tempfile.mkdtemp(dir=folder)), published(on_meta(build)))
        opened.clear()
        with fake_rank(RANK, 1024):
            model = shardinit.shard(shardinit.defer(lambda build=build: build().bfloat16()))
            shard = shardinit.materialize(model, checkpoint=paths[0].parent).local_bytes / MiB
        opens = sum(opened[str(path)] for path in paths)
        brought = sum(map(cached_bytes, paths)) / MiB
        work = f"{name} as one of 1,024 ranks"
        yield Result(f"{work}: brought in", brought, "MiB", "its shard", shard, within=1.1)
        yield Result(f"{work}: opened", opens, "files", "the checkpoint", len(paths), within=1)


def _many_experts(folder: Path, layers: int = 60) -> Iterator[Result]:
    """The tensors are small, so the cost is that of the checkpoint's keys."""
    for place, count in ((folder, layers), (folder / "small", 1)):
        config = DeepseekV3Config(num_hidden_layers=count, dtype="bfloat16", **_EXPERTS)
        config.save_pretrained(place)
        _forked(_write_indexed_holes, place)
    ours, theirs = (
        _forked(_seconds_and_scratch, load, folder)
        for load in (_by_from_pretrained, _by_transformers)
    )
    work = f"{layers} layers of 384 experts as one of 1,024 ranks, by `defer(from_pretrained)`"
    peer = "`from_pretrained(distributed_config=...)`"
    yield Result(f"{work}: time", ours[0], "s", peer, theirs[0], faster=1.6)
    yield Result(f"{work}: extra memory", ours[1], "MiB", peer, theirs[1], limit=160)


def _write_indexed_holes(folder: Path) -> None:
    shapes = published(on_meta(partial(_from_config, folder)))
    paths = write_holes(folder, shapes, count=61)
    places = {key: paths[number % len(paths)].name for number, key in enumerate(shapes)}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _seconds_and_scratch(load: Callable[[Path], nn.Module], folder: Path) -> tuple[float, float]:
    """Return the processor time of a load, and the MiB by which its peak exceeds the shard."""
    with fake_rank(RANK, 1024):
        load(folder / "small")  # a new process has yet to map the libraries' code
    with fake_rank(RANK, 1024), peak_growth() as growth:
        start = time.process_time()
        shards = [parameter.to_local() for parameter in load(folder).parameters()]
        for shard in shards:
            _touch(shard)
        seconds = time.process_time() - start
    return seconds, (growth.bytes - sum(shard.nbytes for shard in shards)) / MiB


def _layers(tensors: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(tensors // 2)))


def _many_small_tensors(folder: Path) -> Iterator[Result]:
    def loaded(count: int) -> nn.Module:
        return shardinit.load(shardinit.defer(_layers, count), folder / str(count))

    few, many = 500, 4000
    for count in (few, many):  # dealt round four files
        (folder / str(count)).mkdir()
        state = list(_layers(count).state_dict().items())
        for number in range(4):
            save_file(dict(state[number::4]), folder / str(count) / f"{number}.safetensors")
    rivals = {n: lambda n=n: shardinit.materialize(loaded(n), progress=False) for n in (few, many)}
    each = {n: s / n * 1e6 for n, s in best_times(rivals, 2, time.process_time).items()}
    work = f"Each of {many:,} tensors, dealt round four files"
    yield Result(work, each[many], "µs", f"of {few}", each[few], within=1.5)

    def slow_preadv(*arguments: object, preadv: Callable[..., int] = os.preadv) -> int:
        time.sleep(LATENCY)
        return preadv(*arguments)

    def seconds(streams: int) -> float:
        """Of the fill. Planning it waits for no storage."""
        model, spent = loaded(few), []

        def timed_fill(*arguments: object) -> None:
            start = time.perf_counter()
            _write_all(*arguments)
            spent.append(time.perf_counter() - start)

        with (
            mock.patch("os.preadv", slow_preadv),
            mock.patch.object(workers, "STREAMS", streams),
            mock.patch("shardinit.materializing.filling._write_all", timed_fill),
        ):
            shardinit.materialize(model, progress=False)
        return spent[0]

    ours, theirs = (min(seconds(streams) for _ in range(3)) for streams in (workers.STREAMS, 1))
    work = f"Reading {few} tensors, with {LATENCY * 1e3:.0f} ms for each request"
    yield Result(work, ours, "s", "one request at a time", theirs, faster=8)
