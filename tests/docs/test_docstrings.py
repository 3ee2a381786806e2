"""`help()` describes every public name, and its example runs."""

import contextlib
import dataclasses
import doctest
import importlib.util
import inspect
import pydoc
import re
import tempfile
import typing
import warnings

import pytest
import torch
from torch import nn

import shardinit
from tests.docs.blocks import ROOT
from tests.integrations.stacks import machine
from tests.support.needs import library_cases, missing
from tests.support.ranks import run_ranks

HOOKS = ("_fully_shard", "_init_weights")  # for subclasses to override, so public
API_PAGE = (ROOT / "docs/reference/api.md").read_text()
INTEGRATIONS = sorted(set(re.findall(r"\bintegrations\.([a-z]+)", API_PAGE)))


def public(*modules):
    """The functions, classes and methods that `modules` export, without torch's and exceptions."""
    found = {}
    for module in modules:
        for value in (getattr(module, name) for name in module.__all__):
            if not callable(value) or value.__module__.partition(".")[0] != "shardinit":
                continue
            if inspect.isclass(value) and issubclass(value, Exception):
                continue
            found[value.__qualname__] = value
            for name in vars(value) if inspect.isclass(value) else ():
                is_public = not name.startswith("_") or name in HOOKS
                is_public = is_public and value.__name__ != "TrainerMixin"  # the Trainer's methods
                member = getattr(value, name) if is_public else None
                if inspect.isroutine(member) and member.__module__.startswith("shardinit."):
                    found[member.__qualname__] = member
    return found


def section(value, title):
    """The indented lines under `title:` in the docstring."""
    text = inspect.cleandoc(value.__doc__ or "")
    match = re.search(rf"^{title}:\n((?: {{4}}.*\n?|\n)+)", text, re.MULTILINE)
    return match[1] if match else ""


def described(value, title):
    return set(re.findall(r"^ {4}\*{0,2}(\w+):(?: |\n {8})\S", section(value, title), re.MULTILINE))


def attributes(cls):
    """Fields, and the properties that have no docstring of their own."""
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    else:
        names = list(getattr(cls, "model_fields", inspect.get_annotations(cls)))
    names += [name for name, v in vars(cls).items() if isinstance(v, property) and not v.__doc__]
    return {name for name in names if not name.startswith("_")}


def gives_a_result(function):
    result = inspect.signature(function).return_annotation
    if inspect.isgeneratorfunction(inspect.unwrap(function)):
        result = typing.get_args(result)[0]
    return result not in (None, type(None))


def check_description(value):
    name = value.__qualname__
    if inspect.isclass(value):
        absent = attributes(value) - described(value, "Attributes")
        assert not absent, f"{name} does not describe {absent}"
    else:
        differing = (set(inspect.signature(value).parameters) - {"self"}) ^ described(value, "Args")
        assert not differing, f"The Args of {name} and its signature differ in {differing}"
        if gives_a_result(value):
            assert section(value, "(?:Returns|Yields)"), f"{name} does not describe its result"
    assert ">>>" in section(value, "Examples"), f"{name} has no example"
    assert "+SKIP" not in value.__doc__, f"{name} skips its example"


def check_example(value):
    names = {"__name__": "example", "torch": torch, "nn": nn, "shardinit": shardinit}
    test = doctest.DocTestParser().get_doctest(value.__doc__, names, value.__qualname__, None, 0)
    runner, output = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "legacy_trunc_normal_ reproduces")
        result = runner.run(test, out=output.append)
    assert result.attempted, f"{value.__qualname__} has no example"
    assert not result.failed, "".join(output)


CORE = public(shardinit, shardinit.init)
ON_RANKS = [name for name in CORE if "init_process_group" in section(CORE[name], "Examples")]


@pytest.mark.parametrize("name", CORE)
def test_help_describes_the_arguments_and_the_result(name):
    check_description(CORE[name])


@pytest.mark.parametrize("name", [name for name in CORE if name not in ON_RANKS])
def test_the_example_runs(name):
    check_example(CORE[name])


def check_examples_on_a_rank():
    for name in ON_RANKS:
        check_example(CORE[name])


def test_the_examples_that_need_a_process_group_run():
    run_ranks(1, check_examples_on_a_rank)


def check_integration(name):
    machine.as_under_torchrun()
    if importlib.util.find_spec("deepspeed"):  # accelerate imports it, and it prints as it starts
        machine.without_compiled_collectives()
    values = public(importlib.import_module(f"shardinit.integrations.{name}")).values()
    assert values
    for value in values:
        check_description(value)
        check_example(value)


@pytest.mark.integration
@pytest.mark.parametrize("name", library_cases(INTEGRATIONS))
def test_an_integration_is_described_and_its_examples_run(name):
    if importlib.util.find_spec(name) is None:
        missing(f"needs {name}, which is not installed")
    run_ranks(1, check_integration, name)


def test_help_describes_each_key_of_a_config():
    shown = pydoc.render_doc(shardinit.ShardConfig, renderer=pydoc.plaintext)
    for name, field in shardinit.ShardConfig.model_fields.items():
        assert field.description, name
        assert field.description.splitlines()[0] in shown, name
