"""One rank asks the hub for a revision, and one on each node downloads."""

import os
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants
from safetensors.torch import save
from torch import nn

import shardinit
from shardinit import CheckpointError, RecordingError
from shardinit.formats.folders import HUB_WEIGHTS
from shardinit.ranks import once_per_job
from shardinit.storage import download
from tests.support.needs import needs
from tests.support.ranks import run_ranks
from tests.support.servers import Answer, Hub, answering, use_hub

STATE = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)}
FILES = {"model.safetensors": save(STATE)}


def loaded(name):
    return shardinit.load(shardinit.defer(nn.Linear, 3, 2), name)


def revision(name):
    return int(download(name, HUB_WEIGHTS).name, 16)


def requests(hub, method, part):
    return Counter(each.path for each in hub.asked if each.method == method and part in each.path)


def refusing_once(hub):
    """Answer as `hub` does, but with a 503 to the first GET of each path."""
    refused = set()

    def answer(asked):
        if asked.method != "GET" or asked.path in refused:
            return hub(asked)
        refused.add(asked.path)
        return Answer(503)

    return answer


def load_on_two_nodes(address, root):
    rank = dist.get_rank()
    use_hub(address, root / f"node{rank // 2}")
    shardinit.materialize(model := loaded("someone/all"))
    torch.testing.assert_close(dict(model.state_dict()), STATE)
    if rank == 2:  # no other rank comes
        loaded("someone/last")
    with pytest.raises(CheckpointError, match=r"(?s)429.*throttling.*900 s"):
        loaded("someone/throttled")
    with pytest.raises(CheckpointError, match=r"(?s)403.*is gated.*HF_TOKEN"):
        loaded("someone/gated")
    assert [revision("someone/moving") for _ in range(2)] == [1, 2]
    if rank == 0:
        assert revision("someone/moving") == 3
    dist.barrier()
    with mock.patch("shardinit.ranks.once.time", wraps=time) as clock:
        clock.time.return_value = time.time() + 3600
        assert revision("someone/moving") == 4  # not what rank 0 was told long ago
    constants.HF_HUB_OFFLINE = True  # as the errors advise
    loaded("someone/all")

    # Rank 0 is asking, and does not answer until the others have stopped waiting.
    if rank:
        dist.barrier()
    answer = once_per_job("slow", lambda: rank or dist.barrier() or dist.barrier(), OSError, 0.01)
    if rank:
        dist.barrier()
    return answer


def test_ranks_share_one_revision_and_each_node_downloads_once(tmp_path):
    hub = Hub({f"someone/{name}": FILES for name in ("all", "last", "gated", "moving")})
    with answering(refusing_once(hub)) as address:
        answers = run_ranks(3, load_on_two_nodes, address, tmp_path)
    assert answers in ([1, 1, 1], [2, 2, 2])
    for name, nodes in {"all": 2, "last": 1}.items():
        assert requests(hub, "GET", f"/api/models/someone/{name}").total() == 1
        for method, count in {"HEAD": nodes + 1, "GET": nodes}.items():  # a retry probes again
            assert list(requests(hub, method, f"{name}/resolve/").values()) == [count]


def from_pretrained_on_two_nodes(address, root):
    os.environ["HF_ENDPOINT"], os.environ["DISABLE_SAFETENSORS_CONVERSION"] = address, "1"
    use_hub(address, root / f"node{dist.get_rank() // 2}")
    from transformers import AutoModel

    shardinit.materialize(model := shardinit.defer(AutoModel.from_pretrained, "someone/tiny"))
    with pytest.raises(RecordingError, match="throttling"):
        shardinit.defer(AutoModel.from_pretrained, "someone/throttled")
    with pytest.raises(OSError, match="gated"):
        shardinit.defer(AutoModel.from_pretrained, "someone/gated")
    return shardinit.fingerprint(model)


@pytest.mark.integration
def test_from_pretrained_asks_once_for_all_ranks(tmp_path):
    transformers = needs("transformers")
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "vocab_size": 8, "n_positions": 4}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes))
    model.save_pretrained(tmp_path / "saved", max_shard_size=600)
    files = {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    hub = Hub({"someone/tiny": files, "someone/gated": files})
    with answering(refusing_once(hub)) as address:
        prints = run_ranks(3, from_pretrained_on_two_nodes, address, tmp_path)
    assert set(prints) == {shardinit.fingerprint(model)}
    assert list(requests(hub, "GET", "/api/models/someone/tiny").values()) == [1, 1]  # and its tree
    assert list(requests(hub, "GET", "tiny/resolve/").values()) == [2] * len(files)
