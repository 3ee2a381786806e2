"""A saved folder reopens as the model, or `save` keeps the state dict and says what to do."""

import json
import os
import re

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from transformers import AutoModelForCausalLM as Auto

import shardinit
from shardinit import CheckpointError
from shardinit.exchange import Exchange, catalog_of, replicas
from shardinit.layout import layout_of
from shardinit.ranks import Ranks
from shardinit.saving import library_folders_or_state_dict
from tests.support.bits import model_bytes
from tests.support.ranks import run_ranks
from tests.zoo.models import constructor

TOKENS = torch.tensor([[1, 7, 3, 9, 4, 2]])
SIZES = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 40, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def qwen(cls=transformers.Qwen2ForCausalLM, **options):
    """Its last two layers attend to a window."""
    torch.manual_seed(0)
    window = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 2}
    return cls(transformers.Qwen2Config(**SIZES, **HEADS, **window, **options)).eval()


def logits(model):
    return model.eval()(input_ids=TOKENS, use_cache=False).logits


def first_layers(model):
    model.model.layers = model.model.layers[:3]


def first_layers_and_depth(model):
    first_layers(model)
    model.config.num_hidden_layers = 3


def narrower(model):
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.gate_proj, mlp.up_proj = (nn.Linear(16, 8, bias=False) for _ in range(2))
        mlp.down_proj = nn.Linear(8, 16, bias=False)


def untied(model):
    model.config.tie_word_embeddings = True


def unused_setting(model):
    model.generation_config.temperature = 0.5  # without do_sample, which save_pretrained refuses


@pytest.mark.parametrize(
    "edit", [first_layers, first_layers_and_depth, narrower, untied, unused_setting]
)
def test_the_saved_config_follows_the_model(tmp_path, edit):
    edit(model := qwen())
    config, generator = model.config.to_dict(), torch.get_rng_state()
    shardinit.save(model, tmp_path)
    assert model.config.to_dict() == config
    assert torch.equal(torch.get_rng_state(), generator)
    assert model_bytes(opened := Auto.from_pretrained(tmp_path)) == model_bytes(model)
    assert torch.equal(logits(opened), logits(model))


def test_a_new_classifier_and_a_constructors_flag_are_not_refused(tmp_path):
    model = qwen(transformers.Qwen2ForSequenceClassification)
    model.score = nn.Linear(16, 5, bias=False)
    shardinit.save(model, tmp_path / "head")
    assert model_bytes(type(model).from_pretrained(tmp_path / "head")) == model_bytes(model)
    config = transformers.BertConfig(**SIZES, num_attention_heads=2)
    shardinit.save(bert := transformers.BertModel(config, add_pooling_layer=False), tmp_path / "b")
    opened = type(bert).from_pretrained(tmp_path / "b", add_pooling_layer=False)
    assert model_bytes(opened) == model_bytes(bert)


def refusal(model, folder, match, **options):
    """The message, and the subfolder that it names."""
    with pytest.raises(CheckpointError, match=match) as raised:
        shardinit.save(model, folder, **options)
    return str(raised.value), re.search(r"load\(model, '(.*)'\)", str(raised.value))[1]


def assert_loads(build, folder, model):
    shardinit.materialize(again := shardinit.load(shardinit.defer(build), folder))
    assert model_bytes(again) == model_bytes(model)


def test_a_cut_that_changes_what_layers_do_is_refused_with_the_fields_to_set(tmp_path):
    model = qwen()
    model.model.layers = model.model.layers[2:]
    message, _ = refusal(model, tmp_path, r"layers\.0\.self_attn\..*config.num_hidden_layers = 2")
    assert os.listdir(tmp_path) == ["rescued-state-dict-1"]
    exec(re.search(r"run: (.*)\. To write", message)[1], {"model": model})
    shardinit.save(model, tmp_path)
    assert model_bytes(Auto.from_pretrained(tmp_path)) == model_bytes(model)


def with_value_head():
    model = constructor("mixtral")()
    model.value_head = nn.Linear(2, 1)
    return model


@pytest.mark.parametrize("max_file_mb", [5000, 0.1])
def test_a_refusal_keeps_the_state_dict_and_no_config(tmp_path, max_file_mb):
    model = with_value_head()
    _, first = refusal(model, tmp_path, "no place for value_head", max_file_mb=max_file_mb)
    _, second = refusal(model, tmp_path, "as_state_dict=True")
    assert first != second
    shardinit.save(model, tmp_path, as_state_dict=True)
    for folder in (first, tmp_path):
        assert "config.json" not in os.listdir(folder)
        assert_loads(with_value_head, folder, model)
        assert shardinit.formats.open_checkpoint(folder).is_state_dict


def test_a_state_dict_is_not_written_beside_the_config_of_another_model(tmp_path):
    shardinit.save(qwen(), tmp_path)
    model = with_value_head()
    refusal(model, tmp_path, "holds config.json", as_state_dict=True, force=True)
    assert torch.equal(logits(Auto.from_pretrained(tmp_path)), logits(qwen()))
    (tmp_path / "config.json").unlink()
    shardinit.save(model, tmp_path, as_state_dict=True, force=True)
    assert_loads(with_value_head, tmp_path, model)


def test_other_refusals_keep_the_state_dict_too(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    _, kept = refusal(model := qwen(), tmp_path, "holds adapter_config", force=True)
    assert_loads(qwen, kept, model)
    model.config.max_length = 9
    refusal(model, tmp_path / "invalid", "should go into `model.generation_config`")
    model = qwen()
    model.model.layers[1].mlp.up_proj = nn.Linear(16, 12, bias=False)
    refusal(model, tmp_path / "uneven", "size 24, now 12, such as .*intermediate_size")


def test_the_lenient_choice_is_the_librarys_folder_or_else_the_state_dict():
    for model, files in [(qwen(), 2), (with_value_head(), 0)]:
        tied = Exchange(catalog_of(model, Ranks(), frozenset([0])), Ranks()).tied_tensors()
        (folder,) = library_folders_or_state_dict([model], tied, Ranks())
        assert len(folder.small_files) == files


@pytest.mark.parametrize(
    ("kind", "dtype"), [("deepseek_v3", torch.bfloat16), ("t5", torch.float16)]
)
def test_dtype_gives_what_from_pretrained_gives_in_that_dtype(tmp_path, kind, dtype):
    model = constructor(kind)()
    before = model_bytes(model)
    shardinit.save(model, tmp_path / "ours", dtype=dtype)
    assert model_bytes(model) == before
    model.save_pretrained(tmp_path / "theirs")
    expected = type(model).from_pretrained(tmp_path / "theirs", dtype=dtype)
    assert model_bytes(type(model).from_pretrained(tmp_path / "ours")) == model_bytes(expected)
    saved = load_file(tmp_path / "ours/model.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {dtype, torch.float32}


def test_dtype_casts_only_floating_point_tensors(tmp_path):
    shardinit.save(nn.BatchNorm1d(2), tmp_path, dtype=torch.bfloat16)
    dtypes = [tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()]
    assert sorted(dtypes, key=str) == [torch.bfloat16] * 4 + [torch.int64]


@pytest.mark.parametrize("way", ["from_pretrained", "load", "live load", "checkpoint"])
def test_the_generation_config_of_a_loaded_folder_is_kept(tmp_path, way):
    published = qwen()
    published.generation_config = transformers.GenerationConfig(eos_token_id=[2, 11], max_length=7)
    published.save_pretrained(base := tmp_path / "base")
    if way == "from_pretrained":
        model = shardinit.defer(Auto.from_pretrained, base)
    else:
        model = qwen() if way == "live load" else shardinit.defer(qwen)
    model.generation_config.max_length = 9
    if way.endswith("load"):
        shardinit.load(model, base)
    if way != "live load":
        shardinit.materialize(model, checkpoint=base if way == "checkpoint" else None)
    shardinit.save(model, tmp_path / "out")
    kept = Auto.from_pretrained(tmp_path / "out").generation_config
    assert (kept.eos_token_id, kept.max_length) == ([2, 11], 9)


def test_a_broken_generation_config_is_named_and_the_weights_load_alone(tmp_path):
    qwen().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*path of the weights"):
        shardinit.load(qwen(), tmp_path)
    assert_loads(qwen, tmp_path / "model.safetensors", qwen())


def stage(model, *layers):
    """`model` cut down to these layers, under their own names."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    inner.model.layers = nn.ModuleDict({str(i): inner.model.layers[i] for i in layers})
    if 0 not in layers:
        inner.model.embed_tokens = None
    if 3 not in layers:
        inner.model.norm = inner.lm_head = None
    return model


def holding(tensor):
    return nn.ParameterDict({"table": nn.Parameter(tensor)})


def save_stages_and_replicas(root):
    rank, line = dist.get_rank(), init_device_mesh("cpu", (2,))
    shardinit.save([stage(qwen(), rank), stage(qwen(), rank + 2)], root / "stages")
    tied = [stage(qwen(tie_word_embeddings=True), each) for each in (rank, rank + 2)]
    shardinit.save(tied, root / "tied", dtype=torch.bfloat16)
    refusal([stage(qwen(), 3 * rank)], root / "gap", r"also builds model\.layers\.1")

    table = torch.randn(300, 700, generator=torch.Generator().manual_seed(0))
    sharded = holding(distribute_tensor(table, line, [Shard(1)]))
    for drift in (0.008, 0.012):
        mine = table.clone()
        mine[5] += rank * drift * table.norm() / 700**0.5
        copies = {
            "plain": holding(mine),
            "replicated": holding(DTensor.from_local(mine, line, [Replicate()])),
            "in another layout": [sharded, holding(mine)],
        }
        for name, model in copies.items():
            if drift < 0.01:
                shardinit.save(model, folder := root / name)
            else:
                _, folder = refusal(model, root / name, "table .other values on ranks 0 and 1")
            assert torch.equal(load_file(f"{folder}/model.safetensors")["table"], table)


def test_stages_make_one_model_and_replicas_are_compared_whole(tmp_path):
    run_ranks(2, save_stages_and_replicas, tmp_path)
    assert model_bytes(Auto.from_pretrained(tmp_path / "stages")) == model_bytes(qwen())
    opened = Auto.from_pretrained(tmp_path / "tied")
    assert opened.lm_head.weight is opened.model.embed_tokens.weight
    assert torch.equal(
        opened.lm_head.weight, qwen(tie_word_embeddings=True).lm_head.weight.bfloat16()
    )
    assert json.loads((tmp_path / "tied/config.json").read_text())["dtype"] == "bfloat16"


def test_stages_that_number_their_layers_alike_are_refused(tmp_path):
    refusal([nn.Sequential(nn.Linear(4, 4)) for _ in range(2)], tmp_path, r"0\.weight \(other")


@pytest.mark.parametrize("shape", [(), (5000,), (2000, 3), (40, 1500), (30, 20, 3, 3)])
def test_a_sketch_keeps_the_norm_of_any_pattern(shape):
    column = torch.zeros(shape)
    column.view(-1)[:: (shape or [1])[-1]] = 1
    for tensor in (torch.ones(shape), column):
        sketch = replicas._sketch(layout_of(tensor).pieces)[: replicas._SUMS]
        assert sketch.norm().item() == pytest.approx(tensor.norm().item(), rel=0.15)


def test_a_folder_that_is_not_empty_costs_no_run(tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "train.log").touch()
    _, kept = refusal(model := nn.Linear(2, 2), folder, "not empty")
    assert kept == str(folder / "rescued-state-dict-1")
    shardinit.save(nn.Linear(2, 2), folder, force=True)
    before = sorted(os.listdir(folder))
    _, beside = refusal(model, folder, "not empty")
    assert sorted(os.listdir(folder)) == before
    for each in (kept, beside):
        assert_loads(lambda: nn.Linear(2, 2), each, model)


@pytest.mark.parametrize("odd", [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex128)])
def test_a_tensor_that_safetensors_cannot_hold_does_not_cost_the_others(tmp_path, odd):
    (model := nn.Linear(2, 2)).register_buffer("odd", odd)
    _, kept = refusal(model, tmp_path, r"(?s)(odd is .*sparse|dtypes of odd).*It lacks odd")
    assert torch.equal(shardinit.load(nn.Linear(2, 2), kept).weight, model.weight)


def test_dtype_on_a_class_that_its_config_cannot_build_costs_no_run(tmp_path):
    class Headed(transformers.Qwen2ForCausalLM):
        def __init__(self, config, classes=None):
            super().__init__(config)
            self.head = nn.Linear(2, classes)

    model = Headed(qwen().config, 3)
    refusal(model, tmp_path, "Leave dtype out", dtype=torch.bfloat16, as_state_dict=True)
    shardinit.save(model, tmp_path, as_state_dict=True)


def test_an_export_follows_a_cut_and_keeps_stop_tokens(tmp_path):
    first_layers(model := qwen())
    model.generation_config.eos_token_id = [2, 11]
    shardinit.saving.export(model, tmp_path, seed=0)
    assert model_bytes(opened := Auto.from_pretrained(tmp_path)) == model_bytes(model)
    assert opened.generation_config.eos_token_id == [2, 11]
