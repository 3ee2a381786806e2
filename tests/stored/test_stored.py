"""What earlier releases wrote opens whole. `write.py` made each folder, at the commit of its name.

- b694c86: stream 1, fingerprint 1, export format 1, and a flat config.
- b8e8541: the folders of `save`, and a nested config.
- 60c40a9: those folders with checksums, and a step of `Checkpoints` in format 1 from two ranks.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

import shardinit
from tests.stored.models import SEED, Net, digest, llama, moments, train, training_state
from tests.support.needs import needs
from tests.support.ranks import run_ranks

HERE = Path(__file__).parent
EXPECTED = {
    f"{path.parent.name}/{name}": facts
    for path in sorted(HERE.glob("*/expected.json"))
    for name, facts in json.loads(path.read_text()).items()
}


def stored(pattern):
    names = [name for name in EXPECTED if Path(name).match(pattern)]
    assert names, f"tests/stored has no {pattern}"
    return pytest.mark.parametrize("name", names)


def assert_is(model, name):
    assert digest(model.state_dict()) == EXPECTED[name]["digest"]
    assert shardinit.fingerprint(model) == EXPECTED[name]["fingerprint"]


def builder(name):
    return Net if name.endswith("net") else llama


@stored("export-*")
def test_a_seed_gives_the_values_and_the_fingerprint_that_it_gave(name):
    shardinit.materialize(model := shardinit.defer(builder(name)), seed=SEED, device="cpu")
    assert_is(model, name)


@stored("*-[nl]*")
def test_weights_fill_a_deferred_model_and_a_live_one(name):
    model = shardinit.defer(builder(name))
    assert not shardinit.materialize(model, checkpoint=HERE / name, device="cpu").unused
    assert_is(model, name)
    assert digest(shardinit.load(builder(name)(), HERE / name).state_dict()) == digest(
        model.state_dict()
    )


@stored("*-llama")
def test_from_pretrained_opens_a_folder(name):
    model = shardinit.defer(transformers.AutoModelForCausalLM.from_pretrained, HERE / name)
    shardinit.materialize(model, device="cpu")
    assert_is(model, name)


@pytest.mark.integration
@stored("*-adapter")
def test_peft_opens_an_adapter(name):
    peft, base = needs("peft"), HERE / name.replace("adapter", "llama")
    model = shardinit.defer(transformers.AutoModelForCausalLM.from_pretrained, base)
    model = shardinit.defer(peft.PeftModel.from_pretrained, model, HERE / name)
    shardinit.materialize(model, device="cpu")
    assert_is(model, name)


def test_stored_checksums_still_find_a_flipped_bit(tmp_path):
    folder = shutil.copytree(HERE / "60c40a9/save-llama", tmp_path / "damaged")
    data = bytearray((file := folder / "model.safetensors").read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    with pytest.raises(shardinit.CheckpointError, match="checksum"):
        shardinit.load(llama(), folder)


@stored("*.yaml")
def test_a_config_means_what_it_meant(name):
    config = shardinit.ShardConfig.load(HERE / name)
    assert {key: repr(getattr(config, key)) for key in EXPECTED[name]} == EXPECTED[name]


def resume(name, folder):
    model = shardinit.defer(Net)
    state = training_state(fully_shard(model) if torch.distributed.is_initialized() else model)
    with shardinit.Checkpoints(folder, model, state) as run:
        assert run.resume(device="cpu") == 2
    assert_is(model, name)
    assert digest(moments(model, state["optimizer"])) == EXPECTED[name]["moments"]
    assert train(model, state, 3) == pytest.approx(EXPECTED[name]["next_losses"], rel=1e-5)


@stored("run")
def test_a_run_resumes_in_one_process_and_on_its_two_ranks(name, tmp_path):
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    resume(name, folder)
    run_ranks(2, resume, name, folder)
