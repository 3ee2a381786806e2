"""The readers, on files that the formats' own libraries wrote."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardinit import CheckpointError
from shardinit.formats import is_hub_name, open_checkpoint
from tests.support.bits import same_bits
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone, run_ranks

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
TENSORS = {
    "a.weight": torch.arange(7 * 5 * 3, dtype=torch.float32).view(7, 5, 3) / 7,
    "a.bias": torch.arange(2).bfloat16(),
    "b.steps": torch.tensor(12),
    "b.mask": torch.arange(12).view(3, 4) % 3 == 0,
}


def save_on_ranks(folder):
    mesh = init_device_mesh("cpu", (3,))
    state = {
        key: distribute_tensor(value, mesh, [Shard(value.ndim // 2)]) if value.ndim else value
        for key, value in TENSORS.items()
    }
    dcp.save(state | {"not a tensor": {"epoch": 3}}, checkpoint_id=folder)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    homes = {key: FIRST if key.startswith("a.") else SECOND for key in TENSORS}
    for name in ("single", "indexed", "unindexed"):
        (root / name).mkdir()
    save_file(TENSORS, root / "single/model.safetensors")
    for name in (FIRST, SECOND):
        save_file({k: v for k, v in TENSORS.items() if homes[k] == name}, root / "indexed" / name)
        shutil.copy(root / "indexed" / name, root / "unindexed")
    (root / "indexed" / INDEX).write_text(json.dumps({"weight_map": homes}))
    run_ranks(3, save_on_ranks, root / "dcp")
    return root


@pytest.fixture
def root(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copy")


def read(saved, dtype=None):
    out = torch.empty(saved.shape, dtype=dtype or saved.dtype)
    saved.read_(out, (0,) * out.ndim)
    return out


def assert_holds_everything(path):
    tensors = open_checkpoint(path).tensors
    assert tensors.keys() == TENSORS.keys()
    assert all(same_bits(read(tensors[key]), TENSORS[key]) for key in TENSORS)


@pytest.mark.parametrize(
    "name",
    ["single", "single/model.safetensors", "indexed", f"indexed/{INDEX}", "unindexed", "dcp"],
)
def test_every_form_gives_the_tensors_and_their_windows(root, name):
    assert_holds_everything(str(root / name))
    out = torch.empty(2, 3, 4, dtype=torch.bfloat16).permute(2, 1, 0)
    open_checkpoint(root / name).tensors["a.weight"].read_(out, (2, 1, 1))
    assert same_bits(out, TENSORS["a.weight"][2:6, 1:4, 1:3].bfloat16())


def test_links_out_of_the_folder_are_followed_as_in_the_hubs_cache(root):
    (root / "indexed" / FIRST).unlink()
    (root / "indexed" / FIRST).symlink_to(f"../unindexed/{FIRST}")
    assert_holds_everything(root / "indexed")


def test_files_beside_the_weights_do_not_count(root):
    for folder in ("single", "indexed"):
        save_file({"a.bias": torch.ones(9)}, root / folder / "consolidated.safetensors")
    (root / "unindexed" / f"._{FIRST}").write_text("left by macOS")
    shutil.copy(root / "indexed" / INDEX, root / "single")
    for folder in ("single", "indexed", "unindexed"):
        assert_holds_everything(root / folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_of_any_name_saved_by_a_windows_editor(root, encoding):
    index = root / "indexed" / INDEX
    index.with_name("diffusion.safetensors.index.json").write_text(index.read_text(), encoding)
    index.unlink()
    assert_holds_everything(root / "indexed")


def shorten(path, by=1):
    os.truncate(path, path.stat().st_size - by)


def point_at(name):
    return lambda path: path.write_text(path.read_text().replace(FIRST, name))


DAMAGE = {
    "short file": (f"indexed/{SECOND}", shorten, f"{SECOND} is truncated"),
    "empty file": ("single/model.safetensors", lambda p: p.write_bytes(b""), "is truncated"),
    "git lfs": ("single/model.safetensors", lambda p: p.write_text("version https" * 9), "git lfs"),
    "lost file": (f"indexed/{FIRST}", os.unlink, f"'{FIRST}', which is missing"),
    "lost, no index": (f"unindexed/{FIRST}", os.unlink, "has 1 of the 2 files"),
    "parent": (f"indexed/{INDEX}", point_at(f"../unindexed/{FIRST}"), "outside its folder"),
    "absolute": (f"indexed/{INDEX}", point_at(f"/nowhere/{FIRST}"), "outside its folder"),
    "wrong file": (f"indexed/{INDEX}", point_at(SECOND), "their files do not hold: a.weight"),
    "short index": (f"indexed/{INDEX}", shorten, "not valid JSON"),
    "other JSON": (f"indexed/{INDEX}", lambda p: p.write_text("[]"), "weight_map"),
    "key twice": ("unindexed/x.safetensors", lambda p: save_file(TENSORS, p), "both hold"),
    "short chunk": ("dcp/__1_0.distcp", shorten, "__1_0.distcp is truncated"),
    "lost chunk": ("dcp/__2_0.distcp", os.unlink, "'__2_0.distcp', which is missing"),
    "short metadata": ("dcp/.metadata", lambda p: shorten(p, 100), ".metadata is truncated"),
    "lost metadata": ("dcp/.metadata", os.unlink, "is not complete"),
    "nothing": ("single/model.safetensors", os.unlink, "holds no checkpoint"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_found_on_opening(root, kind):
    name, damage, message = DAMAGE[kind]
    damage(root / name)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint((root / name).parent)


def test_paths_that_are_no_checkpoint(root):
    torch.save(3, root / "single/weights.pt")
    for path, message in [
        (root / "single/weights.pt", "not a state dict"),
        (str(root / "absent"), "does not exist"),
        (root, "one of its folders: dcp, indexed"),
        ("", "empty string"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(path)
    with pytest.raises(TypeError, match="path or a hub name, not dict"):
        open_checkpoint(TENSORS)


def test_a_mistyped_path_is_not_sent_to_the_hub(root, monkeypatch):
    monkeypatch.chdir(root)
    assert all(map(is_hub_name, ["gpt2", "openai-community/gpt2", "Qwen/Qwen2.5-0.5B"]))
    paths = ["dcp", "dcp/step-1", "./a", "/a/b", "a/b/c", "~/a", "a.safetensors", "a/config.json"]
    assert not any(map(is_hub_name, paths))


def growth_while_reading(path, shape):
    saved, out = open_checkpoint(path).tensors["table"], torch.ones(shape, dtype=torch.bfloat16)
    saved.read_(out[:1], (0, 0))
    with peak_growth() as growth:
        saved.read_(out, (0, 0))
    assert out.min() == out.max() == 3
    return growth.bytes


@pytest.mark.parametrize("columns", [1024, 16])
def test_safetensors_take_at_most_64_mib(tmp_path, columns):
    save_file({"table": torch.full((2**16, 1024), 3.0)}, tmp_path / "256MiB.safetensors")
    assert run_alone(growth_while_reading, tmp_path, (2**16, columns)) <= 64 * MiB
    (tmp_path / "256MiB.safetensors").unlink()


def save_table(folder):
    table = torch.full((2**15, 1024), 3.0)
    table = distribute_tensor(table, init_device_mesh("cpu", (2,)), [Shard(0)], src_data_rank=None)
    dcp.save({"table": table}, checkpoint_id=folder)


def test_torchs_format_takes_at_most_64_mib(tmp_path):
    run_ranks(2, save_table, tmp_path / "dcp")
    assert run_alone(growth_while_reading, tmp_path / "dcp", (2**15, 1024)) <= 64 * MiB
    shutil.rmtree(tmp_path / "dcp")
