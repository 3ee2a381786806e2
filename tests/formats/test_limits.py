"""A malformed header, index or pickle is refused, in little time and memory."""

import io
import json
import os
import pickle
import random
import resource
import warnings
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from shardinit import CheckpointError
from shardinit.formats import limits, open_checkpoint
from shardinit.formats.limits import MAX_DEPTH, MAX_DIMS, MAX_KEY_LENGTH, check_pickle, skim_pickle
from tests.formats.test_locating import entry, write_header, write_shards
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone

STATE = {"a.weight": torch.arange(6.0).view(2, 3), "a.bias": torch.ones(2, dtype=torch.int8)}


def header(text):
    text = text if isinstance(text, bytes) else json.dumps(text).encode()
    return "a.safetensors", len(text).to_bytes(8, "little") + text


def zipped(opcodes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as archive:
        archive.writestr("a/data.pkl", opcodes)
    return "a.pt", data.getvalue()


def malformed_files():
    yield header({"a": entry("F32", [0] + [2] * 60_000, 0, 0)})
    yield header({"a": entry("F32", [0, 2**80], 0, 0)})
    yield header({"a": entry("F32", [0, 2**40, 2**40], 0, 0)})
    yield header({"a." * 15_000: entry("F32", [0], 0, 0)})
    yield header({"a" * 15_000: entry("F32", [0], 0, 0)})
    yield header({"__metadata__": {"DCP_SHARDING_INFO": "[" * 10**5}})
    for text in (b"[" * 10**5, b"[" + b"[]," * 2**22 + b"[]]", b"9" * 10**6):
        yield header(b'{"a":' + text + b"}")
        yield "index.json", b'{"weight_map":' + text + b"}"
    yield header(b'{"a":[' + (b'"data_offsets",' + b"[]," * 35) * 10**5 + b"0]}")
    yield "index.json", json.dumps({"weight_map": {"a": "\ud800"}}).encode()
    (loop := []).extend([loop, loop])
    doubled, wide = [], [[0] * 10**4] * 10**4
    for _ in range(60):
        doubled = [doubled, doubled]
    for opcodes in (
        *(pickle.dumps({"a": each}, 2) for each in (loop, doubled, wide)),
        b"\x80\x02})" + b"\x85" * 10**6 + b"Ns.",  # hashing this key would overflow the C stack
        b"\x80\x02Nr\xff\xff\xff\x0f.",  # a place in the memo
        b"\x80\x04X\0\0\x10\0" + bytes(MiB) + b"r\xff\xff\xff\x0f.",  # the same, further in
        b"\x80\x02X\xff\xff\xff\x7f.",  # the length of a text
        b"\x80\x02cbuiltins",  # a name with no end
        b"\x80\x02c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R.",
    ):
        yield from [zipped(opcodes), ("old.pt", opcodes), (".metadata", opcodes)]
    yield zipped(b"\x80\x02" + b"]" * 2**23, zipfile.ZIP_DEFLATED)


def refuse_all(folder):
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for number, (name, data) in enumerate(malformed_files()):
        (path := folder / name).write_bytes(data)
        with peak_growth() as growth, pytest.raises(CheckpointError) as caught:
            open_checkpoint(path)
        assert growth.bytes < 100 * MiB, number
        assert len(str(caught.value)) < 1000, number
        path.unlink()


def test_files_that_would_cost_much_are_refused_cheaply(tmp_path):
    run_alone(refuse_all, tmp_path)


def test_files_at_the_limits_open(tmp_path):
    key = ("a." * (MAX_DEPTH - 1)).ljust(MAX_KEY_LENGTH, "b")
    path = write_header(tmp_path / "a.safetensors", {key: entry("U8", [1] * MAX_DIMS, 0, 1)}, 1)
    assert open_checkpoint(path).tensors[key].shape == (1,) * MAX_DIMS
    nested = torch.ones(1)
    for _ in range(100):
        nested = {"a": nested}
    torch.save({"a": nested, "notes": [bytearray(b"abc"), {1}, 2**99]}, tmp_path / "a.pt")
    assert list(open_checkpoint(tmp_path / "a.pt").tensors) == [".".join("a" * 101)]
    for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
        data = pickle.dumps([bytearray(3), frozenset("ab"), b"a" * 300, range(3), 1.5], protocol)
        assert check_pickle(io.BytesIO(data + b"more")) == len(data)
        skim_pickle(pickle.dumps([[str(n) * 99, n, range(n)] for n in range(1000)], protocol))


def test_text_in_the_metadata_is_not_counted_as_values(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SPARE_VALUES", 10)
    monkeypatch.setattr(limits, "_BLOCK_BYTES", 67)  # so that blocks end within escapes
    merges = json.dumps([["a,", '"', "\\"]] * 5000)
    save_file(STATE, path := tmp_path / "a.safetensors", {"tokenizer": merges})
    assert open_checkpoint(path).tensors.keys() == STATE.keys()
    path.write_bytes(header({"__metadata__": {"tokenizer": merges, "more": [0] * 11}})[1])
    with pytest.raises(CheckpointError, match="values that describe no tensor"):
        open_checkpoint(path)


def test_a_large_index_that_is_cut_short_is_refused_unread(tmp_path):
    (path := tmp_path / "index.json").write_text('{"weight_map":{' + '"a":"b",' * 2**19)
    with (
        mock.patch("os.preadv", wraps=os.preadv) as reading,
        pytest.raises(CheckpointError, match="Copy or download it again"),
    ):
        open_checkpoint(path)
    assert sum(len(call.args[1][0]) for call in reading.call_args_list) < 10_000


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_metadata_opens_with_any_planners_notes_in_any_protocol(tmp_path, monkeypatch):
    dcp.save(STATE, checkpoint_id=tmp_path, no_dist=True)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    metadata.planner_data = {"step": 7, "notes": [str(n) for n in range(300)]}
    (tmp_path / ".metadata").write_bytes(data := pickle.dumps(metadata, 2))
    for followed in range(len(data) - 60, len(data)):  # some end within an index of the memo
        monkeypatch.setattr(limits, "_FOLLOWED_BYTES", followed)
        assert open_checkpoint(tmp_path).tensors.keys() == STATE.keys()


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 4])):
        at, other = (generator.randrange(len(data) or 1) for _ in range(2))
        removed, added = generator.choice(
            [
                *[(1, generator.randbytes(1))] * 3,
                (1, bytes([generator.choice(b'0129-.e[]{}",:NK)]hr\x85\x88')])),
                (4, generator.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4), b"null"])),
                (8, data[other : other + 8]),
                (generator.randrange(9), data[other : other + generator.randrange(9)]),
            ]
        )
        data[at : at + removed] = added
    return data


def fuzz(checkpoint, file, rounds):
    """Damage `file` again and again. Reading `checkpoint` may raise only `CheckpointError`."""
    original, refused = file.read_bytes(), 0
    for seed in range(rounds):
        file.write_bytes(mutated(original, random.Random(seed)))
        try:
            with warnings.catch_warnings(action="ignore"):
                opened = open_checkpoint(checkpoint)
                for tensor in opened.tensors.values():
                    if tensor.nbytes < MiB:
                        tensor.read()
                for state in opened.extra_state.values():
                    state.read()
        except CheckpointError:
            refused += 1
        except Exception as error:
            error.add_note(f"With seed {seed}, in {file.name}.")
            raise
    file.write_bytes(original)
    assert refused > rounds / 10


def sound_files(folder):
    """Yield a checkpoint and one of its files, for each parser."""
    extra = STATE | {"a._extra_state": {"steps": [1, torch.ones(1)]}}
    save_file(STATE, path := folder / "a.safetensors")
    yield path, path
    write_shards(folder, "b-{}.safetensors", "b.json", STATE)
    yield folder / "b.json", folder / "b.json"
    for is_zip in (True, False):
        torch.save(extra, path := folder / f"{is_zip}.pt", _use_new_zipfile_serialization=is_zip)
        yield path, path
    dcp.save(extra, checkpoint_id=(path := folder / "dcp"), no_dist=True)
    yield from ((path, file) for file in sorted(path.iterdir()))
    dcp.save(
        STATE,
        storage_writer=dcp.HuggingFaceStorageWriter(
            str(path := folder / "hf"), save_distributed=True
        ),
        no_dist=True,
    )
    yield path, next(path.glob("*.safetensors"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("rounds", [50, pytest.param(3000, marks=pytest.mark.sweep)])
def test_damage_raises_only_checkpoint_errors(tmp_path, monkeypatch, rounds):
    monkeypatch.setattr("shardinit.storage.files._outwait_clock_tick", lambda status: None)
    for checkpoint, file in sound_files(tmp_path):
        fuzz(checkpoint, file, rounds)
