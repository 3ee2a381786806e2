"""After a kill at any moment, a folder opens as the old model or the new, and takes a retry."""

import itertools
import os
import random
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import shardinit
from shardinit import CheckpointError
from shardinit.formats import open_checkpoint
from tests.support.models import llama
from tests.support.needs import needs
from tests.support.ranks import run_ranks

# Between two of these, no reader can see the folder change.
CHANGES = {"os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir"}
ONE_FILE, SHARDS = 5000, 0.03  # as max_file_mb
_listeners = []


def on_changes(listener):
    """Call `listener` before each change to the file system. Audit hooks cannot be removed."""
    if not _listeners:
        sys.addaudithook(lambda event, _: event in CHANGES and _listeners[-1]())
    _listeners.append(listener)


def transformer(version):
    """The two versions differ in their weights, their config and their stop token."""
    torch.manual_seed(version)
    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_attention_heads": 4, "vocab_size": 99}
    model = llama(num_hidden_layers=1, rms_norm_eps=10.0**-version, **sizes)
    model.generation_config.eos_token_id = version
    return model


def open_transformer(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def adapter(version):
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=version, init_lora_weights=False)
    model = peft.get_peft_model(transformer(1), config)
    torch.nn.init.constant_(next(p for p in model.parameters() if p.requires_grad), version)
    return model


def open_adapter(folder):
    import peft

    return peft.PeftModel.from_pretrained(transformer(1), folder)


def diffuser(version):
    from diffusers import PriorTransformer

    torch.manual_seed(version)
    sizes = {"attention_head_dim": 16, "num_layers": 1, "embedding_dim": 8, "num_embeddings": 4}
    return PriorTransformer(num_attention_heads=2, dropout=version / 10, **sizes)


def open_diffuser(folder):
    from diffusers import PriorTransformer

    return PriorTransformer.from_pretrained(folder)


def identity(model):
    """Return the weights' fingerprint, and all that the versions' configs differ in."""
    if hasattr(model, "peft_config"):
        return shardinit.fingerprint(model), model.peft_config["default"].lora_alpha
    if hasattr(model, "generation_config"):
        settings = model.config.rms_norm_eps, model.generation_config.eos_token_id
        return shardinit.fingerprint(model), settings
    return shardinit.fingerprint(model), model.config.dropout


def our_identity(folder):
    tensors = open_checkpoint(folder).tensors
    return {key: shardinit.fingerprint(tensor.read()) for key, tensor in tensors.items()}


def check_after_kill(folder, open_, old, new, ours):
    """`old` is None after a first save, which may have left nothing to open."""
    try:
        assert identity(open_(folder)) in (old, new)
        assert our_identity(folder) in ours
    except (OSError, ValueError, CheckpointError):
        if old is not None:
            raise


def moments(folder, copies, save):
    """Return copies of `folder` as a kill before each change would leave it."""
    states = {}

    def copy():
        on_changes(int)
        listing = tuple(
            (path, path.lstat().st_ino) for path in sorted(folder.rglob("*")) if is_seen(path)
        )
        if folder.exists() and listing not in states:
            states[listing] = shutil.copytree(folder, copies / str(len(states)), symlinks=True)
        on_changes(copy)

    def is_seen(path):
        return path.parent == folder or path.name == "current"

    on_changes(copy)
    try:
        save()
    finally:
        on_changes(int)
    return list(states.values())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("build", "open_", "before", "after"),
    [
        (transformer, open_transformer, ONE_FILE, SHARDS),
        (transformer, open_transformer, None, ONE_FILE),
        slow(transformer, open_transformer, None, SHARDS),
        slow(transformer, open_transformer, SHARDS, ONE_FILE),
        slow(transformer, open_transformer, SHARDS, SHARDS),
        slow(transformer, open_transformer, ONE_FILE, ONE_FILE),
        slow(adapter, open_adapter, ONE_FILE, ONE_FILE),
        slow(adapter, open_adapter, None, ONE_FILE),
        slow(diffuser, open_diffuser, SHARDS, ONE_FILE),
        slow(diffuser, open_diffuser, ONE_FILE, SHARDS),
    ],
)
def test_at_every_moment_the_library_opens_one_model(tmp_path, build, open_, before, after):
    if build is not transformer:
        needs("peft" if build is adapter else "diffusers")
    folder, model, old, ours = tmp_path / "model", build(2), None, []
    if before:
        shardinit.save(build(1), folder, max_file_mb=before)
        old, ours = identity(open_(folder)), [our_identity(folder)]
    options = {"max_file_mb": after, "force": bool(before)}
    states = moments(folder, tmp_path / "copies", lambda: shardinit.save(model, folder, **options))
    new, names = identity(open_(folder)), sorted(os.listdir(folder))
    ours.append(our_identity(folder))
    assert len(states) > 4
    assert old != new == identity(model)
    for state in states:
        check_after_kill(state, open_, old, new, ours)
        shardinit.save(model, state, **options)
        assert sorted(os.listdir(state)) == names
        assert not any(path.is_symlink() for path in state.iterdir())
        assert our_identity(state) == ours[-1]


def test_a_retry_without_force_replaces_only_what_the_killed_save_wrote(tmp_path):
    folder, model = tmp_path / "model", torch.nn.Linear(2, 2)
    *_, last = moments(folder, tmp_path / "copies", lambda: shardinit.save(model, folder))
    os.utime(last / "model.safetensors", ns=(0, 0))  # as if another program had written it
    for taken in last, folder:
        with pytest.raises(CheckpointError, match="not empty"):
            shardinit.save(model, taken)


def save_and_die(folder, options, victim, moment, has_hard_links):
    model, counter = fully_shard(transformer(2)), itertools.count()

    def no_link(*_, **__):
        raise OSError("Operation not supported")

    def maybe_die(*_):
        if dist.get_rank() == victim and next(counter) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    if not has_hard_links:
        os.link = no_link
    real_fsync = os.fsync
    os.fsync = lambda descriptor: maybe_die() or real_fsync(descriptor)
    on_changes(maybe_die)
    shardinit.save(model, folder, **options)


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 120))])
def test_a_kill_at_a_random_point_on_real_ranks(tmp_path, seed):
    rng, folder = random.Random(seed), tmp_path / "model"
    world_size, before = 1 + (seed + 1) % 3, rng.choice([None, ONE_FILE, SHARDS, SHARDS])
    options = {"max_file_mb": rng.choice([ONE_FILE, SHARDS]), "force": bool(before)}
    model, old, ours = transformer(2), None, []
    if before:
        shardinit.save(transformer(1), folder, max_file_mb=before)
        old, ours = identity(transformer(1)), [our_identity(folder)]
    shardinit.save(model, tmp_path / "expected", **options)
    ours.append(our_identity(tmp_path / "expected"))
    victim = rng.choice([0, 0, rng.randrange(world_size)])
    moment = rng.randrange(8 if victim else 75 if before else 35)
    try:
        run_ranks(world_size, save_and_die, folder, options, victim, moment, rng.random() < 0.7)
    except AssertionError as error:
        if "-9" not in str(error).splitlines()[0]:
            raise
        if folder.exists():
            check_after_kill(folder, open_transformer, old, identity(model), ours)
        shardinit.save(model, folder, **options)
    assert identity(open_transformer(folder)) == identity(model)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "expected"))
