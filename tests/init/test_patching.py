import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.nn.init import kaiming_normal_ as captured_at_import

from shardinit import init, patched_init
from shardinit._torch import recording_patches
from shardinit._torch.patching import patched
from tests.init.cases import CALLS, KEY, blank, fill_, unsharded


def _seeded(function):
    return function(torch.empty(4, 4), generator=torch.Generator().manual_seed(0))


def _is_ours(function=captured_at_import):
    return torch.equal(_seeded(function), _seeded(init.kaiming_normal_))


@pytest.mark.parametrize("name", CALLS)
def test_torchs_function_becomes_ours(name):
    with patched_init():
        values = getattr(torch.nn.init, name)(tensor=blank(name), **CALLS[name][1], key=KEY)
    assert torch.equal(values, unsharded(name))


def test_a_constructor_draws_from_our_stream():
    torch.manual_seed(1)
    with patched_init():
        layer = torch.nn.Linear(10, 13)
    torch.manual_seed(1)
    assert torch.equal(layer.weight, fill_("kaiming_uniform_", torch.empty(13, 10)))


def test_references_are_ours_only_inside_the_block_whenever_they_were_taken():
    with patched_init():
        captured_inside = torch.nn.init.kaiming_normal_
        assert _is_ours(captured_at_import)
    assert not _is_ours(captured_at_import)
    assert not _is_ours(captured_inside)


def test_blocks_nest_and_an_exception_undoes_them():
    def state():
        functions = [getattr(torch.nn.init, name) for name in CALLS]
        return [(f, f.__code__, f.__defaults__, f.__kwdefaults__) for f in functions]

    before = state()
    with patched_init():
        with pytest.raises(ValueError, match="std"), patched_init():
            torch.nn.init.normal_(torch.empty(1), std=-1)
        assert _is_ours()
    assert state() == before


def test_other_threads_keep_torchs_values():
    theirs = _seeded(captured_at_import)
    with patched_init(), ThreadPoolExecutor(1) as other:
        assert torch.equal(other.submit(_seeded, captured_at_import).result(), theirs)


def test_threads_may_leave_in_any_order():
    entered, may_check = threading.Event(), threading.Event()

    def outlast():
        with patched_init():
            entered.set()
            may_check.wait(60)
            return _is_ours()

    with ThreadPoolExecutor(1) as other:
        with patched_init():
            future = other.submit(outlast)
            entered.wait(60)
        ours_after_leaving = _is_ours()
        may_check.set()
        assert future.result()
    assert not ours_after_leaving


def test_a_function_that_another_library_wrapped_first_is_patched_too(monkeypatch):
    original = torch.nn.init.kaiming_normal_

    def wrapper(*args, **kwargs):
        return original(*args, **kwargs)

    monkeypatch.setattr(torch.nn.init, "kaiming_normal_", wrapper)
    monkeypatch.setitem(recording_patches._INITIALISERS, "kaiming_normal_", wrapper)
    with patched_init():
        assert _is_ours(torch.nn.init.kaiming_normal_)
    assert torch.nn.init.kaiming_normal_ is wrapper


def test_the_innermost_replacement_wins_and_can_reach_the_original():
    owner = SimpleNamespace(function=abs)
    with patched(owner, "function", lambda x: "outer"):
        with patched(owner, "function", lambda x: "inner") as original:
            assert (owner.function(-1), original(-1)) == ("inner", 1)
        assert owner.function(-1) == "outer"
    assert owner.function is abs


def test_an_inherited_method_is_patched_and_inherited_again():
    class Base:
        def name(self):
            return "base"

    class Child(Base):
        pass

    with patched(Child, "name", lambda self: type(self).__name__):
        assert (Child().name(), Base().name()) == ("Child", "base")
    assert "name" not in vars(Child)
