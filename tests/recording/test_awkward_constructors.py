"""Constructors that serialise tensors, trace, use threads, or call ops with no meta kernel."""

import ctypes
import operator
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.init import _no_grad_trunc_normal_
from torch.nn.utils import parametrizations

import shardinit
from shardinit import RecordingError
from shardinit.deferred.values import recipe_for
from tests.deferred.constructors import holding
from tests.support.bits import same_bits
from tests.support.eager import materialized
from tests.support.needs import needs_jit


def made(make):
    return materialized(lambda: holding(make())).w


def _after_batch_norm():
    norm = nn.BatchNorm1d(3).eval()
    return norm(torch.arange(6.0).view(2, 3)) + norm.running_var


KNOWN = {
    "pickle": lambda: pickle.loads(pickle.dumps(torch.arange(4.0)[1:])),
    "pickled_layer": lambda: pickle.loads(pickle.dumps(nn.LayerNorm(3))).weight,
    "sparse": lambda: torch.sparse_coo_tensor([[0, 1], [1, 2]], [1.0, 2.0], (3, 3)).to_dense(),
    "sobol": lambda: torch.quasirandom.SobolEngine(3).fast_forward(2).draw(8),
    "batch_norm": _after_batch_norm,
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_values_equal_torchs(name):
    assert same_bits(made(KNOWN[name]), KNOWN[name]())


def test_an_address_finds_ties_and_gives_ctypes_known_values():
    def build():
        weight, table = torch.randn(4, ctypes.sizeof(ctypes.c_int)), torch.arange(4.0)
        assert weight.data_ptr() == weight.t().data_ptr() != table.data_ptr()
        assert weight[1].data_ptr() - weight.data_ptr() == 16
        assert len({weight.data_ptr(), weight[0].data_ptr(), weight[1].data_ptr()}) == 2
        memory = ctypes.cast(table[1:].data_ptr(), ctypes.POINTER(ctypes.c_float))
        memory[0] = memory[2] * 2
        return table

    assert same_bits(made(build), build())


@pytest.mark.parametrize(("save", "load"), [(torch.save, torch.load), (save_file, load_file)])
def test_a_file_gets_values_or_is_not_written(save, load, tmp_path):
    def cached(make, path):
        save({"table": (table := make())}, path)
        return table

    table = made(lambda: cached(lambda: torch.arange(4.0) * 2, tmp_path / "known"))
    assert table.tolist() == load(tmp_path / "known")["table"].tolist() == [0, 2, 4, 6]
    with pytest.raises(RecordingError, match="needs random values"):
        made(lambda: cached(lambda: torch.randn(4), tmp_path / "random"))
    assert not (tmp_path / "random").exists()


def test_a_dummy_forward_in_eval_mode_leaves_the_statistics_alone():
    def build():
        body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()).eval()
        return body.append(nn.Linear(body(torch.zeros(1, 3, 8, 8)).shape[1], 2))

    model = materialized(build)
    assert (model[1].running_var.tolist(), model[3].in_features) == ([1] * 4, 144)


def test_least_squares_of_random_values():
    def build():
        target = torch.rand(6, 3)
        return holding({"b": target, "x": torch.linalg.lstsq(torch.eye(6, 4), target).solution})

    model = materialized(build)
    torch.testing.assert_close(model.x, model.b[:4])


@pytest.mark.parametrize("shape", [(8, 8), (8, 3)])
def test_the_orthogonal_parametrization(shape):
    weight = materialized(lambda: parametrizations.orthogonal(nn.Linear(*shape))).weight
    torch.testing.assert_close(weight @ weight.t(), torch.eye(shape[1]))


def test_torchs_private_sampler_may_be_imported_by_name():
    ours = made(lambda: _no_grad_trunc_normal_(torch.empty(99), 0.0, 1.0, -0.5, 0.5))
    assert same_bits(ours, made(lambda: nn.init.trunc_normal_(torch.empty(99), a=-0.5, b=0.5)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_layer():
    model = materialized(
        lambda: nn.Sequential(needs_jit().trace(nn.Linear(4, 2), torch.zeros(1, 4)))
    )
    plain = materialized(lambda: nn.Sequential(nn.Linear(4, 2)))
    assert same_bits(model(torch.ones(1, 4)), plain(torch.ones(1, 4)))

    def with_a_constant():
        shift = torch.ones(4)
        return needs_jit().trace(lambda x: x + shift, torch.zeros(4))

    with pytest.raises(RecordingError, match="as a constant"):
        shardinit.defer(with_a_constant)


def test_the_callers_no_grad_holds():
    model = shardinit.defer(nn.LayerNorm, 2)
    with torch.no_grad():
        shardinit.defer(lambda m: m.weight.mul_(2), model)
    shardinit.materialize(model)
    assert model.weight.tolist() == [2, 2]


def _in_a_thread(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("write", [nn.init.zeros_, nn.init.trunc_normal_, lambda w: w.data.zero_()])
def test_a_write_from_another_thread_is_refused(write):
    def build(run):
        layer = nn.Linear(2, 2)
        run(lambda: write(layer.weight))
        return layer

    with ThreadPoolExecutor(1) as pool, ThreadPool(1) as other:
        pool.submit(int).result()  # its thread is older than the recording
        for run in (
            _in_a_thread,
            lambda job: pool.submit(job).exception(),
            other.apply,
            lambda job: other.map(operator.call, [job]),
            lambda job: list(other.imap(func=operator.call, iterable=[job])),
        ):
            with pytest.raises(RecordingError, match="another thread"):
                shardinit.defer(build, run)


def test_only_a_tensor_that_names_the_cpu_asks_for_it():
    def build():
        model = nn.Linear(2, 2)
        model.named = torch.tensor([3, 2], device="cpu") + 1
        model.moved = torch.ones(2).cpu()
        model.beside = torch.ones(2, device=model.weight.device)
        return model

    model = shardinit.defer(build)
    asked = [recipe_for(t).on_cpu for t in (model.named, model.moved, model.beside, model.weight)]
    assert asked == [True, True, False, False]
