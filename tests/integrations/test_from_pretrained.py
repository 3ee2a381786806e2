"""transformers' `from_pretrained` inside `defer`, against the same code in one process."""

import copy
import json
import os
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM as Causal
from transformers import AutoModelForSeq2SeqLM as Seq2Seq

import shardinit
from shardinit import CheckpointError, RecordingError
from shardinit.integrations.transformers import float32_parameters, internals
from tests.docs.blocks import run_page
from tests.formats.hub import need_from_hub
from tests.integrations.test_transformers import SMALL, llama, mixtral
from tests.support.bits import model_bytes
from tests.support.needs import needs
from tests.support.ranks import run_ranks
from tests.zoo.one_process import assert_as_in_one_process, assert_none_failed, failures, perturbed

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=64, **sizes))


def tied_llama():
    config = transformers.LlamaConfig(**SMALL, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def rewrite(folder, edit, **config):
    path = folder / "model.safetensors"
    state = {key: tensor.clone() for key, tensor in load_file(path).items()}
    edit(state)
    save_file(state, path, {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    torch.manual_seed(1)
    builds = {"llama": llama, "other": llama, "tied": tied_llama, "t5": t5, "own_head": t5}
    for name, build in builds.items():
        perturbed(build()).save_pretrained(root / name)
    perturbed(mixtral()).save_pretrained(root / "mixtral", max_shard_size="20KB")
    perturbed(llama()).half().save_pretrained(root / "llama/inner", variant="fp16")
    rewrite(root / "own_head", lambda state: state.update({"lm_head.weight": torch.randn(64, 16)}))
    rewrite(root / "other", dict, dtype=None)
    transformers.GenerationConfig(max_new_tokens=11).save_pretrained(root / "llama")
    pickled = perturbed(tied_llama())
    pickled.config.save_pretrained(root / "pickled")
    torch.save(pickled.state_dict(), root / "pickled/pytorch_model.bin")
    return root


def resized(folder, **options):
    model = Causal.from_pretrained(folder)
    model.resize_token_embeddings(75, **options)
    return model


def with_teacher(root):
    student = Causal.from_pretrained(root / "llama")
    teacher = copy.deepcopy(student).requires_grad_(False).to(torch.bfloat16)
    student.model.layers = student.model.layers[1:]
    return nn.Sequential(student.train(), teacher)


def upcycled(root):
    dense, sparse = Causal.from_pretrained(root / "llama"), mixtral(experts=3)
    with torch.no_grad():
        for old, new in zip(dense.model.layers, sparse.model.layers, strict=True):
            new.self_attn = old.self_attn
            fused = torch.cat([old.mlp.gate_proj.weight, old.mlp.up_proj.weight])
            new.mlp.experts.gate_up_proj.copy_(fused)
            new.mlp.experts.down_proj = nn.Parameter(torch.stack([old.mlp.down_proj.weight] * 3))
    return sparse


def merged(root):
    first, second = (Causal.from_pretrained(root / name) for name in ("llama", "other"))
    theirs = second.state_dict()
    first.load_state_dict({k: v.lerp(theirs[k], 0.3) for k, v in first.state_dict().items()})
    return first


class Scorer(nn.Module):
    def __init__(self, root):
        super().__init__()
        self.tower = transformers.AutoModel.from_pretrained(root / "llama")
        self.head = nn.Linear(16, 64)


SET_UPS = {
    "experts in several files": lambda root: Causal.from_pretrained(root / "mixtral"),
    "a dtype": lambda root: Causal.from_pretrained(root / "tied", dtype=torch.bfloat16),
    "the weights' dtype": lambda root: Causal.from_pretrained(root / "other"),
    "kept in float32": lambda root: Seq2Seq.from_pretrained(root / "t5", dtype=torch.float16),
    "untied by its file": lambda root: Seq2Seq.from_pretrained(root / "own_head"),
    "pickled and tied": lambda root: Causal.from_pretrained(root / "pickled", dtype=torch.half),
    "subfolder and variant": lambda root: Causal.from_pretrained(
        root / "llama", subfolder="inner", variant="fp16"
    ),
    "a new head": lambda root: transformers.LlamaForTokenClassification.from_pretrained(
        root / "llama", num_labels=50
    ),
    "another size": lambda root: Causal.from_pretrained(
        root / "llama", vocab_size=90, ignore_mismatched_sizes=True
    ),
    "a state dict": lambda root: transformers.LlamaForCausalLM.from_pretrained(
        None,
        config=transformers.LlamaConfig(**SMALL),
        state_dict=load_file(root / "llama/model.safetensors"),
    ),
    "resized": lambda root: resized(root / "llama"),
    "resized and tied": lambda root: resized(root / "tied"),
    "resized by draws": lambda root: resized(root / "llama", mean_resizing=False),
    "in a constructor": Scorer,
    "a teacher": with_teacher,
    "upcycled": upcycled,
    "merged": merged,
}


def check(case, root):
    transformers.logging.disable_progress_bar()
    assert_as_in_one_process(lambda: SET_UPS[case](root), 1e-7 if case == "merged" else 0)


def test_set_up_code_gives_what_it_gives_in_one_process(root):
    assert_none_failed(run_ranks(2, failures, check, list(SET_UPS), root))


def test_new_rows_of_a_large_table_have_the_mean_and_covariance_of_the_old(tmp_path):
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL | {"vocab_size": 70_000})
    )
    with torch.no_grad():
        for table in (model.model.embed_tokens.weight, model.lm_head.weight):
            table.copy_(torch.randn(70_000, 16) @ torch.randn(16, 16) * 1000 + torch.randn(16))
    model.save_pretrained(tmp_path)

    def set_up():
        model = Causal.from_pretrained(tmp_path)
        model.resize_token_embeddings(80_000)
        return model

    shardinit.materialize(ours := shardinit.defer(set_up), seed=0, max_scratch_bytes=2**22)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = ours.get_parameter(name).detach().double().split(70_000)
        assert torch.equal(old, model.get_parameter(name))
        torch.testing.assert_close(new.mean(0), old.mean(0), rtol=0, atol=0.01)
        assert (new.T.cov() * 1e9 - old.T.cov()).norm() < 0.1 * old.T.cov().norm()


def loaded_with_rank_0_alone_told_to_read(folder):
    os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    os.environ["LOCAL_RANK"] = str(torch.distributed.get_rank())
    shardinit.materialize(model := shardinit.defer(Causal.from_pretrained, folder))
    return model_bytes(model)


def test_every_rank_has_all_recipes_whatever_accelerate_has_set(root):
    ranks = run_ranks(2, loaded_with_rank_0_alone_told_to_read, root / "llama")
    assert ranks == [model_bytes(Causal.from_pretrained(root / "llama"))] * 2


def test_the_generation_config_and_the_loading_info_are_transformers_own(root):
    options = {"num_hidden_layers": 3, "output_loading_info": True}
    load = transformers.LlamaForCausalLM.from_pretrained  # a reference taken before the recording
    model, info = shardinit.defer(load, root / "llama", **options)
    assert info == load(root / "llama", **options)[1]
    assert model.generation_config.max_new_tokens == 11
    assert set(shardinit.materialize(model, seed=0).initialized) >= info["missing_keys"]


def test_a_new_head_is_that_of_a_model_from_scratch(root):
    model_class = transformers.LlamaForSequenceClassification
    loaded = shardinit.defer(model_class.from_pretrained, root / "llama")
    fresh = shardinit.defer(model_class, loaded.config)
    for model in (loaded, fresh):
        shardinit.materialize(model, seed=4)
    assert torch.equal(loaded.score.weight, fresh.score.weight)


@pytest.mark.parametrize(
    "option",
    [
        {"device_map": "auto"},
        {"device_map": 0},
        {"tp_plan": "auto"},
        {"gguf_file": "model.gguf"},
        {"quantization_config": transformers.FineGrainedFP8Config()},
    ],
)
def test_what_cannot_be_deferred_is_refused_by_name(option, root):
    load = transformers.LlamaForCausalLM.from_pretrained
    with pytest.raises(RecordingError, match=rf"from_pretrained\({next(iter(option))}=\.\.\.\)"):
        shardinit.defer(load, root / "llama", **option)


def test_quantised_weights_are_refused_by_their_method(tmp_path):
    llama().save_pretrained(tmp_path)
    rewrite(tmp_path, dict, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(RecordingError, match="quantised with gptq"):
        shardinit.defer(Causal.from_pretrained, tmp_path)


def test_an_old_transformers_is_named_and_still_builds_from_scratch(root, monkeypatch):
    monkeypatch.setattr(internals, "OLDEST", "99.0")
    message = rf"99\.0 or newer, and this is {transformers.__version__}"
    with pytest.raises(RecordingError, match=message):
        shardinit.defer(Causal.from_pretrained, root / "llama")
    with pytest.raises(CheckpointError, match=message):
        shardinit.load(model := shardinit.defer(llama), root / "llama")
    assert not shardinit.materialize(model, seed=0).loaded


def test_mixed_precision_keeps_in_float32_what_from_pretrained_does(root):
    model = nn.ModuleDict({"inner": shardinit.defer(t5)})
    for dtype in (torch.float16, torch.bfloat16):
        eager = nn.ModuleDict({"inner": Seq2Seq.from_pretrained(root / "t5", dtype=dtype)})
        kept = [name for name, each in eager.named_parameters() if each.dtype != dtype]
        assert float32_parameters(model, dtype) == kept
        assert bool(kept) == (dtype == torch.float16)


def quantise(folder, block, stated=True):
    """Rewrite the projections as float8, and return what they then stand for."""
    meant = {}

    def edit(state):
        for key in [key for key in state if re.search(r"(proj|w\d)\.weight", key)]:
            weight = state[key]
            scales = torch.rand([-(-size // block) for size in weight.shape]) / 99 + 1e-3
            rows, columns = (torch.arange(size) // block for size in weight.shape)
            each = scales[rows][:, columns]
            state[key] = (weight / each).to(torch.float8_e4m3fn)
            state[f"{key}_scale_inv"], meant[key] = scales, state[key].float() * each

    config = {"quant_method": "fp8", "weight_block_size": [block, block]}
    rewrite(folder, edit, **({"quantization_config": config} if stated else {}))
    return meant


def from_config(folder):
    return Causal.from_config(transformers.AutoConfig.from_pretrained(folder))


def check_float8(folder):
    def eager():
        return Causal.from_pretrained(folder, dtype=torch.bfloat16)

    def fresh():
        config = transformers.AutoConfig.from_pretrained(folder)
        return Causal.from_config(config, dtype=torch.bfloat16).eval()

    assert_as_in_one_process(eager)
    assert_as_in_one_process(lambda: shardinit.load(fresh(), folder), reference=eager)
    assert_as_in_one_process(fresh, reference=eager, checkpoint=folder)


@pytest.mark.integration  # transformers asks for accelerate to dequantise
def test_float8_is_dequantised_as_transformers_does(tmp_path):
    needs("accelerate")
    for build in (llama, mixtral):
        build().save_pretrained(tmp_path / build.__name__)
        quantise(tmp_path / build.__name__, 4)
    assert_none_failed(run_ranks(2, failures, check_float8, sorted(tmp_path.iterdir())))


@pytest.mark.parametrize(("block", "stated"), [(4, False), (8, False), (12, True), (16, True)])
def test_the_last_block_of_float8_may_be_short(block, stated, tmp_path):
    llama().save_pretrained(tmp_path)
    meant = quantise(tmp_path, block, stated)
    model = shardinit.defer(from_config, tmp_path)
    assert shardinit.materialize(model, checkpoint=tmp_path).unused == ()
    assert all(torch.equal(model.get_parameter(key), meant[key]) for key in meant)
    shardinit.materialize(model := shardinit.defer(Causal.from_pretrained, tmp_path))
    assert all(torch.equal(model.get_parameter(key), meant[key]) for key in meant)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("name", "shape", "config"),
    [
        ("weight_scale", lambda rows: (), {"quant_method": "fp8"}),
        ("weight_scale", lambda rows: (rows, 1), None),
        ("weight_scale_inv", lambda rows: (rows,), {"quant_method": "fp8"}),
    ],
)
def test_float8_experts_with_a_scale_for_each_tensor_or_row(name, shape, config, tmp_path):
    model, meant = mixtral(), {}
    for folder in ("float8", "plain"):
        model.save_pretrained(tmp_path / folder)

    def edit(state):
        for key in [key for key in state if re.search(r"(proj|w\d)\.weight", key)]:
            scales = torch.rand(shape(len(state[key]))) / 99 + 1e-3
            state[key] = (state[key] / scales.view(-1, 1)).to(torch.float8_e4m3fn)
            state[key.replace("weight", name)] = scales
            state[key.replace("weight", "input_scale")] = torch.tensor(7.0)
            meant[key] = state[key].float() * scales.view(-1, 1)

    rewrite(tmp_path / "float8", edit, **({"quantization_config": config} if config else {}))
    rewrite(tmp_path / "plain", lambda state: state.update(meant))
    shardinit.materialize(model := shardinit.defer(Causal.from_pretrained, tmp_path / "float8"))
    assert model_bytes(model) == model_bytes(Causal.from_pretrained(tmp_path / "plain"))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_the_experts_of_a_float8_checkpoint_may_be_packed_fp4(dtype, tmp_path):
    steps = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    table, model, meant = torch.cat([steps, -steps]), mixtral(), {}
    for folder in ("fp4", "plain"):
        model.save_pretrained(tmp_path / folder)

    def edit(state):
        for key in [key for key in state if re.search(r"w\d\.weight", key)]:
            rows, columns = state[key].shape
            codes = torch.randint(16, (rows, columns))
            exponents = torch.randint(120, 130, (rows, columns // 4))
            state[key] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(dtype)
            state[key.replace("weight", "scale")] = exponents.byte().view(torch.float8_e8m0fnu)
            meant[key] = table[codes].ldexp(exponents[:, torch.arange(columns) // 4] - 127)

    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    rewrite(fp4 := tmp_path / "fp4", edit, quantization_config=config)
    rewrite(tmp_path / "plain", lambda state: state.update(meant))
    expected = model_bytes(Causal.from_pretrained(tmp_path / "plain"))
    shardinit.materialize(model := shardinit.defer(Causal.from_pretrained, fp4))
    assert meant
    assert model_bytes(model) == expected
    shardinit.materialize(model := shardinit.defer(from_config, fp4), checkpoint=fp4)
    assert model_bytes(model) == expected


@pytest.mark.parametrize(
    ("dtype", "beside", "config", "message"),
    [
        (torch.float8_e4m3fn, ["odd_scale"], None, "a cast would change the meaning"),
        (torch.int8, ["weight_scale"], None, "a cast would change the meaning"),
        (torch.int8, ["weight_scale_inv"], {"quant_method": "fp8"}, "has scales, but is"),
        (torch.float8_e4m3fn, [], {"quant_method": "fp8"}, "there are none for"),
        (torch.float8_e4m3fn, ["weight_scale", "weight_zero_point"], None, "also depend on"),
    ],
)
def test_codes_that_cannot_be_decoded_are_refused(dtype, beside, config, message, tmp_path):
    def edit(state):
        module = "model.layers.0.mlp.up_proj"
        state[f"{module}.weight"] = state[f"{module}.weight"].to(dtype)
        state.update({f"{module}.{name}": torch.tensor(2.0) for name in beside})

    llama().save_pretrained(tmp_path)
    rewrite(tmp_path, edit, **({"quantization_config": config} if config else {}))
    with pytest.raises(CheckpointError, match=message):
        shardinit.defer(Causal.from_pretrained, tmp_path)
    with pytest.raises(CheckpointError, match=message):
        shardinit.load(shardinit.defer(from_config, tmp_path), tmp_path)


def test_blocks_of_an_unknown_size_are_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    quantise(tmp_path, 16, stated=False)  # 20 rows in 2 blocks: of 16 and 4, or of 10 and 10
    with pytest.raises(CheckpointError, match="weight_block_size"):
        shardinit.load(shardinit.defer(from_config, tmp_path), tmp_path)
    rewrite(
        tmp_path, dict, quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]}
    )
    with pytest.raises(CheckpointError, match="not blocks of 4"):
        shardinit.defer(Causal.from_pretrained, tmp_path)


HUB = {
    SMOL: Causal,
    "openai-community/gpt2": Causal,
    "google/flan-t5-small": Seq2Seq,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
    "facebook/wav2vec2-base-960h": transformers.AutoModelForCTC,
}


def check_hub(name):
    assert_as_in_one_process(lambda: HUB[name].from_pretrained(name, revision="main"))


@pytest.mark.integration
def test_models_of_the_hub_are_those_of_from_pretrained():
    for name in HUB:
        need_from_hub(name)
    assert_none_failed(run_ranks(2, failures, check_hub, list(HUB)))


def test_the_advice_for_a_tied_model_with_its_own_head_keeps_the_head(root):
    with pytest.raises(CheckpointError, match="from_pretrained inside defer"):
        shardinit.materialize(shardinit.defer(t5), checkpoint=root / "own_head")
    shardinit.materialize(model := shardinit.defer(Seq2Seq.from_pretrained, root / "own_head"))
    saved = load_file(root / "own_head/model.safetensors")
    assert torch.equal(model.lm_head.weight, saved["lm_head.weight"])
    assert torch.equal(model.shared.weight, saved["shared.weight"])


@pytest.mark.integration
def test_the_guides_models_train(tmp_path):
    need_from_hub(SMOL)
    (pretrained,) = run_page("docs/guides/transformers.md", tmp_path)
    first, second, third = map(float, re.findall(r"loss (\d+\.\d+)\n", pretrained)[-3:])
    assert first > second > third
    assert "score.weight" in pretrained
