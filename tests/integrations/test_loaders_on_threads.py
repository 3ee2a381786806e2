"""Loaders change the whole process while they run, so other threads' recordings wait for them."""

import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import shardinit
from shardinit import turns
from shardinit.integrations.loaders import Gates
from shardinit.internals import Table
from tests.support.models import llama
from tests.support.needs import needs


def overlapping(first, second):
    """Defer `second` on another thread once `first` calls its argument. `first` ends first."""
    paused, arrived, first_ended = threading.Event(), threading.Event(), threading.Event()

    def pause_first():
        paused.set()
        while not arrived.wait(0.001):
            if any(not turn.is_running for turn in list(turns._TURNS)):
                return

    def pause_second():
        arrived.set()
        assert first_ended.wait(60)

    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(shardinit.defer, first, pause_first)
        one.add_done_callback(lambda _: (first_ended.set(), paused.set()))
        assert paused.wait(60)
        other = pool.submit(shardinit.defer, second, pause_second)
        other.add_done_callback(lambda _: arrived.set())
        return one.result(), other.result()


def pausing(model_class, pause):
    class Pausing(model_class):
        def post_init(self):
            pause()
            super().post_init()

    return Pausing


def test_transformers_on_two_threads(tmp_path):
    saved = llama()
    saved.config.tie_word_embeddings = True
    (saved := type(saved)(saved.config)).save_pretrained(tmp_path)
    kind, before = type(saved), dict(vars(nn.init))

    def load(pause):
        return pausing(kind, pause).from_pretrained(tmp_path, dtype=torch.bfloat16)

    def construct(pause):
        return pausing(kind, pause)(saved.config)

    models = *overlapping(load, load), *overlapping(load, construct)
    for model in (*models, shardinit.defer(kind.from_pretrained, tmp_path)):
        shardinit.materialize(model, seed=0)
        assert model.lm_head.weight is model.model.embed_tokens.weight
    assert [model.dtype for model in models] == [torch.bfloat16] * 3 + [torch.float32]
    assert (torch.get_default_dtype(), vars(nn.init)) == (torch.float32, before)


@pytest.mark.integration
@pytest.mark.parametrize("library", ["accelerate", "peft.utils.integrations"])
def test_init_empty_weights_on_two_threads(library):
    empty_weights = needs(library).init_empty_weights

    def build(pause):
        with empty_weights():
            pause()
            return nn.Linear(2, 2)

    before = nn.Module.register_parameter
    overlapping(build, build)
    assert nn.Module.register_parameter is before


@pytest.mark.integration
def test_diffusers_on_two_threads(tmp_path):
    diffusers, pauses = needs("diffusers"), threading.local()

    class Pausing(diffusers.ModelMixin, diffusers.ConfigMixin):
        @diffusers.configuration_utils.register_to_config
        def __init__(self, width=2):
            super().__init__()
            getattr(pauses, "pause", tuple)()
            self.layer = nn.Linear(width, width)

    def load(pause):
        pauses.pause = pause
        return Pausing.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)

    (saved := Pausing()).save_pretrained(tmp_path)
    for model in overlapping(load, load):
        shardinit.materialize(model)
        assert torch.equal(model.layer.weight, saved.layer.weight.bfloat16())
    later = nn.Linear(2, 2).weight
    assert (later.is_meta, later.dtype) == (False, torch.float32)


def test_plain_recordings_overlap_and_leave_no_flag_set():
    def build(pause):
        pause()
        return nn.Linear(2, 2)

    overlapping(build, build)
    assert not is_in_torch_dispatch_mode()


def test_a_replay_in_another_default_dtype_waits_for_recordings():
    def table():
        model = nn.Module()
        model.register_buffer("table", torch.arange(4) / 3)
        return model

    torch.set_default_dtype(torch.float64)
    try:
        model = shardinit.defer(table)
    finally:
        torch.set_default_dtype(torch.float32)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        submit, jobs = pool.submit, []

        def build():
            jobs.append(submit(shardinit.materialize, model))
            while all(turn.is_running for turn in list(turns._TURNS)):
                assert not wait(jobs, 0.001).done
            return nn.Linear(2, 2)

        assert shardinit.defer(build).weight.dtype == torch.float32
        jobs[0].result()
    assert model.table.tolist() == [n / 3 for n in range(4)]


def test_a_constructors_worker_does_not_wait_for_it():
    def build():
        with turns.running_alone(), ThreadPoolExecutor(1) as pool:
            pool.submit(shardinit.defer, llama).result()
        return nn.Linear(2, 2)

    shardinit.defer(build)


def test_waiting_for_a_loader_ends_in_an_error(monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        submit = pool.submit  # taken here, so that the recording does not know of the job

        def build():
            with turns.running_alone():
                return submit(shardinit.defer, nn.Linear, 2, 2).result()

        with pytest.raises(shardinit.RecordingError, match="defer on one thread"):
            shardinit.defer(build)


def test_a_gate_is_set_when_another_thread_imports_the_library(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "late.zip", "w") as archive:
        archive.writestr("late_library.py", "def load():\n    return 'read'\n")
    monkeypatch.syspath_prepend(tmp_path / "late.zip")
    load = Table("late_library", known="1.0").add(":load", "It reads.")
    gates = Gates({load: lambda original: "deferred"})

    def build():
        with gates(), ThreadPoolExecutor(1) as pool:
            library = pool.submit(__import__, "late_library").result()
            assert (library.load(), pool.submit(library.load).result()) == ("deferred", "read")
        return nn.Linear(2, 2)

    for _ in range(2):
        shardinit.defer(build)
        assert sys.modules.pop("late_library").load() == "read"


def test_an_interrupted_loader_gives_the_default_dtype_back():
    def build():
        with turns.running_alone():
            torch.set_default_dtype(torch.bfloat16)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shardinit.defer(build)
    assert torch.get_default_dtype() == torch.float32


def test_an_interrupt_does_not_bring_back_another_threads_default_dtype():
    loading = threading.Event()

    def load():
        with turns.running_alone():
            torch.set_default_dtype(torch.bfloat16)
            loading.set()
            while len(turns._TURNS) < 2:
                time.sleep(0.001)
            torch.set_default_dtype(torch.float32)
        return nn.Identity()

    def interrupted():
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool:
        loader = pool.submit(shardinit.defer, load)
        assert loading.wait(60)
        with pytest.raises(KeyboardInterrupt):
            shardinit.defer(interrupted)
        loader.result()
    assert torch.get_default_dtype() == torch.float32
