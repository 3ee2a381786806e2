"""Every way in which `torch.distributed.checkpoint` saves, from real ranks."""

import os
import pickle
import shutil
from pprint import pformat

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.checkpoint_utils import Rot13Example

import shardinit
from shardinit import CheckpointError
from shardinit.formats import open_checkpoint
from tests.formats.test_pickles import Remover
from tests.support.bits import same_bits
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

TENSORS = {
    "rows": (torch.arange(7 * 5.0).view(7, 5), Shard(0)),
    "columns": (torch.arange(4 * 8).view(4, 8).bfloat16(), Shard(1)),
    "fewer rows than ranks": (torch.arange(2 * 3).view(2, 3), Shard(0)),
    "replicated": (torch.arange(6.0).view(2, 3), Replicate()),
}
WAYS = ("threads", "safetensors", "no collectives", "hugging face")


def save_every_way(root):
    mesh = init_device_mesh("cpu", (3,))
    state = {key: distribute_tensor(value, mesh, [how]) for key, (value, how) in TENSORS.items()}
    state["steps"] = torch.tensor(7)
    with_object = state | {"epoch": 3}
    dcp.save(with_object, storage_writer=dcp.FileSystemWriter(root / "threads", thread_count=2))
    safe = dcp.FileSystemWriter(
        root / "safetensors", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(with_object, storage_writer=safe)
    dcp.save(with_object, checkpoint_id=root / "no collectives", use_collectives=False)
    files = {key: 1 + number % 2 for number, key in enumerate(state)}
    writer = dcp.HuggingFaceStorageWriter(str(root / "hugging face"), files, save_distributed=True)
    dcp.save(state, storage_writer=writer)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    run_ranks(3, save_every_way, root := tmp_path_factory.mktemp("saves"))
    return root


@pytest.mark.parametrize("way", [*WAYS, "no collectives/__1.metadata", "threads/.metadata"])
def test_the_parts_make_the_tensors_and_their_windows(root, way):
    tensors = pickle.loads(pickle.dumps(open_checkpoint(root / way).tensors))
    assert tensors.keys() == {*TENSORS, "steps"}
    assert tensors["steps"].read() == 7
    for key, (value, _) in TENSORS.items():
        assert same_bits(tensors[key].read(), value), key
        tensors[key].read_(out := torch.empty(value[1:, 1:].shape), (1, 1))
        assert torch.equal(out, value[1:, 1:].float()), key


@pytest.mark.parametrize(
    ("way", "lost"), [("no collectives", "__1.metadata"), ("hugging face", "shard-00002-*")]
)
def test_a_rank_whose_files_are_lost_is_noticed(root, tmp_path, way, lost):
    folder = shutil.copytree(root / way, tmp_path / "copy", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(CheckpointError, match="only a part of 'rows'"):
        open_checkpoint(folder).tensors["rows"].read()


def test_parts_of_two_saves_are_noticed(root, tmp_path):
    folder = shutil.copytree(root / "hugging face", tmp_path / "copy")
    name = "model-00001-of-00002.safetensors"
    shutil.copy(folder / f"shard-00002-{name}", folder / f"shard-00004-{name}")
    with pytest.raises(CheckpointError, match="from two saves"):
        open_checkpoint(folder)


def test_a_transformed_part_is_read_whole(tmp_path, monkeypatch):
    from torch.distributed.checkpoint import filesystem

    rows = TENSORS["rows"][0]
    writer = dcp.FileSystemWriter(tmp_path, _extensions=[Rot13Example()])
    dcp.save({"rows": rows}, storage_writer=writer, no_dist=True)
    saved = open_checkpoint(tmp_path).tensors["rows"]
    with pytest.raises(CheckpointError, match=r"Cannot read 'rows'.*rot13"):
        saved.read()
    (registry := filesystem.ExtensionRegistry()).register(Rot13Example)
    monkeypatch.setattr(filesystem, "ExtensionRegistry", lambda: registry)  # it knows only zstd
    saved.read_(out := torch.empty(2, 2), (3, 1))
    assert torch.equal(out, rows[3:5, 1:3])


def test_no_code_in_the_metadata_runs(root, tmp_path):
    folder = shutil.copytree(root / "threads", tmp_path / "copy")
    metadata = dcp.FileSystemReader(folder).read_metadata()
    (witness := tmp_path / "witness").touch()
    metadata.planner_data = Remover(os.fspath(witness))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert same_bits(open_checkpoint(folder).tensors["rows"].read(), TENSORS["rows"][0])
    assert witness.exists()


class Stateful(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


EXTRA = {
    "number": 3.5,
    "flat": {"gain": 3.5, "with.dot": None, "sizes": [1, 2]},
    "nested": {"a": {"scale": torch.arange(3.0)}, "list": [torch.ones(2), {"n": 1}, 4]},
}


@pytest.mark.parametrize("kind", EXTRA)
@pytest.mark.parametrize("name", ["folder", "a.pt"])
def test_extra_state_comes_back_as_it_was(tmp_path, name, kind):
    def build():
        return nn.Sequential(Stateful(2, 2))

    source, path = build(), tmp_path / name
    source[0].extra = EXTRA[kind]
    if name == "folder":
        dcp.save({"model": source.state_dict()}, checkpoint_id=path, no_dist=True)
    else:
        torch.save({"model": source.state_dict()}, path)
    report = shardinit.materialize(
        model := shardinit.defer(build), checkpoint=path, key_map={"model.": ""}
    )
    assert pformat(model[0].extra) == pformat(EXTRA[kind])
    assert not report.unused
