"""The tables of other libraries' names: every entry resolves, and a missing one raises."""

import ast
import importlib
import inspect
import sys
from pathlib import Path

import pytest
import transformers
from torch.torch_version import TorchVersion

import shardinit
from shardinit.integrations.transformers.internals import OLDEST_PLANS
from shardinit.internals import Table
from tests.support.models import llama
from tests.support.needs import library_cases, needs

TABLES = {
    "torch": "_torch.internals:TABLE",
    "safetensors": "integrations.loaders.internals:SAFETENSORS",
    "huggingface_hub": "integrations.loaders.internals:HUB",
    "transformers": "integrations.transformers.internals:TABLE",
}
HEAVY = ["accelerate", "deepspeed", "diffusers", "peft", "torchrec", "trl"]


def unresolved(path, but=None):
    module, _, name = path.partition(":")
    table = getattr(importlib.import_module(f"shardinit.{module}"), name)
    assert table.targets

    def resolves(target):
        if target.on_instances:
            is_too_old = target.since and table.version < target.since
            return is_too_old or target.name in inspect.getsource(target.owner())
        return target.is_present() or bool(target.since or target.until)

    return [
        str(target) for target in table.targets if target.module != but and not resolves(target)
    ]


@pytest.mark.parametrize("library", TABLES)
def test_every_entry_resolves(library):
    assert not unresolved(TABLES[library], but="transformers.trainer")


@pytest.mark.integration
def test_every_entry_of_the_trainer_resolves():
    needs("accelerate")  # without it, the Trainer's module lacks some names
    assert not unresolved(TABLES["transformers"])


@pytest.mark.integration
@pytest.mark.parametrize("library", library_cases(HEAVY))
def test_every_entry_of_a_training_stack_resolves(library):
    needs(library)
    assert not unresolved(f"integrations.{library}.internals:TABLE")


@pytest.mark.parametrize(
    ("version", "may_lack"),
    [
        ("1.9.3", True),
        ("1.10.0.dev0", True),
        ("1.10.0", False),
        ("1.12.1+cpu", False),
        ("2.0.0a0", True),
    ],
)
def test_only_a_release_outside_its_range_may_lack_a_name(version, may_lack, tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text(f"__version__ = {version!r}\nkept = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    table = Table("some_library", known="1.0 to 2.0")
    kept, *gone = (
        table.add(path, "It loads.", since="1.10", until="2.0")
        for path in (":kept", ":load", ":Model.load", "files:load")
    )
    is_too_old = version == "1.9.3"
    advice = "pip install 'some_library>=1.10'" if is_too_old else "knows some_library 1.0 to 2.0"
    message = rf"load, which some_library \S+ does not have. It loads.* {advice}"
    try:
        assert (kept.is_present(), kept.get()) == (True, 7)
        for target in gone:
            with pytest.raises(shardinit.Error, match=message):
                target.get()
            if may_lack:
                assert not target.is_present()
            else:
                with pytest.raises(shardinit.Error, match=message):
                    target.is_present()
    finally:
        del sys.modules["some_library"]


def test_a_loader_that_lacks_a_target_is_refused(tmp_path, monkeypatch):
    (saved := llama()).save_pretrained(tmp_path)
    monkeypatch.delattr(transformers.modeling_utils, "is_fsdp_enabled")
    with pytest.raises(shardinit.Error, match=r"is_fsdp_enabled.* knows transformers 5\.0 to"):
        shardinit.defer(type(saved).from_pretrained, tmp_path)


def test_a_feature_that_needs_a_newer_transformers_says_so():
    """`make oldest` runs it on a release whose plans would not shard a deferred model."""
    from transformers.distributed import DistributedConfig

    model = shardinit.defer(llama)
    if TorchVersion(transformers.__version__) >= OLDEST_PLANS:
        assert shardinit.shard(model, DistributedConfig()) is model
    else:
        with pytest.raises(shardinit.ConfigError, match=f"install 'transformers>={OLDEST_PLANS}'"):
            shardinit.shard(model, DistributedConfig())


@pytest.mark.integration
def test_every_name_that_we_import_from_transformers_is_there():
    """One that only newer releases have belongs in the table, whose error says what to install."""
    files = Path(shardinit.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    statements = {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "transformers"
    }
    assert statements
    for statement in sorted(statements):
        exec(statement, {})
