"""A busy store is asked again, for no more than is wanted."""

import logging
import time
from collections import Counter
from email.utils import formatdate

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save, save_file
from torch import nn

import shardinit
from shardinit import CheckpointError
from shardinit.formats import open_checkpoint
from shardinit.storage.retries import MAX_ATTEMPTS
from tests.formats.test_locating import STATE, assert_loads
from tests.support.memory import MiB
from tests.support.needs import needs
from tests.support.ranks import fake_rank
from tests.support.servers import Answer, Store, answering, part_of


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    return pauses


@pytest.fixture
def store():
    fsspec.register_implementation("store", Store, clobber=True)
    Store.sent.clear()
    Store.faults.clear()
    return Store


def as_s3fs_does(status):
    def fail(data):
        cause = Exception()
        cause.response = {"ResponseMetadata": {"HTTPStatusCode": status}}
        raise OSError("Please reduce your request rate.") from cause

    return fail


def test_short_and_refused_reads_are_repeated_and_logged(store, tmp_path, pauses, caplog):
    save_file(STATE, tmp_path / "model.safetensors")
    store.faults += [lambda data: data[:9], as_s3fs_does(503)]
    with caplog.at_level(logging.INFO, "shardinit"):
        assert_loads(f"store://{tmp_path}")
    assert "after 503" in caplog.text
    assert "after IncompleteRead" in caplog.text
    for status, attempts in {503: MAX_ATTEMPTS, 400: 1}.items():
        store.faults[:] = [as_s3fs_does(status)] * 20
        with pytest.raises(CheckpointError, match=f"status {status}"):
            open_checkpoint(f"store://{tmp_path}")
        assert len(store.faults) == 20 - attempts


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["safetensors", "pt", "dcp"])
def test_a_store_sends_only_the_shard_in_large_requests(store, tmp_path, kind, dtype):
    state, path = {"weight": torch.arange(2.0**22).view(2048, 2048)}, tmp_path / f"a.{kind}"
    writers = {"safetensors": save_file, "pt": torch.save}
    writers.get(kind, lambda state, path: dcp.save(state, checkpoint_id=path))(state, path)
    with fake_rank(1, 4):
        model = shardinit.shard(shardinit.defer(nn.Linear, 2048, 2048, bias=False, dtype=dtype))
        shardinit.materialize(model, checkpoint=f"store://{path}")
        assert torch.equal(model.weight.to_local(), state["weight"][512:1024].to(dtype))
    assert 4 * MiB <= max(store.sent) <= sum(store.sent) <= 1.1 * 4 * MiB


@pytest.mark.integration
def test_a_web_server_that_fails_each_request_in_every_way(pauses):
    needs("aiohttp")
    data, counts = save(STATE), Counter()

    def answer(asked):
        counts[asked.range] += 1
        good = part_of(data, asked)
        faults = [
            Answer(429, headers={"Retry-After": 7}),
            Answer(503, headers={"Retry-After": formatdate(time.time() + 100, usegmt=True)}),
            Answer(good.status, good.body, cut_at=5),
            Answer(good.status, good.body[:5]),
        ]
        if asked.range is None:  # a probe is a HEAD, and then a GET
            return Answer(500) if counts[None] <= 4 else good
        return faults[counts[asked.range] - 1] if counts[asked.range] <= len(faults) else good

    with answering(answer) as address:
        assert_loads(f"{address}/model.safetensors")
    reads = len(counts) - 1
    assert sum(7 <= pause < 8 for pause in pauses) == reads
    assert sum(90 < pause < 101 for pause in pauses) == reads

    with (
        answering(lambda asked: Answer(429, headers={"Retry-After": 3600})) as address,
        pytest.raises(CheckpointError, match=r"(?s)429.*Try again in 3600 s"),
    ):
        open_checkpoint(f"{address}/model.safetensors")
    assert max(pauses) < 101
