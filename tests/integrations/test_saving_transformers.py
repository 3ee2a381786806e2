"""`save` writes what `save_pretrained` writes, and `from_pretrained` opens it bit for bit."""

import copy
import json
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit
from shardinit import CheckpointError
from shardinit.saving import writer
from tests.integrations.test_transformers import (
    ARCHITECTURES,
    TOKENS,
    llava,
    mixtral,
    register_odd_layout,
)
from tests.integrations.test_transformers import llama as untied_llama
from tests.saving.test_saving import Counting
from tests.support.bits import bytes_of, model_bytes
from tests.support.models import llama, shard_llama
from tests.support.ranks import run_alone, run_ranks
from tests.zoo.models import constructor


def opened_files(folder):
    """Each file by its path: tensors as their shapes, dtypes and bytes, and JSON as its value."""
    files = {}
    for path in folder.rglob("*.*"):
        if path.suffix == ".safetensors":
            tensors = load_file(path).items()
            files[path.relative_to(folder)] = {
                k: (t.shape, t.dtype, bytes_of(t)) for k, t in tensors
            }
        elif path.suffix == ".json":
            files[path.relative_to(folder)] = json.loads(path.read_text())
    return files


def check_like_save_pretrained(model, folder):
    config = copy.deepcopy(model.config)
    shardinit.save(model, folder / "ours")
    assert model.config == config
    model.save_pretrained(folder / "theirs")
    assert opened_files(folder / "ours") == opened_files(folder / "theirs")


@pytest.mark.parametrize("build", [llama, mixtral, llava, *ARCHITECTURES, "t5", "bert"])
def test_the_files_are_those_of_save_pretrained(tmp_path, build):
    model = (constructor(build) if isinstance(build, str) else build)()
    check_like_save_pretrained(model.to(torch.bfloat16), tmp_path)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_loaded_model_keeps_the_layout_that_it_came_in(tmp_path, is_fused):
    model = mixtral(2)
    model.generation_config.max_new_tokens = 9
    model.save_pretrained(tmp_path / "base")
    if is_fused:
        save_file(model.state_dict(), tmp_path / "base/model.safetensors")
    deferred = shardinit.defer(type(model).from_pretrained, tmp_path / "base")
    shardinit.materialize(deferred)
    shardinit.save(deferred, tmp_path / "ours")
    type(model).from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "theirs")
    assert opened_files(tmp_path / "ours") == opened_files(tmp_path / "theirs")
    keys = load_file(tmp_path / "ours/model.safetensors")
    assert any("gate_up_proj" in key for key in keys) == is_fused


def test_extra_state_keeps_its_name_where_the_weights_are_renamed(tmp_path):
    def build():
        model = llava()
        inner = model.model.multi_modal_projector
        inner.linear_1 = Counting(inner.linear_1.in_features, inner.linear_1.out_features)
        return model

    model = build()
    model.model.multi_modal_projector.linear_1.calls = {"calls": 3}
    shardinit.save(model, tmp_path)
    shardinit.materialize(again := shardinit.defer(build), checkpoint=tmp_path)
    assert again.model.multi_modal_projector.linear_1.calls == {"calls": 3}
    assert model_bytes(type(model).from_pretrained(tmp_path)) == model_bytes(model)


REMOTE_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def save_remote_code(folder):
    (folder / "own.py").write_text(REMOTE_CODE)
    sys.path.insert(0, str(folder))
    import own

    own.OwnConfig.register_for_auto_class()
    own.OwnModel.register_for_auto_class("AutoModelForCausalLM")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    check_like_save_pretrained(
        own.OwnModel(own.OwnConfig(vocab_size=9, num_hidden_layers=1, **sizes)), folder
    )


def test_a_models_own_code_goes_with_it(tmp_path):
    run_alone(save_remote_code, tmp_path)
    assert (tmp_path / "ours/own.py").read_text() == REMOTE_CODE


def test_an_adapter_left_in_the_folder_is_refused_since_it_would_be_applied(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"holds adapter_config\.json"):
        shardinit.save(llama(), tmp_path, force=True)


def tensor_parallel(model, mesh):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    return model


def train_and_save(root):
    writer._EXCHANGED_CHUNK_BYTES = 8192
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layers = "model.layers.{*}"
    experts = {"expert_parallel_size": 2, "moe_modules": f"{layers}.mlp.experts"}
    cases = {
        "fsdp": (llama, lambda m: shardinit.shard(m, {"recompute_modules": layers})),
        "hsdp": (llama, lambda m: shardinit.shard(m, {"sharding_size": 2})),
        "experts": (lambda: mixtral(4), lambda m: shardinit.shard(m, experts)),
        "tp": (llama, lambda m: shard_llama(tensor_parallel(m, grid["tp"]), mesh=grid["dp"])),
        "converted": (untied_llama, lambda m: register_odd_layout() or shardinit.shard(m)),
    }
    for number, (name, (build, shard)) in enumerate(cases.items()):
        model = shard(shardinit.defer(build))
        shardinit.materialize(model, seed=0)
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1, foreach=False).step()
        shardinit.save(model, root / name, max_file_mb=0.015)
        expected = {
            key.replace("_checkpoint_wrapped_module.", ""): value
            for key, value in model_bytes(model).items()
        }
        if dist.get_rank() == number % 4:
            opened, info = transformers.AutoModelForCausalLM.from_pretrained(
                root / name, output_loading_info=True
            )
            assert not any(info.values()), name
            assert model_bytes(opened) == expected, name
            assert opened.config.architectures == [type(opened).__name__]


def test_a_trained_model_opens_bit_for_bit_from_every_layout(tmp_path):
    run_ranks(4, train_and_save, tmp_path)
    index = json.loads((tmp_path / "experts/model.safetensors.index.json").read_text())
    assert "model.layers.1.block_sparse_moe.experts.3.w2.weight" in index["weight_map"]
    assert len(set(index["weight_map"].values())) > 2
