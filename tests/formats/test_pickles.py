"""Files of `torch.save`, beside `torch.load`."""

import argparse
import json
import os
import pickle
import zipfile
from collections import OrderedDict

import pytest
import torch
from torch import nn

import shardinit
from shardinit import CheckpointError
from shardinit.formats import open_checkpoint, open_pickle
from shardinit.sources import LazyTensor
from tests.support.bits import same_bits

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before torch 1.6"])


def views():
    base = torch.randn(6, 8, 10)
    return {
        "base": base,
        "tied": base.detach(),
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::3, 2:7],
        "expanded": base[0, :, :1].expand(3, 8, 5),
        "overlapping": base.view(-1)[3:50].unfold(0, 9, 2),
        "scalar": base[2, 3, 4],
        "empty": torch.empty(0, 4),
        "flags": torch.rand(5) < 0.5,
        "parameter": nn.Parameter(torch.randn(3, 3).bfloat16()),
    }


@both_formats
def test_views_of_one_storage_and_their_windows(tmp_path, is_zip):
    torch.save(state := views(), tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    tensors = pickle.loads(pickle.dumps(open_checkpoint(tmp_path / "a.pt").tensors))
    assert list(tensors) == list(state)
    for key, saved in tensors.items():
        assert saved.key == key
        assert same_bits(saved.read(), state[key].detach()), key
        expected = state[key].detach()[(slice(1, None),) * len(saved.shape)].double()
        saved.read_(out := torch.empty(expected.shape).double(), (1,) * out.ndim)
        assert torch.equal(out, expected), key


@both_formats
def test_any_nesting_comes_back_with_saved_tensors(tmp_path, is_zip):
    model = nn.BatchNorm1d(2).state_dict()
    content = {"model": model, "more": [(views(), "text")], 3: None}
    torch.save(content, tmp_path / "a.ckpt", _use_new_zipfile_serialization=is_zip)
    opened = open_pickle(tmp_path / "a.ckpt")
    assert type(opened["model"]) is OrderedDict
    assert opened["model"]._metadata == model._metadata
    ((inner, text),) = opened["more"]
    assert (text, opened[3], inner["sliced"].key) == ("text", None, "more.0.0.sliced")
    assert all(isinstance(saved, LazyTensor) for saved in inner.values())
    assert inner["base"] is inner["tied"] is not inner["permuted"]
    kinds = open_pickle(tmp_path / "a.ckpt", lambda saved, like: (type(like), like.requires_grad))
    assert kinds["more"][0][0]["parameter"] == (nn.Parameter, True)
    assert "model.running_var" in open_checkpoint(tmp_path / "a.ckpt").tensors


class Remover:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.remove, (self.path,)


@both_formats
def test_no_code_runs(tmp_path, is_zip):
    (witness := tmp_path / "witness").touch()
    torch.save([Remover(str(witness))], tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(CheckpointError, match="weights_only=True"):
        open_checkpoint(tmp_path / "a.pt")
    assert witness.exists()


def test_a_class_is_named_and_can_be_allowed(tmp_path):
    torch.save({"args": argparse.Namespace(mean=torch.ones(2))}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"add_safe_globals\(\[argparse.Namespace\]\)"):
        open_pickle(tmp_path / "a.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert open_pickle(tmp_path / "a.pt")["args"].mean.read().tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore")
def test_odd_tensors_matter_only_if_they_are_wanted(tmp_path):
    odd = {
        "sparse": torch.eye(2).to_sparse(),
        "quantised": torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8),
        "meta": torch.eye(2, device="meta"),
        "conjugate": torch.eye(2, dtype=torch.complex64).conj(),
    }
    fine = {"weight": torch.eye(2), "float8": torch.eye(2).to(torch.float8_e4m3fn)}
    torch.save(odd | fine, tmp_path / "a.pt")
    tensors = open_checkpoint(tmp_path / "a.pt").tensors
    assert all(same_bits(tensors[key].read(), value) for key, value in fine.items())
    for key in odd:
        with pytest.raises(CheckpointError, match=f"'{key}' (is|was)"):
            tensors[key].read()
    assert torch.load(tmp_path / "a.pt")["sparse"].is_sparse


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_later_pickle_protocol_is_refused_with_advice_that_works(tmp_path):
    torch.save({"x": torch.ones(2)}, path := tmp_path / "a.pt", pickle_protocol=4)
    with pytest.raises(CheckpointError, match=r"torch\.save's defaults"):
        open_checkpoint(path)
    torch.save(torch.load(path, weights_only=False), path)
    assert open_checkpoint(path).tensors["x"].read().tolist() == [1, 1]


def rezipped(path, compression):
    with (
        zipfile.ZipFile(path) as old,
        zipfile.ZipFile(path.with_name("new.pt"), "w", compression) as new,
    ):
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    return path.with_name("new.pt")


def test_a_zip_file_that_another_program_wrote(tmp_path):
    torch.save(state := views(), tmp_path / "a.pt")
    tensors = open_checkpoint(rezipped(tmp_path / "a.pt", zipfile.ZIP_STORED)).tensors
    assert all(same_bits(saved.read(), state[key].detach()) for key, saved in tensors.items())
    with pytest.raises(CheckpointError, match="is compressed"):
        open_checkpoint(path := rezipped(tmp_path / "a.pt", zipfile.ZIP_DEFLATED))
    torch.save(torch.load(path), tmp_path / "again.pt")
    assert same_bits(open_checkpoint(tmp_path / "again.pt").tensors["base"].read(), state["base"])


@both_formats
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.99])
def test_a_truncated_file_is_refused_on_opening(tmp_path, is_zip, kept):
    torch.save(views(), path := tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(CheckpointError, match="is truncated"):
        open_checkpoint(path)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_folder_of_bin_files_fills_a_model(tmp_path, has_index):
    state = nn.Linear(3, 4).state_dict()
    homes = {key: f"pytorch_model-0000{n}-of-00002.bin" for n, key in enumerate(state, start=1)}
    for key, name in homes.items():
        torch.save({key: state[key]}, tmp_path / name)
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    if has_index:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    shardinit.materialize(model := shardinit.defer(nn.Linear, 3, 4), checkpoint=tmp_path)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
