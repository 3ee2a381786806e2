"""A store that fails is never taken to lack a file, and its errors show no secret."""

import errno
import logging
import traceback
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import constants
from safetensors.torch import save
from torch import nn

import shardinit
from shardinit import CheckpointError, RecordingError
from shardinit.formats import is_hub_name, open_checkpoint
from tests.formats.test_locating import STATE, Ranges, assert_loads, serving, write_file
from tests.support.needs import needs
from tests.support.servers import use_hub

SECRET = "hunter2hunter2"


def refusal(work, *arguments, kind=CheckpointError):
    """All that is printed of the error, after a check of every error in its chain."""
    with pytest.raises(kind) as caught:
        work(*arguments)
    chain = [caught.value]
    for error in chain:
        assert SECRET not in f"{error} {error!r}"
        chain.extend({error.__cause__, error.__context__} - {None, *chain})
    return "".join(traceback.format_exception_only(caught.value))


class Bucket(MemoryFileSystem):
    """With the signature of s3fs and, for a user who may not list, the answers of S3."""

    protocol, store, pseudo_dirs, may_list = "bucket", {}, [""], True

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def cat_file(self, path, version_id=None, start=None, end=None):
        assert version_id is None
        return super().cat_file(path, start=start, end=end)

    def info(self, path, **options):
        if not self.may_list and self._strip_protocol(path) not in self.store:
            raise PermissionError(errno.EACCES, "Forbidden", path)
        return super().info(path, **options)


def test_a_bucket_loads_and_says_what_to_pass_if_it_cannot_be_listed(monkeypatch):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    Bucket().pipe_file("/run/model.safetensors", save(STATE))
    assert_loads("bucket://run")
    monkeypatch.setattr(Bucket, "may_list", False)
    message = refusal(open_checkpoint, f"bucket://run?sig={SECRET}")
    assert "Forbidden" in message
    assert "the URL of the weights file" in message
    assert_loads("bucket://run/model.safetensors")


def test_no_error_shows_a_signature():
    url = f"memory://signed/w.safetensors?sig={SECRET}"
    assert "does not exist" in refusal(open_checkpoint, url)
    assert "as a string" in refusal(open_checkpoint, Path(url))
    refusal(shardinit.shard, nn.Linear(2, 2), url, kind=shardinit.ConfigError)
    refusal(open_checkpoint, f"zip://w.pt::{url}")
    refusal(open_checkpoint, f"nosuchscheme://me:{SECRET}@host/w.pt")
    refusal(shardinit.save, nn.Linear(2, 2), url, kind=ValueError)
    fsspec.filesystem("memory").pipe_file(url, save(STATE))
    assert "wrong shapes" in refusal(shardinit.load, shardinit.defer(nn.Linear, 2, 2), url)
    assert SECRET not in repr(vars(open_checkpoint(url).tensors["bias"].location.file)["_url"])
    fsspec.filesystem("memory").rm_file(url)


def test_what_was_opened_is_logged_once_and_without_its_signature(caplog):
    url = f"memory://logged/w.safetensors?sig={SECRET}"
    fsspec.filesystem("memory").pipe_file(url, save(STATE))
    with caplog.at_level(logging.INFO, "shardinit"):
        open_checkpoint(url)
    fsspec.filesystem("memory").rm_file(url)
    (record,) = caplog.records
    nbytes = sum(tensor.nbytes for tensor in STATE.values())
    assert (record.name, record.levelname) == ("shardinit", "INFO")
    assert record.message.endswith(f"logged/w.safetensors: {len(STATE)} tensors, {nbytes} bytes")
    assert SECRET not in repr(vars(record))


def test_a_link_to_a_disk_that_is_not_mounted_is_no_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").symlink_to(tmp_path / "unmounted")
    assert not is_hub_name("models/llama")


@pytest.mark.integration
def test_only_a_404_means_that_a_file_is_absent(tmp_path, monkeypatch):
    needs("aiohttp")
    monkeypatch.setattr("shardinit.storage.retries.MAX_ATTEMPTS", 2)
    (tmp_path / "run").mkdir()
    write_file(tmp_path / "run", "model.safetensors")
    torch.save({key: -value for key, value in STATE.items()}, tmp_path / "run/pytorch_model.bin")
    failing = {}

    class Failing(Ranges):
        def parse_request(self):
            is_parsed = super().parse_request()
            status = failing.get(urlsplit(self.path).path.rpartition("/")[2])
            if status and status != "hang up":
                self.send_error(status)
            return is_parsed and not status

    with serving(tmp_path, Failing) as address:
        url = f"{address.replace('//', f'//me:{SECRET}@')}/run?sig={SECRET}#{SECRET}"
        assert_loads(url)
        for name, status in [
            *(("model.safetensors", status) for status in (503, 403, 429, "hang up")),
            ("model.safetensors.index.json", 500),
            ("run", 503),
        ]:
            failing.clear()
            failing[name] = status
            shown = "Disconnected" if status == "hang up" else f": {status}, message"
            assert shown in refusal(open_checkpoint, url)
        assert ": 503, message" in refusal(open_checkpoint, f"zip://w.pt::{url}")


@pytest.mark.integration
def test_a_hub_that_fails_does_not_choose_the_cached_pickle(tmp_path, monkeypatch):
    transformers = needs("transformers")
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "vocab_size": 8, "n_positions": 4}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes))
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    model.config.save_pretrained(snapshot := repository / "snapshots" / commit)
    torch.save(model.state_dict(), snapshot / "pytorch_model.bin")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (absent := repository / ".no_exist" / commit).mkdir(parents=True)
    (absent / "model.safetensors").touch()

    class Forbidding(Ranges):
        def do_GET(self):
            self.send_error(404 if self.path.endswith("adapter_config.json") else 403)

        do_HEAD = do_GET

    with serving(tmp_path, Forbidding) as address:
        use_hub(address, tmp_path, monkeypatch.setattr)
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
        assert "403" in refusal(open_checkpoint, "someone/tiny")
        opening = shardinit.defer, type(model).from_pretrained, "someone/tiny"
        message = refusal(*opening, kind=RecordingError)
        assert "has model.safetensors.index.json" in message
        assert "403" in message
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # as the errors advise
        assert open_checkpoint("someone/tiny").tensors.keys() == model.state_dict().keys()
        assert shardinit.materialize(shardinit.defer(*opening[1:])).loaded
