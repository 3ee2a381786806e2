"""Each private name of torch that `shardinit._torch` uses still does what we rely on."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from shardinit import _torch

aten = torch.ops.aten


class Ops(_torch.EagerDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def ops_of(work):
    with Ops() as mode:
        work()
    return mode.seen


def test_modes_can_be_paused_and_found():
    with Functions() as functions, Ops() as ops:
        assert _torch.is_mode_active(Ops)
        with _torch.no_modes():
            torch.ones(1)
        assert not ops.seen
        with _torch.no_function_modes():
            torch.ones(1)
    assert not _torch.is_mode_active(Ops)
    assert ops.seen == [aten.ones.default]
    assert torch.ones not in functions.seen


def test_backward_can_bypass_a_function_mode():
    leaf = torch.ones((), requires_grad=True)
    with Functions() as functions:
        _torch.without_overrides(torch.autograd.backward)(leaf * 3)
    assert leaf.grad == 3
    assert torch.autograd.backward not in functions.seen


def test_only_compiling_imports_the_compiler():
    program = """if True:
        import torch
        from shardinit import _torch

        class Mode(_torch.EagerDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                return func(*args, **kwargs or {})

        with Mode():
            torch.ones(1)
        hidden = _torch.uncompiled(lambda x: x + torch.compiler.is_dynamo_compiling())
        assert not _torch.is_compiler_imported()
        assert torch.compile(lambda x: hidden(x), backend="eager")(torch.zeros(())) == 0
        assert _torch.is_compiler_imported()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_compilers_deterministic_setting_is_restored():
    from torch._inductor import config

    with _torch.keeping_inductor_setting():
        config.deterministic = True
    assert not config.deterministic


def test_schemas_say_what_an_op_reads_and_writes():
    add = _torch.operator(aten.add.out)
    assert (add.written, add.unread, add.is_elementwise) == (("out",), ("out",), True)
    assert add.bind((1, 2), {"out": 3}) == {"self": 1, "other": 2, "alpha": 1, "out": 3}
    assert _torch.operator(aten.t.default).is_view
    assert _torch.operator(aten.erfinv_.default).is_elementwise
    assert _torch.operator(aten.nonzero.default).has_dynamic_shape
    assert "generator" in _torch.operator(aten.randperm.default).with_generator.names


def test_an_op_is_composite_only_if_eager_mode_decomposes_it():
    outer = _torch.operator(aten.outer.default)
    assert outer.is_composite
    assert aten.mul.Tensor in ops_of(lambda: outer.decompose((torch.ones(2), torch.ones(2)), {}))
    assert not _torch.operator(aten.mul.Tensor).is_composite
    assert not _torch.operator(aten.silu_backward.default).is_composite  # it has both kernels


def test_batch_norm_still_hides_its_writes():
    op, mean = aten.native_batch_norm.default, torch.zeros(1)
    op(torch.ones(2, 1), None, None, mean, torch.ones(1), True, 0.5, 1e-5)
    assert mean == 0.5
    assert "running_mean" in _torch.operator(op).written


def test_public_functions_arrive_as_the_private_ops():
    x = torch.ones(2)
    assert ops_of(x.double)[0].overloadpacket is _torch.TO_COPY
    checks = ops_of(lambda: torch.distributions.Normal(x, x, validate_args=True))
    assert _torch.IS_ALL_TRUE.default in checks
    assert _torch.operator(ops_of(x[0].item)[0]).public_name == "item"
    assert _torch.operator(ops_of(x.unique)[0]).public_name == "unique"
    assert _torch.operator(_torch.INDEX_PUT_IMPL.default).public_name == "index_put_"


def test_ops_with_no_public_name():
    with pytest.raises(RuntimeError, match="ours"):
        _torch.assert_async(torch.tensor(False), "ours")
    tensors = [torch.ones(1), torch.ones(2)]
    _torch.foreach_mul_(tensors, torch.tensor(2.0))
    assert torch.cat(tensors).tolist() == [2, 2, 2]


def test_wrappers_are_told_from_plain_subclasses():
    a, b = torch.ones(1), torch.ones(1)
    assert _torch.is_wrapper(TwoTensor(a, b))
    assert list(map(id, _torch.inner_tensors(TwoTensor(a, b)))) == [id(a), id(b)]
    assert _torch.has_own_data(nn.Parameter(a))
    assert not _torch.has_own_data(a.to_sparse())


def test_versions_count_writes_through_views_but_not_through_data():
    x = torch.ones(2)
    x[0].zero_()
    x.data.zero_()
    assert _torch.version(x) == 1
    _torch.reset_versions([x[1]])
    assert _torch.version(x) == 0


def test_a_plain_copy_is_a_leaf_of_the_same_class():
    class Tagged(nn.Parameter):
        pass

    original = Tagged(torch.ones(1))
    original.tag = 7
    copy = _torch.plain_like(original, torch.zeros(3))
    assert (type(copy), copy.tag, copy.is_leaf, copy.requires_grad) == (Tagged, 7, True, True)


def test_a_swap_keeps_the_object_and_its_hooks():
    weight, calls = nn.Parameter(torch.empty(2, device="meta")), []
    weight.register_hook(lambda grad: calls.append("grad"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    assert _torch.install_(weight, torch.ones(2)).is_meta
    weight.sum().backward()
    assert weight.tolist() == [1, 1]
    assert calls == ["grad", "after"]


def test_a_modules_dicts_are_its_live_state():
    module = nn.Module()
    _torch.parameter_dict(module)["a"] = a = nn.Parameter(torch.ones(1))
    _torch.buffer_dict(module)["b"] = b = torch.ones(1)
    _torch.child_dict(module)["c"] = c = nn.Identity()
    module.register_buffer("d", torch.ones(1), persistent=False)
    assert (module.a, module.b, module.c) == (a, b, c)
    assert set(_torch.non_persistent_buffers(module)) == {"d"}


def test_the_names_that_torch_adds_to_a_state_dict():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    assert list(Extra().state_dict()) == [_torch.EXTRA_STATE_KEY]
    wrappers = checkpoint_wrapper(Extra()), torch.compile(Extra())
    names = {name for wrapper in wrappers for name, _ in wrapper.named_children()}
    assert names | {FSDP_WRAPPED_MODULE} == _torch.WRAPPER_ATTRIBUTES


def test_attention_can_be_reset():
    attention = nn.MultiheadAttention(4, 2).requires_grad_(False)
    attention.in_proj_bias.fill_(1)
    _torch.reset_method(attention)()
    assert not attention.in_proj_bias.any()


def test_conversions_go_through_apply():
    layer, calls = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last), []
    _torch.intercept_apply(layer, lambda module, convert: calls.append(module) or convert())
    _torch.make_contiguous(layer, layer.weight)
    assert layer.weight.is_contiguous()
    nn.Sequential(layer).half().to_empty(device="cpu")
    _torch.intercept_apply(layer, None)
    layer.float()
    assert calls == [layer] * 3


def test_trunc_normal_ends_in_the_private_sampler():
    with _torch.replacing_trunc_normal(lambda *args, **kwargs: args[1:]):
        assert nn.init.trunc_normal_(torch.empty(1), 1, 2, 3, 4) == (1, 2, 3, 4)


def test_an_initialiser_is_replaced_through_earlier_references():
    earlier = nn.init.xavier_normal_
    with _torch.replacing_initialisers({"xavier_normal_": lambda tensor: "ours"}):
        assert earlier(torch.empty(2, 2)) == "ours"


class _Watcher(_torch.Watched):
    __slots__ = ()

    def on_skipped_write(self):
        self.was_skipped = True


@pytest.mark.parametrize("name", ["trunc_normal_", "orthogonal_", "sparse_", "dirac_"])
def test_a_watched_tensor_hears_of_the_initialisers_that_skip_it(name):
    weight = nn.Parameter(torch.empty([2] * (3 if name == "dirac_" else 2), device="meta"))
    _torch.watch(weight, _Watcher)
    getattr(nn.init, name)(weight, *[0.5] * (name == "sparse_"))
    # Torch 2.11 skips none of them, and so counts their writes itself.
    assert hasattr(weight, "was_skipped") or _torch.version(weight)


def test_a_watched_tensor_makes_true_parameters():
    class Tagged(nn.Parameter):
        pass

    for data in torch.ones(1), nn.Parameter(torch.ones(1)):
        _torch.watch(data, _Watcher)
        for kind in nn.Parameter, Tagged:
            _torch.unwatch(parameter := kind(data))
            assert (type(parameter), vars(parameter)) == (kind, {})


def test_observed_slots_see_what_hooks_miss():
    norm, seen = nn.BatchNorm1d(1), []
    _torch.observe_slots(norm, lambda name, old, new: seen.append(name))
    norm.to_empty(device="meta")
    _torch.observe_slots(norm, None)
    norm.to_empty(device="cpu")
    assert seen == list(norm.state_dict())


def test_a_forward_can_be_told():
    layer, seen = nn.Identity(), []
    layer.register_forward_hook(lambda *_: seen.append(_torch.in_forward()))
    layer(None)
    assert (seen, _torch.in_forward()) == ([True], False)


def test_containers_are_flattened_and_rebuilt():
    leaves, rebuild = _torch.flatten({"a": [1, (2,)]})
    assert rebuild([leaf + 1 for leaf in leaves]) == {"a": [2, (3,)]}
