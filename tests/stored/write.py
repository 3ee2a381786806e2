"""Write the stored folders of the shardinit that is on the path, and note what they hold.

When a format gets a new version, add a folder named after the commit, and leave the others alone:

    python -m tests.stored.write tests/stored/COMMIT export save run
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.fsdp import fully_shard

import shardinit
from tests.stored.models import SEED, Net, digest, llama, moments, train, training_state


def built(build):
    shardinit.materialize(model := shardinit.defer(build), seed=SEED)
    return model


def described(model):
    return {"fingerprint": shardinit.fingerprint(model), "digest": digest(model.state_dict())}


def export(folder):
    found = {}
    for name, build in [("export-net", Net), ("export-llama", llama)]:
        model = f"tests.stored.models:{build.__name__}"
        command = ["export", model, folder / name, "--seed", str(SEED)]
        subprocess.run([sys.executable, "-m", "shardinit", *command], check=True)
        found[name] = described(built(build))
    return found


def save(folder):
    import peft

    net, base = built(Net), built(llama)
    train(net, training_state(net), 1)
    shardinit.save(net, folder / "save-net", max_file_mb=0.0002)
    shardinit.save(base, folder / "save-llama")
    found = {"save-net": described(net), "save-llama": described(base)}
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    shardinit.save(adapted := peft.get_peft_model(base, lora), folder / "save-adapter")
    return found | {"save-adapter": described(adapted)}


def run(folder):
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(_train, (folder, scratch), 2, start_method="fork")
        return {"run": json.loads(Path(scratch, "found").read_text())}


def _train(rank, folder, scratch):
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    state = training_state(model := fully_shard(shardinit.defer(Net)))
    with shardinit.Checkpoints(folder / "run", model, state) as steps:
        steps.resume(seed=SEED)
        train(model, state, 2)
        steps.save(2, blocking=True)
    found = described(model) | {"moments": digest(moments(model, state["optimizer"]))}
    found["next_losses"] = train(model, state, 3)
    if rank == 0:
        Path(scratch, "found").write_text(json.dumps(found))
        (folder / "run/.lock").unlink(missing_ok=True)
    dist.destroy_process_group()


def configs(folder):
    """Return what this release reads in the sharding configs that were put into `folder`."""
    loaded = {path.name: shardinit.ShardConfig.load(path) for path in folder.glob("*.yaml")}
    return {
        name: {key: repr(value) for key, value in vars(config).items() if key[0] != "_"}
        for name, config in loaded.items()
    }


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    expected = configs(folder)
    for name in sys.argv[2:]:
        expected |= {"export": export, "save": save, "run": run}[name](folder)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
