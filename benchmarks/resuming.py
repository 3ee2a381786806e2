"""A Llama with AdamW's state under FSDP2 on two gloo ranks: save a step, and resume from it."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardinit
from benchmarks.results import Result
from tests.support.models import llama, shard_llama
from tests.support.ranks import run_ranks

RANKS, ROUNDS = 2, 3
SIZES = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "vocab_size": 4000,
}


def _set_up() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = shard_llama(shardinit.defer(llama, **SIZES))
    return model, torch.optim.AdamW(model.parameters())


def _train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tokens = torch.arange(32)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _dcp_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, object]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def _consolidate(model: nn.Module, folder: Path) -> None:
    """Write the folder that `from_pretrained` opens, which DCP's own checkpoint is not."""
    state = model.state_dict()
    writer = dcp.HuggingFaceStorageWriter(
        str(folder),
        {key: 1 + number % RANKS for number, key in enumerate(state)},
        save_distributed=True,
        enable_consolidation=True,
        thread_count_consolidation=RANKS,
    )
    dcp.save(state, storage_writer=writer)
    for path in sorted(folder.glob("*.safetensors"))[dist.get_rank() :: RANKS]:
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    with shardinit.Checkpoints(folder, model, {"optimizer": optimizer}) as run:
        run.resume()


def _dcp_resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    model.to_empty(device="cpu")
    dcp.load(state := _dcp_state(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def _drop_from_cache(folder: Path) -> None:
    for path in (path for path in folder.rglob("[!.]*") if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _times(root: Path) -> dict[str, float]:
    """The least times. The rivals take turns, so noise falls on all alike."""
    best: dict[str, float] = {}

    def timed(name: str, work: Callable[..., object], *arguments: object) -> None:
        dist.barrier()
        start = time.perf_counter()
        work(*arguments)
        dist.barrier()
        best[name] = min(best.get(name, math.inf), time.perf_counter() - start)

    (model, optimizer), group, futures = _set_up(), dist.new_group(backend="gloo"), []
    ours, theirs = root / "ours", root / "theirs"

    def async_save() -> None:
        state = _dcp_state(model, optimizer)
        futures.append(dcp.async_save(state, checkpoint_id=theirs / "state", process_group=group))

    def dcp_until_usable() -> None:
        async_save()
        _consolidate(model, theirs / "model")
        futures.pop().result()

    def clear_theirs() -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(theirs, ignore_errors=True)

    with shardinit.Checkpoints(ours, model, {"optimizer": optimizer}, keep=1) as run:
        run.resume(seed=0)
        _train(model, optimizer)
        moments = [t for state in optimizer.state.values() for t in state.values() if t.ndim]
        shards = [tensor.detach().to_local() for tensor in (*model.parameters(), *moments)]
        copies = [shard.clone() for shard in shards]
        run.save(0)
        run.wait()
        for step in range(1, 2 * ROUNDS, 2):
            timed("copy", lambda: list(map(torch.Tensor.copy_, copies, shards)))
            timed("train", _train, model, optimizer)
            timed("stall", run.save, step)
            timed("train while writing", _train, model, optimizer)
            run.wait()
            clear_theirs()
            timed("dcp stall", async_save)
            timed("train while dcp writes", _train, model, optimizer)
            futures.pop().result()
            timed("usable", lambda step=step: (run.save(step + 1), run.wait()))
            clear_theirs()
            timed("dcp usable", dcp_until_usable)
    best["bytes"] = RANKS * sum(shard.nbytes for shard in shards)
    shards.clear()
    copies.clear()
    for _ in range(ROUNDS):
        _drop_from_cache(root)
        timed("resume", _resume, ours, *_set_up())
        with torch.device("meta"):
            empty = shard_llama(llama(**SIZES))
        timed(
            "dcp resume",
            _dcp_resume,
            theirs / "state",
            empty,
            torch.optim.AdamW(empty.parameters()),
        )
    return best


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as root:
        times = run_ranks(RANKS, _times, Path(root), timeout=600)[0]
    stall, writing = (
        f"Stall of a step of {times['bytes'] / 10**6:.0f} MB",
        "A training step during the write",
    )
    rows = [
        (stall, "stall", "one copy of the state", "copy", {"within": 1.2}),
        (stall, "stall", "`dcp.async_save`", "dcp stall", {"faster": 1}),
        ("Until a usable folder", "usable", "DCP, consolidated", "dcp usable", {"faster": 1.5}),
        ("A cold resume", "resume", "`dcp.load`", "dcp resume", {"faster": 1.5}),
        (writing, "train while writing", "with no write", "train", {}),
        (writing, "train while writing", "during DCP's", "train while dcp writes", {}),
    ]
    for work, ours, peer, theirs, target in rows:
        yield Result(work, times[ours], "s", peer, times[theirs], **target)
