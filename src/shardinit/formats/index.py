"""A checkpoint in several files, with or without an index that lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import TypeVar

from shardinit.errors import CheckpointError
from shardinit.formats.checkpoints import Checkpoint
from shardinit.formats.limits import check_key, read_json
from shardinit.formats.pickle_reader import is_pickle, read_pickle
from shardinit.formats.safetensors_reader import (
    STATE_DICT_METADATA,
    joined,
    part_offsets,
    read_safetensors,
)
from shardinit.formats.save_ids import marked_if_mixed
from shardinit.messages import listed
from shardinit.storage import AnyPath, File, open_file, parallel_map, stamp_of

T = TypeVar("T")

MAX_INDEX_BYTES = 64 * 2**20  # about 700,000 keys


def read_file(file: File) -> Checkpoint:
    """Parse a safetensors file or a file of `torch.save`, whichever `file` is."""
    head = file.read(0, file.page)
    if is_pickle(head) and not file.name.lower().endswith(".safetensors"):
        return read_pickle(file)
    return read_safetensors(file, head=head)


def open_files(paths: Sequence[AnyPath]) -> Checkpoint:
    """Open files that have no key in common, or that each hold one rank's parts."""
    opened = parallel_map(lambda path: _with_content(open_file(path)), paths)
    files, contents = [file for file, _ in opened], [content for _, content in opened]
    is_split = any(any(at) for content in contents for at in part_offsets(content).values())
    if is_split or (paths[0].name.startswith("shard-") and part_offsets(contents[0])):
        return joined(contents, str(paths[0].parent), stamp_of(files))
    if len(contents) == 1:
        return contents[0]
    return _united({file.name: content for file, content in opened}, {}, {})


def open_index(index: AnyPath) -> Checkpoint:
    """Open the files that `index` lists. If several hold a key, the index chooses one."""
    homes, metadata = _read_index(index)
    names = sorted(set(homes.values()))
    contents = parallel_map(lambda name: read_file(open_listed(index, name)), names)
    found = _united(dict(zip(names, contents, strict=True)), homes, {index.name: metadata})
    held = found.tensors.keys() | found.extra_state.keys()
    if absent := [f"{key} ({name})" for key, name in homes.items() if key not in held]:
        raise CheckpointError(
            f"{index} lists tensors that their files do not hold: {listed(absent)}. The index "
            "and the files come from different checkpoints: copy or download them all again."
        )
    is_marked = all(STATE_DICT_METADATA.items() <= each.metadata.items() for each in contents)
    return replace(found, is_state_dict=is_marked)


def weight_map(index: AnyPath) -> dict[str, str]:
    """Return the file name of each key in `index`."""
    return _read_index(index)[0]


def _read_index(index: AnyPath) -> tuple[dict[str, str], Mapping[str, str]]:
    """Return the file name of each key, and the index's metadata."""
    file = open_file(index)
    if file.size > MAX_INDEX_BYTES:
        raise CheckpointError(
            f"{index} has {file.size:,} bytes, and an index may have {MAX_INDEX_BYTES // 2**20} "
            "MiB. If it holds weights, give it the extension of their format."
        )
    try:
        content = read_json(file, 0, file.size, b"", b'":', 1)
        names = content.get("weight_map") if isinstance(content, dict) else None
        for key in names if isinstance(names, dict) else ():
            check_key(key)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{index} is not valid JSON for an index: {error}. Copy or download it again."
        ) from error
    if not (names and isinstance(names, dict) and all(isinstance(n, str) for n in names.values())):
        raise CheckpointError(
            f'{index} is not an index of weights: it has no "weight_map" from keys to file names. '
            "Pass the weights, or their folder."
        )
    metadata = content.get("metadata")
    return names, metadata if isinstance(metadata, dict) else {}


def open_listed(index: AnyPath, name: str, *, open_now: bool = True) -> File:
    """Open the file that `index` calls `name`. It may be a link, as in the hub's cache."""
    as_typed = PureWindowsPath(name)  # knows both separators, and drives
    if as_typed.anchor or ".." in as_typed.parts or not name.isprintable():
        raise CheckpointError(
            f"{index} points outside its folder, at {name!r}. Move that file into the folder, "
            "and list it by its name alone."
        )
    try:
        return open_file(index.parent / name, open_now=open_now)
    except FileNotFoundError as error:
        raise CheckpointError(
            f"{index} points at {name!r}, which is missing. Copy or download the checkpoint again."
        ) from error


def _with_content(file: File) -> tuple[File, Checkpoint]:
    return file, read_file(file)


def _united(
    files: Mapping[str, Checkpoint],
    homes: Mapping[str, str],
    index_metadata: Mapping[str, Mapping[str, str]],
) -> Checkpoint:
    """Merge the files' keys. A key in `homes` is taken only from the file named there."""

    def union(by_file: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
        entries: dict[str, T] = {}
        found_in: dict[str, str] = {}
        for name, content in by_file.items():
            for key, entry in content.items():
                if homes.get(key, name) != name:
                    continue
                if found_in.setdefault(key, name) != name:
                    raise CheckpointError(
                        f"{found_in[key]} and {name} both hold {key!r}. "
                        "Pass the one file to load, or an index."
                    )
                entries[key] = entry
        return entries

    united = Checkpoint(
        union({name: file.tensors for name, file in files.items()}),
        all(file.is_state_dict for file in files.values()),
        union({name: file.extra_state for name, file in files.items()}),
    )
    metadata = {name: file.metadata for name, file in files.items()}
    return marked_if_mixed(united, {**index_metadata, **metadata})
