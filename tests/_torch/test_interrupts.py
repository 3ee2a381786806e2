"""A Ctrl-C on any line leaves no patch, mode or setting behind, then or later."""

import contextlib
import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.utils import _python_dispatch

import shardinit
from shardinit import turns
from shardinit._torch import patching, undoing
from shardinit.init import keys
from shardinit.integrations.loaders import gates
from shardinit.recording import is_recording
from tests.support.bits import model_bytes
from tests.support.ranks import fake_rank, run_alone

TRACED = ("shardinit", "contextlib", "torch.overrides", "torch.utils._python_dispatch")
# Python can interrupt the `__exit__` of the user's own block before its first line has run.
# The block then ends when its traceback is freed.
FIRST_TO_LEAVE = ("_SafeBlock.__exit__", "_Forbidding.__exit__")


def state():
    functions = torch.load, torch.save, torch.manual_seed, nn.init.normal_, nn.init.dirac_
    return {
        "code": [function.__code__ for function in functions],
        "methods": (
            threading.Thread.start,
            ThreadPoolExecutor.submit,
            FSDPParam.__init__,
            FSDPParam.reset_sharded_param,
            nn.Parameter.new_zeros,
        ),
        "switches": set(patching._SWITCHES),
        "locks": [lock._is_owned() for lock in (patching._LOCK, turns._LOCK, gates._LOCK)],
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "flags": (_python_dispatch.is_in_torch_dispatch_mode(), torch.is_grad_enabled()),
        "functions": torch._C._get_torch_function_state(),
        "keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "hooks": len(nn.modules.module._global_module_registration_hooks),
        "process": (gc.isenabled(), signal.getsignal(signal.SIGINT), torch.get_num_threads()),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        ),
        "ours": (is_recording(), keys.keys_are_deferred(), len(turns._TURNS), len(gates._AWAITED)),
        "gates": set(gates._THREAD.entered),
    }


def lines_of(work, stop_at=None):
    """Run `work`, with an interrupt at one visit of a line. Returns first and last visits."""
    visits = {}

    def trace(frame, event, argument):
        if event == "call":
            return trace if frame.f_globals.get("__name__", "").startswith(TRACED) else None
        if event == "line":
            line = frame.f_code, frame.f_lineno
            visits[line] = visits.get(line, 0) + 1
            if (line, visits[line]) == stop_at:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return [(line, visit) for line, count in visits.items() for visit in sorted({1, count})]


def changes_something(code):
    """Whether the function enters or leaves a block, or is the machinery behind that."""
    files = "patching.py", "turns.py", "gates.py", "overrides.py", "modes.py"
    is_block = code.co_exceptiontable or code.co_name in ("__enter__", "__exit__", "enter_context")
    return is_block or code.co_filename.endswith(files)


def assert_survives(prepare):
    prepare()()
    before, count = state(), 0
    for stop_at in lines_of(prepare()):
        if changes_something(code := stop_at[0][0]):
            work, where = prepare(), (code.co_filename, stop_at[0][1], stop_at[1])
            try:
                lines_of(work, stop_at)
            except KeyboardInterrupt:
                count += 1
                if code.co_qualname not in FIRST_TO_LEAVE:
                    assert state() == before, where
            assert state() == before, where
    assert count > 50


def layer():
    model = nn.Linear(2, 2, bias=False)
    model.scale = torch.ones(1).tolist()
    return model


def in_block(context):
    def work():
        with context():
            pass

    return lambda: work


def deferred(then):
    def prepare():
        model = shardinit.defer(nn.Linear, 2, 2, bias=False)
        return lambda: then(model)

    return prepare


ENTRY_POINTS = {
    "defer": lambda: lambda: shardinit.defer(layer),
    "edit": deferred(lambda model: model.weight.data.zero_()),
    "materialize": deferred(lambda model: shardinit.materialize(model, seed=0)),
    "shard": deferred(shardinit.shard),
    "patched_init": in_block(shardinit.patched_init),
    "deterministic": in_block(shardinit.deterministic),
    "forbid_syncs": in_block(lambda: shardinit.forbid_syncs(device="cpu")),
}


def _interrupted_everywhere(name):
    kept = shardinit.defer(layer)  # so that the hooks for deferred models stay as they are
    with fake_rank(0, 1) if name == "shard" else contextlib.nullcontext():
        assert_survives(ENTRY_POINTS[name])
    shardinit.materialize(later := shardinit.defer(layer), seed=0)
    shardinit.materialize(kept, seed=0)
    assert model_bytes(later) == model_bytes(kept)
    assert not layer().weight.is_meta


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_interrupt_on_any_line_leaves_nothing_on(name):
    run_alone(_interrupted_everywhere, name)


def test_a_block_is_undone_once():
    calls = []
    with pytest.raises(KeyError), undoing(lambda: calls.append(1)):
        raise KeyError
    assert calls == [1]
