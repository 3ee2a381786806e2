"""Divide tensors among files, name those as Hugging Face does, and find what they replace."""

import contextlib
import json
import math
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardinit.errors import CheckpointError
from shardinit.formats import SAVE_ID_KEY, weight_map
from shardinit.saving.folders import Folder
from shardinit.saving.weights_files import WeightsFile, check_dtypes
from shardinit.sources import LazyTensor


@dataclass(frozen=True)
class FilePlan:
    """The files of one `write`, by their paths in the folder."""

    small_files: dict[str, bytes] = field(default_factory=dict)
    weights: list[WeightsFile] = field(default_factory=list)
    indexes: dict[str, list[WeightsFile]] = field(default_factory=dict)  # what each one lists
    stems: dict[str, str] = field(default_factory=dict)  # of the weights' files and indexes
    adapter_configs: set[str] = field(default_factory=set)  # a loader looks for these, not weights

    @property
    def names(self) -> list[str]:
        """All paths, in the order in which they appear: what a loader looks for comes last."""
        names = [*self.small_files, *(file.name for file in self.weights), *self.indexes]
        return sorted(names, key=self.adapter_configs.__contains__)

    @property
    def tensors(self) -> list[LazyTensor]:
        return [tensor for file in self.weights for tensor in file.tensors]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def plan_files(folders: Iterable[Folder], max_file_bytes: int) -> FilePlan:
    """Return the files that hold `folders`. Nothing is read or written."""
    plan = FilePlan()
    for folder in folders:
        check_dtypes(folder.tensors)
        groups = _split(folder.tensors, math.inf if folder.is_adapter else max_file_bytes)
        stem = posixpath.join(folder.subfolder, folder.stem)
        index, single = _index_and_single(stem)
        is_indexed = folder.is_always_indexed or len(groups) > 1
        files = []
        for number, group in enumerate(groups, start=1):
            name = f"{stem}-{number:05}-of-{len(groups):05}.safetensors" if is_indexed else single
            files.append(WeightsFile(name, group, folder.metadata))
        if is_indexed:
            plan.indexes[index] = files
        plan.weights.extend(files)
        for name, content in folder.small_files.items():
            plan.small_files[posixpath.join(folder.subfolder, name)] = content
            if folder.is_adapter and name.startswith("adapter_"):
                plan.adapter_configs.add(posixpath.join(folder.subfolder, name))
        plan.stems.update(dict.fromkeys([index, *(file.name for file in files)], stem))
    return plan


def replaced_by(plan: FilePlan, path: Path) -> dict[str, list[str]]:
    """Return, for each file of weights and each index, the old model's files in `path`."""
    old = {stem: _weights_in(path, stem) for stem in set(plan.stems.values())}
    return {name: old[stem] for name, stem in plan.stems.items()}


def _index_and_single(stem: str) -> tuple[str, str]:
    return f"{stem}.safetensors.index.json", f"{stem}.safetensors"


def _weights_in(folder: Path, stem: str) -> list[str]:
    """Return the files of the model under `stem`, starting with what a loader looks for."""
    subfolder, stem = posixpath.split(stem)
    place = folder / subfolder
    index, single = _index_and_single(stem)
    present = (
        {path.name for path in place.iterdir() if not path.is_dir()} if place.is_dir() else set()
    )
    numbered = re.compile(rf"{re.escape(stem)}-\d{{5,}}-of-\d{{5,}}\.safetensors")
    shards = set(filter(numbered.fullmatch, present))
    if index in present:
        with contextlib.suppress(CheckpointError, FileNotFoundError):  # a broken one names nothing
            named = set(weight_map(place / index).values())
            if single in named or single not in present:  # else it is left from an earlier model
                shards |= {name for name in named if name.endswith(".safetensors")}
    names = dict.fromkeys([index, single, *sorted(shards)])
    return [posixpath.join(subfolder, name) for name in names if name in present]


def _split(tensors: Sequence[LazyTensor], max_file_bytes: float) -> list[list[LazyTensor]]:
    groups: list[list[LazyTensor]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.nbytes > max_file_bytes:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    return groups


def index_of(files: Sequence[WeightsFile], save_id: str) -> bytes:
    """Return the content of the index that lists `files`."""
    metadata = {**files[0].metadata, SAVE_ID_KEY: save_id}
    total = sum(tensor.nbytes for file in files for tensor in file.tensors)
    homes = {t.key: posixpath.basename(file.name) for file in files for t in file.tensors}
    index = {"metadata": {"total_size": total, **metadata}, "weight_map": homes}
    return json.dumps(index, indent=2).encode()
