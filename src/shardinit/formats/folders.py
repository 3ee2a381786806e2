"""Choose the files of a folder that are its checkpoint."""

import re
from collections.abc import Iterable, Sequence

from shardinit.errors import CheckpointError
from shardinit.formats.index import weight_map
from shardinit.formats.safetensors_reader import INDEX_NAME, SINGLE_NAME
from shardinit.formats.torch_checkpointing import METADATA_NAME, is_torch_checkpointing
from shardinit.messages import listed
from shardinit.storage import AccessDeniedError, AnyPath, HubFiles, Url, is_placeholder

PICKLE_NAME, PICKLE_INDEX_NAME = "pytorch_model.bin", "pytorch_model.bin.index.json"
_DCP_NAME = ".metadata"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pth.tar")
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(\..*)")
_VARIANT = re.compile(r"\.((fp|bf)\d+|(non_)?ema)(?=[.-])")
_TRAINING_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states")


def is_file_name(name: str) -> bool:
    return name.lower().endswith((".safetensors", ".json", _DCP_NAME, *_PICKLES))


def is_index(name: str) -> bool:
    return name.lower().endswith(".json")


def _listed_by(path: AnyPath) -> Iterable[str]:
    return weight_map(path).values() if is_index(path.name) else ()


# In the order of `files_to_open`, so that a repository with several formats gives only one.
HUB_WEIGHTS = HubFiles(
    patterns=(
        SINGLE_NAME,
        INDEX_NAME,
        "*.safetensors.index.json",
        "*.safetensors",
        PICKLE_NAME,
        PICKLE_INDEX_NAME,
        "*pytorch_model.bin",
        "adapter_model.bin",
    ),
    best=(SINGLE_NAME, INDEX_NAME),
    listed_by=_listed_by,
)


def is_dcp_metadata(name: str) -> bool:
    return name == _DCP_NAME or bool(_RANK_METADATA.fullmatch(name))


def files_to_open(folder: AnyPath) -> list[AnyPath]:
    """Return one index, the metadata of `torch.distributed.checkpoint`, or files of weights."""
    names = _names_in(folder)
    visible = _without_variants([name for name in names if not name.startswith(".")])
    chosen = (
        _usual(folder, names, SINGLE_NAME, INDEX_NAME)
        or [name for name in names if name == _DCP_NAME]
        or rank_metadata(names)
        or [
            name
            for name in names
            if name == METADATA_NAME and is_torch_checkpointing(folder / name)
        ]
        or _only(folder, "indexes", _ending(visible, ".safetensors.index.json"))
        or _complete(folder, _ending(visible, ".safetensors"))
        or _usual(folder, names, PICKLE_NAME, PICKLE_INDEX_NAME)
        or _only(folder, "indexes", _ending(visible, ".bin.index.json"))
        or _pickles(folder, _ending(visible, *_PICKLES))
    )
    if not chosen:
        raise CheckpointError(f"{folder} holds no checkpoint. {_advice(folder, visible)}")
    return [folder / name for name in chosen]


def rank_metadata(names: Sequence[str]) -> list[str]:
    """Return the metadata files of a DCP save without collectives, in the order of the ranks."""
    ranks = {int(match[1]): name for name in names if (match := _RANK_METADATA.fullmatch(name))}
    return [ranks[rank] for rank in sorted(ranks)]


def _names_in(folder: AnyPath) -> list[str]:
    """List `folder`. If a server hides the listing or a hidden file, ask for the usual names."""
    try:
        names = sorted(path.name for path in folder.iterdir() if not _is_absent(path))
    except (FileNotFoundError, AccessDeniedError):
        if names := _probed(folder):
            return names
        raise
    return names if any(map(is_file_name, names)) else names + _probed(folder)


def _is_absent(path: AnyPath) -> bool:
    return not isinstance(path, Url) and is_placeholder(path)


def _probed(folder: AnyPath) -> list[str]:
    """Return the usual names of the best format that exists behind a URL."""
    formats = [
        (SINGLE_NAME, INDEX_NAME),
        (_DCP_NAME,),
        (METADATA_NAME,),
        (PICKLE_NAME, PICKLE_INDEX_NAME),
    ]
    for names in formats if isinstance(folder, Url) else ():
        if found := [name for name in names if (folder / name).exists()]:
            return found
    return []


def _ending(names: Sequence[str], *suffixes: str) -> list[str]:
    return [name for name in names if _VARIANT.sub("", name.lower()).endswith(suffixes)]


def _usual(folder: AnyPath, names: Sequence[str], single: str, index: str) -> list[str]:
    # from_pretrained prefers the single file too: saving it leaves an older index behind.
    if index in names and (single not in names or single in weight_map(folder / index).values()):
        return [index]
    return [single] if single in names else []


def _without_variants(names: Sequence[str]) -> list[str]:
    """Leave out `x.fp16.safetensors` where `x.safetensors` exists, whole or in several files."""

    def family(name: str) -> tuple[str, bool]:
        stem = re.split(r"-\d+-of-\d+|\.", name)[0]
        return stem, ".safetensors" in name

    plain = {family(name) for name in names if is_file_name(name) and not _VARIANT.search(name)}
    return [name for name in names if not (_VARIANT.search(name) and family(name) in plain)]


def _only(folder: AnyPath, what: str, names: list[str]) -> list[str]:
    if len(names) > 1:
        raise CheckpointError(
            f"{folder} has several {what}: {listed(names)}. Pass the one to load."
        )
    return names


def _pickles(folder: AnyPath, names: list[str]) -> list[str]:
    names = [name for name in names if not _TRAINING_STATE.match(name)]
    if all(map(_NUMBERED.fullmatch, names)):
        return _complete(folder, names)
    return _only(folder, "pickled files", names)


def _complete(folder: AnyPath, names: list[str]) -> list[str]:
    # A rank of torch's writer skips the files of which it holds nothing.
    matches = [_NUMBERED.fullmatch(name) for name in names if not name.startswith("shard-")]
    series = [(match[1], match[3], match[4]) for match in matches if match]
    for stem, total, suffix in dict.fromkeys(series):
        if (count := series.count((stem, total, suffix))) < int(total):
            raise CheckpointError(
                f"{folder} has {count} of the {int(total)} files "
                f"{stem}-*-of-{total}{suffix}. Copy or download the missing ones."
            )
    return names


def _advice(folder: AnyPath, names: Sequence[str]) -> str:
    if _ending(names, ".distcp"):
        return (
            f"Its hidden file {_DCP_NAME} is missing: the save or the copy is not complete. "
            "Copy the folder itself, as `folder/*` leaves that file out."
        )
    if folders := [name for name in names if not is_file_name(name) and (folder / name).is_dir()]:
        return f"Did you mean one of its folders: {listed(folders)}?"
    return (
        "It needs safetensors files, pickled weights, or the files of torch.distributed.checkpoint."
    )
