"""Which files a folder, a URL or a hub name stands for."""

import contextlib
import json
import os
import pickle
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import constants
from safetensors.torch import save, save_file
from torch import nn

import shardinit
from shardinit import CheckpointError
from shardinit.formats import open_checkpoint, open_safetensors
from shardinit.formats.index import MAX_INDEX_BYTES
from tests.support.needs import needs

STATE = dict(nn.Linear(600, 500).state_dict())


def assert_loads(checkpoint):
    model = pickle.loads(
        pickle.dumps(shardinit.load(shardinit.defer(nn.Linear, 600, 500), checkpoint))
    )
    shardinit.materialize(model)
    torch.testing.assert_close(dict(model.state_dict()), STATE, rtol=0, atol=0)


def write_shards(folder, pattern, index, state=STATE):
    homes = {key: pattern.format(f"0000{n}-of-00002") for n, key in enumerate(state, start=1)}
    for key, name in homes.items():
        save_file({key: state[key]}, folder / name)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": homes}))


def write_file(folder, name, state=STATE):
    save_file(state, folder / name)


PLAIN = {
    "file": partial(write_file, name="unet.safetensors"),
    "shards": partial(write_shards, pattern="unet-{}.safetensors", index=None),
    "index": partial(
        write_shards, pattern="unet-{}.safetensors", index="unet.safetensors.index.JSON"
    ),
}
HALF = {
    "file": partial(write_file, name="unet.fp16.safetensors"),
    "index": partial(
        write_shards, pattern="unet.fp16-{}.safetensors", index="unet.safetensors.index.fp16.json"
    ),
    "older index": partial(
        write_shards, pattern="unet-{}.fp16.safetensors", index="unet.safetensors.fp16.index.json"
    ),
}


@pytest.mark.parametrize("half", HALF)
@pytest.mark.parametrize("plain", PLAIN)
def test_a_variant_counts_only_without_the_plain_weights(tmp_path, plain, half):
    HALF[half](tmp_path, state={key: value.half() for key, value in STATE.items()})
    assert {saved.dtype for saved in open_checkpoint(tmp_path).tensors.values()} == {torch.float16}
    PLAIN[plain](tmp_path)
    assert_loads(tmp_path)


def test_safetensors_come_before_pickles_and_several_pickles_are_ambiguous(tmp_path):
    for name in ("step1.pt", "step2.pt"):
        torch.save({}, tmp_path / name)
    with pytest.raises(CheckpointError, match=r"several pickled files: step1\.pt, step2\.pt"):
        open_checkpoint(tmp_path)
    write_file(tmp_path, "weights.safetensors")
    assert_loads(tmp_path)


def test_a_huge_index_is_refused_unread(tmp_path, monkeypatch):
    (path := tmp_path / "weights.json").touch()
    os.truncate(path, MAX_INDEX_BYTES + 1)
    monkeypatch.delattr(os, "preadv")
    with pytest.raises(CheckpointError, match="an index may have 64 MiB"):
        open_checkpoint(path)


def write_header(path, header, data_bytes):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + data_bytes)
    return path


def entry(dtype, shape, first, last):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


def test_unwanted_tensors_may_have_any_dtype_and_be_larger_than_memory(tmp_path):
    header = {
        "odd": entry("F6_E2M3", [4], 0, 3),
        "huge": entry("U8", [2**40], 3, 2**40 + 3),
        "weight": entry("F32", [4], 2**40 + 3, 2**40 + 19),
        "__metadata__": {"format": "pt"},
    }
    path = write_header(tmp_path / "a.safetensors", header, 2**40 + 19)
    assert open_safetensors(path).metadata == {"format": "pt"}
    model = shardinit.defer(nn.RMSNorm, 4)
    with pytest.raises(CheckpointError, match=r"no dtype for 'odd' \(F6_E2M3\)"):
        shardinit.materialize(model, checkpoint=path, key_map={"odd": "weight", "weight": None})
    options = {"key_map": {"odd": None, "weight": "old"}, "allow_missing": "new"}
    grown = shardinit.defer(lambda: nn.ParameterDict({"new": torch.ones(4), "old": torch.ones(4)}))
    assert shardinit.materialize(grown, checkpoint=path, **options).initialized == ("new",)
    assert shardinit.materialize(model, checkpoint=path).unused == ("odd", "huge")
    assert not model.weight.any()
    path.unlink()


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 3},
        {"a": entry("F32", [3], 0, 8)},
        {"a": entry("F32", [-1, -2], 0, 8)},
        {"a": entry("F32", [2.0], 0, 8)},
        {"a": entry("F32", [1], 0, 4)},
        {"a": entry("F32", [1], 4, 8)},
        {"a": entry("F32", [2], 0, 8), "b": entry("F32", [1], 4, 8)},
    ],
)
def test_a_header_that_does_not_describe_the_file(tmp_path, header):
    with pytest.raises(CheckpointError, match="is not a safetensors file"):
        open_checkpoint(write_header(tmp_path / "a.safetensors", header, 8))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    for name in ("single", "indexed", "pickled"):
        (root / name).mkdir()
    write_file(root / "single", "model.safetensors")
    write_shards(root / "indexed", "model-{}.safetensors", "model.safetensors.index.json")
    torch.save(STATE, root / "pickled/pytorch_model.bin")
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(STATE, checkpoint_id=root / "dcp", no_dist=True)
    return root


PLACES = ("single", "single/model.safetensors", "indexed/", "pickled", "dcp")


def test_urls_of_a_file_system(site):
    memory = fsspec.filesystem("memory")
    memory.put(str(site), "/site", recursive=True)
    for place in PLACES:
        assert_loads(f"memory://site/{place}")
    assert_loads(f"file://{site}/single")
    saved = open_checkpoint("memory://site/single").tensors["bias"]
    memory.pipe("/site/single/model.safetensors", save({k: -v for k, v in STATE.items()}))
    with pytest.raises(CheckpointError, match="changed while"):
        saved.read()
    memory.rm("/site", recursive=True)
    with pytest.raises(CheckpointError, match="does not exist"):
        open_checkpoint("memory://site/single")
    with pytest.raises(CheckpointError, match="Protocol not known"):
        open_checkpoint("nosuchscheme://site")


class WholeFiles(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class Ranges(WholeFiles):
    def list_directory(self, path):
        self.send_error(403)

    def do_GET(self):
        if "Range" not in self.headers:
            return super().do_GET()
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        data = Path(self.translate_path(self.path)).read_bytes()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)


@contextlib.contextmanager
def serving(folder, handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.handle_error = lambda *_: None  # fsspec hangs up once it knows that a file exists
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.integration
@pytest.mark.parametrize("handler", [Ranges, WholeFiles])
def test_urls_of_a_web_server(site, handler):
    needs("aiohttp")
    with serving(site, handler) as url:
        for place in (*PLACES, "indexed/model.safetensors.index.json?signature=secret"):
            assert_loads(f"{url}/{place}")
        with pytest.raises(CheckpointError, match="does not exist") as caught:
            open_checkpoint(f"{url}/absent.safetensors?signature=secret")
        assert "secret" not in str(caught.value)


def test_an_offline_hub_gives_what_is_cached_or_says_that_it_is_offline(
    site, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    (snapshot / "config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"not in the hub's cache.*offline mode"):
        open_checkpoint("someone/tiny")
    shutil.copy(site / "pickled/pytorch_model.bin", snapshot)
    assert_loads("someone/tiny")
