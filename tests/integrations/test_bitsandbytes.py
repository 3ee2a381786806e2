"""QLoRA under `defer`, against bitsandbytes' own model in one process."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import shardinit
from tests.docs.blocks import run_script, scripts_and_files
from tests.integrations.qlora_jobs import (
    TOKENS,
    adamw,
    adapted,
    four_bits,
    losses,
    opened,
    publish,
    ready,
    uncompiled,
    whole,
)
from tests.support.bits import bytes_of
from tests.support.memory import bytes_read
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.integration
bnb, peft, transformers = needs("bitsandbytes"), needs("peft"), needs("transformers")

SETTINGS = [
    ("nf4", True, torch.uint8, torch.float32),
    ("nf4", False, torch.float32, torch.bfloat16),
    ("fp4", True, torch.bfloat16, torch.bfloat16),
    ("fp4", False, torch.float16, torch.float16),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def _uncompiled():
    with uncompiled():
        yield


def their_bits(model):
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            state = layer.weight.quant_state
            codes = layer.weight.data.view(-1).view(torch.uint8)[: -(-state.shape.numel() // 2)]
            parts = {"weight": codes, "absmax": state.absmax}
            if state.nested:
                parts |= {"nested_absmax": state.state2.absmax, "offset": state.offset.view(1)}
            found |= {f"{name}.{part}": bytes_of(values) for part, values in parts.items()}
    assert found
    return found


def assert_bits(model, wanted):
    state = model.state_dict()
    assert [name for name in wanted if bytes_of(whole(state[name])) != wanted[name]] == []


def qlora(folder, quantisation=None, **options):
    model = opened(folder, quantisation, **options)
    return adapted(peft.prepare_model_for_kbit_training(model))


def _bits_on_ranks(base, wanted, saved):
    for (kind, nested, storage, dtype), bits, folder in zip(SETTINGS, wanted, saved, strict=True):
        config = four_bits(kind, nested, storage)
        model = ready(functools.partial(opened, base, config, dtype=dtype))
        assert_bits(model, bits)
        assert_bits(ready(functools.partial(opened, folder)), bits)
    layer = model.model.layers[0].mlp.up_proj
    assert all(p.to_local().numel() <= p.numel() // 3 + 1 for p in layer.parameters())
    return shardinit.fingerprint(model)


def test_each_rank_gets_the_bits_of_one_process(base, tmp_path):
    wanted, saved = [], []
    for number, (kind, nested, storage, dtype) in enumerate(SETTINGS):
        eager = opened(base, four_bits(kind, nested, storage), dtype=dtype)
        wanted.append(their_bits(eager))
        eager.save_pretrained(tmp_path / str(number))
        saved.append(tmp_path / str(number))
        alone = ready(
            functools.partial(opened, base, four_bits(kind, nested, storage), dtype=dtype)
        )
        assert their_bits(alone) == wanted[-1]
    assert run_ranks(3, _bits_on_ranks, base, wanted, saved)[0] == shardinit.fingerprint(alone)


def _resumed(base, run, steps, config=None):
    model = shardinit.defer(qlora, base, four_bits(storage=torch.bfloat16))
    if torch.distributed.is_initialized():
        shardinit.shard(model, config)
    optimizer = adamw(model)
    with shardinit.Checkpoints(run, model, {"optimizer": optimizer}) as checkpoints:
        step = checkpoints.resume(seed=0)
        found = losses(model, optimizer, steps)
        checkpoints.save(step + steps)
    return model, found


def _train_on_ranks(base, folder):
    _, first = _resumed(base, folder / "run", 2)
    model, second = _resumed(base, folder / "run", 2)
    shardinit.save(model, folder / "adapter")
    # FSDP2 casts every float, which would be the end of codes that are stored as floats.
    config = four_bits(storage=torch.float32, bnb_4bit_compute_dtype=torch.bfloat16)
    mixed = ready(functools.partial(qlora, base, config), {"param_dtype": "bfloat16"})
    return torch.cat([first, second]), losses(mixed, adamw(mixed), 2)


def test_training_and_resuming_give_the_losses_of_one_process(base, tmp_path):
    eager = qlora(base, four_bits(storage=torch.bfloat16))
    wanted = losses(eager, adamw(eager), 6)
    assert wanted[-1] < wanted[0] - 0.1
    found, mixed = run_ranks(3, _train_on_ranks, base, tmp_path)[0]
    assert_close(found, wanted[:4], atol=1e-5, rtol=0)
    assert_close(mixed, wanted[:2], atol=0.03, rtol=0)
    assert_close(_resumed(base, tmp_path / "run", 2)[1], wanted[4:], atol=1e-5, rtol=0)

    assert all("lora_" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    reopened = peft.PeftModel.from_pretrained(opened(base, four_bits()), tmp_path / "adapter")
    assert_close(reopened.train()(TOKENS, labels=TOKENS).loss, wanted[4], atol=1e-5, rtol=0)

    for kind, dtype, says in (("fp4", "float32", "fp4_map"), ("nf4", "bfloat16", "another base")):
        other = shardinit.defer(qlora, base, four_bits(kind), dtype=dtype)
        with (
            shardinit.Checkpoints(tmp_path / "run", other, {"optimizer": adamw(other)}) as run,
            pytest.raises(shardinit.CheckpointError, match=says),
        ):
            run.resume(seed=0)


def _read_on_ranks(folder):
    ready(functools.partial(opened, folder, four_bits()))  # imports read files too
    model = shardinit.shard(shardinit.defer(opened, folder, four_bits()))
    before = bytes_read()
    shardinit.materialize(model)
    read = bytes_read() - before
    replicated = ready(functools.partial(opened, folder, four_bits()), {"sharding_size": 2})
    return read, [shardinit.fingerprint(each) for each in (model, replicated)]


@pytest.mark.sweep
def test_under_double_quantisation_a_rank_reads_its_share_twice(tmp_path):
    folder = publish(tmp_path, hidden_size=512, intermediate_size=2048)
    share = (folder / "model.safetensors").stat().st_size / 4
    alone = ready(functools.partial(opened, folder, four_bits()))
    assert their_bits(alone) == their_bits(opened(folder, four_bits()))
    for read, fingerprints in run_ranks(4, _read_on_ranks, folder):
        assert read < 2.3 * share
        assert fingerprints == [shardinit.fingerprint(alone)] * 2


def test_an_unsharded_model_merges_and_saves_as_bitsandbytes_own(base, tmp_path):
    def set_up():
        return qlora(base, four_bits(storage=torch.bfloat16))

    ours, theirs = ready(set_up), set_up()
    assert torch.equal(losses(ours, adamw(ours), 2), losses(theirs, adamw(theirs), 2))
    ours, theirs = ours.merge_and_unload(), theirs.merge_and_unload()
    assert their_bits(ours) == their_bits(theirs)
    ours.save_pretrained(tmp_path)
    assert their_bits(opened(tmp_path)) == their_bits(theirs)
    with pytest.raises(TypeError, match="only a quantised weight"):
        ours.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(torch.ones(251, 68))


def test_codes_load_only_into_a_layer_of_their_type(base):
    nf4, fp4 = (ready(lambda kind=kind: opened(base, four_bits(kind))) for kind in ("nf4", "fp4"))
    before = their_bits(fp4)
    with pytest.raises(shardinit.CheckpointError, match="fp4_map"):
        shardinit.load(fp4, nf4)
    assert their_bits(fp4) == before
    other = ready(lambda: opened(base, four_bits("fp4")))
    other.model.layers[0].mlp.up_proj.weight.zero_()
    assert their_bits(other) != before
    shardinit.load(other, fp4)
    assert their_bits(other) == before


def test_dora_starts_from_the_quantised_weights(base):
    def set_up():
        return adapted(opened(base, four_bits()), use_dora=True)

    ours, theirs = ready(set_up), set_up()
    assert_close(losses(ours, adamw(ours), 2), losses(theirs, adamw(theirs), 2))


def test_evaluation_leaves_the_codes_alone(tmp_path):
    """On some CPUs, bitsandbytes rearranges them for a faster kernel."""
    folder = publish(tmp_path, hidden_size=64, intermediate_size=128)
    ours, theirs = ready(lambda: opened(folder, four_bits())), opened(folder, four_bits())
    before = their_bits(ours)
    with torch.no_grad():
        assert torch.equal(ours(TOKENS).logits, theirs(TOKENS).logits)
    assert their_bits(ours) == before


def test_transposed_layers_and_odd_sizes(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=15, n_inner=33, vocab_size=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "plain")
    eager = opened(tmp_path / "plain", four_bits(storage=torch.float32))
    eager.save_pretrained(tmp_path / "packed")
    assert_bits(ready(lambda: opened(tmp_path / "plain", four_bits())), their_bits(eager))
    assert_bits(ready(lambda: opened(tmp_path / "packed")), their_bits(eager))

    with pytest.raises(shardinit.RecordingError, match="lm_head, whose weight is tied"):
        shardinit.defer(opened, tmp_path / "plain", four_bits(llm_int8_skip_modules=["c_fc"]))
    skipping = four_bits(llm_int8_skip_modules=["lm_head", "attn"])
    wanted = their_bits(opened(tmp_path / "plain", skipping))
    assert their_bits(ready(lambda: opened(tmp_path / "plain", skipping))) == wanted


def test_refusals_name_their_cause(base, tmp_path):
    with pytest.raises(shardinit.RecordingError, match="bitsandbytes in 8 bits"):
        shardinit.defer(opened, base, transformers.BitsAndBytesConfig(load_in_8bit=True))
    with pytest.raises(shardinit.RecordingError, match="not in the checkpoint"):
        shardinit.defer(opened, base, four_bits(), num_hidden_layers=2)
    with pytest.raises(shardinit.CheckpointError, match="sharded or deferred"):
        shardinit.defer(opened, base, four_bits()).save_pretrained(tmp_path / "early")

    opened(base, four_bits()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["llm_int8_skip_modules"] = ["lm_head", "up_proj"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(shardinit.RecordingError, match=r"up_proj\.weight in 4 bits"):
        shardinit.defer(opened, tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    del state["model.layers.0.mlp.up_proj.weight.nested_absmax"]
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(shardinit.CheckpointError, match=r"lacks .*nested_absmax"):
        shardinit.defer(opened, tmp_path)


def test_the_guide_saves_an_adapter_that_peft_opens(tmp_path):
    base = publish(tmp_path / "base")
    run_script(scripts_and_files("docs/guides/quantised.md")[0][1], tmp_path)
    model = peft.PeftModel.from_pretrained(opened(base, four_bits()), tmp_path / "adapter")
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    assert isinstance(layer, peft.tuners.lora.Linear4bit)
