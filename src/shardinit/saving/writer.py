"""`write`: put named lazy tensors and small files into a folder, from one rank or many."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from shardinit.errors import CheckpointError
from shardinit.exchange import Exchange
from shardinit.messages import listed
from shardinit.ranks import Ranks, identify
from shardinit.saving.file_plans import FilePlan, plan_files, replaced_by
from shardinit.saving.folders import Folder
from shardinit.saving.weights_files import WeightsFile, write_weights
from shardinit.sources import Progress, no_progress
from shardinit.storage import check_clashes, create_staged, publish, staging_in, writing

MAX_FILE_BYTES = 5 * 10**9
# A chunk that comes from other ranks is also held in their messages. A recipe's is not, and a
# whole-tensor step runs again for each chunk, so larger is better there.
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
        mine = _own_share(plan.weights, ranks, can_write=is_first or os.access(staging, os.W_OK))
        if exchange is None:
            with ranks.fail_together():
                write_weights(staging, mine, _CHUNK_BYTES, progress)
        else:
            exchange.run(lambda: write_weights(staging, mine, _EXCHANGED_CHUNK_BYTES, progress))
        with ranks.fail_together(), stack:
            if is_first:
                _commit(plan, staging)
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


def _commit(plan: FilePlan, staging: Path) -> None:
    """Add the small files and indexes to the staged weights, and move all into place."""
    path = staging.parent
    for name, content in (plan.small_files | plan.indexes).items():
        with create_staged(staging, name) as stream:
            stream.write(content)
    with writing(path):
        replaced = replaced_by(plan, path)
    publish(staging, plan.names, replaced)
    sizes = len(plan.tensors), plan.nbytes
    logger.info("Wrote %d tensors (%d bytes) to %s: %s.", *sizes, path, listed(plan.names))
