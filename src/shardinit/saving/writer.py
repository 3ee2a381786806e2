"""`write`: put named lazy tensors and small files into a folder, from one rank or many."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from shardinit.errors import CheckpointError
from shardinit.exchange import Exchange
from shardinit.formats import digest_of
from shardinit.messages import listed
from shardinit.ranks import Ranks, identify
from shardinit.saving.file_plans import FilePlan, index_of, plan_files, replaced_by
from shardinit.saving.folders import Folder
from shardinit.saving.weights_files import WeightsFile, finish_header, header_of, write_weights
from shardinit.sources import Progress, Tallies, no_progress, verify_reads
from shardinit.storage import check_clashes, create_staged, publish, refresh, staging_in, writing

MAX_FILE_BYTES = 5 * 10**9
# A chunk that comes from other ranks is also held in their messages. Others can be larger.
_EXCHANGED_CHUNK_BYTES = 16 * 2**20
_CHUNK_BYTES = 64 * 2**20
_ALONE = Ranks()

logger = logging.getLogger("shardinit")


def write(
    folders: Sequence[Folder],
    path: Path,
    *,
    force: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
    ranks: Ranks = _ALONE,
    exchange: Exchange | None = None,
    progress: Progress = no_progress,
    verify: bool = True,
) -> FilePlan:
    """Write `folders` under `path` in one commit, and return the plan of their files.

    Nothing in `path` changes until all is on the disk. The first rank looks after the folder, and
    the files of weights are divided among the ranks that can see it. Each holds two chunks in
    memory. An error on one rank is raised on all.

    Args:
        folders: What to write. Every rank passes the same keys, shapes and dtypes. The small files
            are the first rank's.
        path: The folder. It is made if it does not exist.
        force: Whether weights of the same stems, and files of the same names, may be replaced.
        max_file_bytes: The most that the tensors of one file take, unless there is only one.
        ranks: The ranks that make this call. No other group is used, so with a group of its own
            it can run on a background thread.
        exchange: The tensors' source, if ranks read from each other. Without one, every rank must
            be able to read every tensor alone, as from recipes or files.
        progress: Gets the bytes that this rank has just read.
        verify: Whether tensors that are read from our own files are verified before the commit.
    """
    with ranks.fail_together():
        plan = plan_files(folders, max_file_bytes)
    _check_same_files(plan, ranks)
    is_first = ranks.gather(None)[0][0] == ranks.global_rank()
    with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        name = ""
        with ranks.fail_together():
            if is_first:
                check_clashes(path, (clash for folder in folders for clash in folder.clashes))
                name = stack.enter_context(staging_in(path, plan.nbytes, force=force)).name
        staging = path / ranks.gather(name)[0][1]
        refresh(staging)
        mine = _own_share(plan.weights, ranks, can_write=is_first or os.access(staging, os.W_OK))
        sums: dict[str, dict[str, int]] = {}
        tallies: Tallies | None = {} if verify and not ranks.is_fake else None

        def stream(chunk_bytes: int) -> None:
            sums.update(write_weights(staging, mine, chunk_bytes, progress, tallies))

        if exchange is not None:
            exchange.run(lambda: stream(_EXCHANGED_CHUNK_BYTES), tallies)
        with ranks.fail_together() as has_checksums:
            if exchange is None:
                stream(_CHUNK_BYTES)
            has_checksums.is_set = bool(tallies)
        if has_checksums.is_set:
            verify_reads(tallies or {}, ranks)
        save_id = _save_id(mine, sums, ranks)
        with ranks.fail_together():
            for file in mine:
                finish_header(staging, file, sums[file.name], save_id)
        with ranks.fail_together(), stack:
            if is_first:
                _commit(plan, staging, save_id, force)
    for subfolder in {folder.subfolder for folder in folders}:
        refresh(path / subfolder)  # so that this rank can open it at once, with any library
    return plan


def _check_same_files(plan: FilePlan, ranks: Ranks) -> None:
    digests = {
        file.name: identify([(tensor.key, tensor.shape, tensor.dtype) for tensor in file.tensors])
        for file in plan.weights
    }
    if disputed := ranks.disagreements(digests):
        raise CheckpointError(
            f"The ranks disagree on the tensors of {listed(disputed)}. Give the model the same "
            "class and config on every rank, also in each pipeline stage."
        )


def _own_share(files: Sequence[WeightsFile], ranks: Ranks, *, can_write: bool) -> list[WeightsFile]:
    """Return the files that this rank writes. Writers are far apart, so on different nodes."""
    writers = [rank for rank, can in ranks.gather(can_write) if can]
    return [
        file
        for number, file in enumerate(files)
        if writers[number * len(writers) // len(files)] == ranks.global_rank()
    ]


def _save_id(
    mine: Sequence[WeightsFile], sums: Mapping[str, Mapping[str, int]], ranks: Ranks
) -> str:
    """Return a hash of all files' names and headers, so the same weights get the same id."""
    own = [(file.name, digest_of(header_of(file, sums[file.name]))) for file in mine]
    digests = sorted(pair for _, theirs in ranks.gather(own) for pair in theirs)
    return digest_of(json.dumps(digests).encode())


def _commit(plan: FilePlan, staging: Path, save_id: str, force: bool) -> None:
    """Add the small files and indexes to the staged weights, and move all into place."""
    path = staging.parent
    refresh(staging)  # other ranks have written there
    indexes = {name: index_of(files, save_id) for name, files in plan.indexes.items()}
    for name, content in (plan.small_files | indexes).items():
        with create_staged(staging, name) as stream:
            stream.write(content)
    with writing(path):
        replaced = replaced_by(plan, path)
    publish(staging, plan.names, replaced, force=force)
    sizes = len(plan.tensors), plan.nbytes
    logger.info("Wrote %d tensors (%d bytes) to %s: %s.", *sizes, path, listed(plan.names))
