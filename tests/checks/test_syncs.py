import contextlib
import inspect
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shardinit import Sync, SyncError, detect_syncs, forbid_syncs
from tests.support.ranks import run_ranks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# In inference mode, a dispatch mode sees composite ops whole.
GRAD_MODES = [contextlib.nullcontext, torch.inference_mode]

# Each takes an invertible 3 x 3 matrix and three integers.
SYNCS = [
    ("item", lambda x, i: x[0, 0].item()),
    ("item", lambda x, i: bool(x.any())),
    ("item", lambda x, i: float(x.sum())),
    ("item", lambda x, i: x[: i[1]]),
    ("item", lambda x, i: x[i[1]]),
    ("item", lambda x, i: range(i[1])),
    ("item", lambda x, i: 2 in i),
    ("item", lambda x, i: torch.tensor([[1.0, x[0, 0]]])),
    ("item", lambda x, i: torch.as_tensor(data=(i[0], i[1]))),
    ("equal", lambda x, i: torch.equal(x, x)),
    ("allclose", lambda x, i: torch.allclose(x, x)),
    ("nonzero", lambda x, i: x.nonzero()),
    ("nonzero", lambda x, i: torch.where(x > 0)),
    ("nonzero", lambda x, i: torch.argwhere(x)),
    ("unique", lambda x, i: i.unique()),
    ("unique_consecutive", lambda x, i: i.unique_consecutive()),
    ("bincount", lambda x, i: i.bincount()),
    ("masked_select", lambda x, i: x.masked_select(x > 0)),
    ("index", lambda x, i: x[x > 0]),
    ("index", lambda x, i: x[:, i > 0]),
    ("index_put_", lambda x, i: x.__setitem__(i > 0, x[0].clone())),
    ("index_put_", lambda x, i: x.index_put_((x > 0,), x.sum(), accumulate=True)),
    ("repeat_interleave", lambda x, i: x.repeat_interleave(i, dim=0)),
    ("linalg_check_errors", lambda x, i: torch.linalg.inv(x)),
    ("linalg_check_errors", lambda x, i: torch.linalg.cholesky(x)),
    ("linalg_eigh", lambda x, i: torch.linalg.eigh(x)),
    ("linalg_svd", lambda x, i: torch.linalg.svd(x)),
    ("tolist", lambda x, i: x.tolist()),
    ("cpu", lambda x, i: x.cpu()),
    ("repr", lambda x, i: print(x)),
    ("format", lambda x, i: f"{x}"),
    ("format", lambda x, i: f"{x.sum():.2f}"),
]
NOT_SYNCS = [
    lambda x, i: (x @ x).relu().sum(),
    lambda x, i: x[i],
    lambda x, i: (torch.as_tensor(x), torch.tensor([1, 2]), torch.stack([i[0], i[1]])),
    lambda x, i: x[1, 1:],
    lambda x, i: x.__setitem__(i, x.clone()),
    lambda x, i: x.__setitem__(x > 0, 0.0),
    lambda x, i: x.masked_fill(x > 0, 0.0),
    lambda x, i: torch.where(x > 0, x, 0.0),
    lambda x, i: x.repeat_interleave(i, dim=0, output_size=3),
    lambda x, i: x.repeat_interleave(2),
    lambda x, i: torch._assert_async(x.any()),
    lambda x, i: torch.linalg.inv_ex(x),
    lambda x, i: F.one_hot(i, 3),
    lambda x, i: F.cross_entropy(x, i),
    lambda x, i: x.to(i.device, torch.float64),
    lambda x, i: (x.shape, x.numel(), len(x), x.device),
    lambda x, i: repr(torch.empty(3, device="meta")),
]


def inputs(device):
    return 2 * torch.eye(3, device=device), torch.arange(3, device=device)


def this_line():
    return inspect.currentframe().f_back.f_lineno


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grad_mode", GRAD_MODES)
@pytest.mark.parametrize(("op", "call"), SYNCS)
def test_a_sync_is_listed_once_at_its_line_and_refused(op, call, grad_mode, device):
    with grad_mode():
        arguments = inputs(device)
        with detect_syncs(device=device) as syncs:
            call(*arguments)
        assert syncs == [Sync(op, __file__, call.__code__.co_firstlineno)]
        arguments = inputs(device)
        with pytest.raises(SyncError, match=f"test_syncs.py:.*{op}"), forbid_syncs(device=device):
            call(*arguments)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grad_mode", GRAD_MODES)
@pytest.mark.parametrize("call", NOT_SYNCS)
def test_other_ops_pass(call, grad_mode, device):
    with grad_mode():
        arguments = inputs(device)
        with forbid_syncs(device=device):
            call(*arguments)


def test_conversions_to_numpy_and_one_hot_without_a_size_are_syncs():
    x, i = inputs("cpu")
    with detect_syncs(device="cpu") as syncs:
        x.numpy()
        np.asarray(x)
        F.one_hot(i)
    assert [sync.op for sync in syncs[:3]] == ["numpy", "numpy", "item"]


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad.tolist()
        ReadsInBackward.line = this_line() - 1
        return grad * grad.sum().item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "run",
    [lambda y, x: y.backward(), lambda y, x: torch.autograd.grad(y, x)],
    ids=["backward", "grad"],
)
def test_syncs_in_a_custom_backward_are_found(run, device):
    x = torch.ones(3, device=device, requires_grad=True)
    with detect_syncs(device=device) as outer, detect_syncs(device=device) as inner:
        run(ReadsInBackward.apply(x).sum(), x)
    line = ReadsInBackward.line
    assert inner == outer == [Sync("tolist", __file__, line), Sync("item", __file__, line + 2)]
    with pytest.raises(SyncError, match="tolist"), forbid_syncs(device=device):
        run(ReadsInBackward.apply(x).sum(), x)


@pytest.mark.parametrize("device", DEVICES)
def test_a_sync_in_torchs_own_backward_points_to_the_call(device):
    x = torch.ones(3, device=device, requires_grad=True)
    loss = x[x > 0].sum()
    with detect_syncs(device=device) as syncs:
        loss.backward()
    assert [(sync.filename, sync.lineno) for sync in syncs] == [(__file__, this_line() - 1)]
    assert x.grad.tolist() == [1, 1, 1]


@pytest.mark.skipif(torch.__version__ < "2.12", reason="the older sampler has no rejection loop")
def test_torchs_trunc_normal_is_flagged():
    weight = torch.empty(8, 8)
    with detect_syncs(device="cpu") as syncs:
        nn.init.trunc_normal_(weight)
    assert set(syncs) == {Sync("item", __file__, this_line() - 1)}


@pytest.mark.parametrize("decorator", [forbid_syncs(device="cpu"), forbid_syncs])
def test_forbid_syncs_decorates_a_function(decorator):
    @decorator
    def total(x, read):
        return x.sum().item() if read else x.sum()

    x = torch.ones(
        2, device="cuda" if decorator is forbid_syncs and torch.cuda.device_count() else "cpu"
    )
    for _ in range(2):
        with pytest.raises(SyncError):
            total(x, read=True)
        assert total(x, read=False).item() == 2
    assert total.__name__ == "total"


def test_other_threads_and_later_code_are_left_alone():
    results = []
    with forbid_syncs(device="cpu"):
        thread = threading.Thread(target=lambda: results.append(torch.ones(1).tolist()))
        thread.start()
        thread.join()
    assert results == [torch.ones(1).tolist()]


def test_watching_does_not_change_a_training_step():
    def step():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        layer(torch.randn(2, 3, 8)).square().sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    with forbid_syncs(device="cpu"):
        watched = step()
    assert all(map(torch.equal, watched, step()))


def sharded_step():
    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    with detect_syncs(device="cpu") as syncs:
        model(torch.ones(2, 4)).sum().backward()
        model.weight.grad.sum().item()
    return [sync.op for sync in syncs]


def test_an_fsdp_step_has_only_the_users_sync():
    assert run_ranks(2, sharded_step) == [["item"]] * 2


def test_a_device_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="device='cpu'"):
        forbid_syncs("cpu")


def test_what_would_check_nothing_is_refused():
    def generator():
        yield

    async def coroutine():
        pass

    for target in (generator, coroutine, ReadsInBackward):
        with pytest.raises(TypeError, match="nothing would be checked"):
            forbid_syncs()(target)
    with (
        pytest.raises(ValueError, match="'xla', which is not available"),
        forbid_syncs(device="xla"),
    ):
        pass


@pytest.mark.gpu
def test_on_cuda_cpu_tensors_are_ignored_and_kernels_are_seen():
    x, level = torch.ones(3, device="cuda"), torch.cuda.get_sync_debug_mode()
    with detect_syncs() as syncs:
        torch.ones(3).sum().item()
        x.to("cpu", non_blocking=True)
        assert syncs == []
        x.to("cpu")
        torch.ones(3).to("cuda")  # No rule knows that this waits.
    assert [sync.lineno for sync in syncs] == [this_line() - 2, this_line() - 1]
    with pytest.raises(SyncError), forbid_syncs():
        torch.ones(3).to("cuda")
    assert torch.cuda.get_sync_debug_mode() == level
