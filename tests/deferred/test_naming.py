"""The rule that names a draw, checked against keyed initialisers."""

import pytest
import torch
from torch import nn

import shardinit
from shardinit import Key, init
from tests.deferred.constructors import holding
from tests.support.bits import model_bytes, same_bits
from tests.support.eager import materialized
from tests.support.models import Net, llama


def drawn(name, *shape, std=1.0, dtype=None):
    return init.normal_(torch.empty(shape, dtype=dtype), std=std, key=Key(0, name))


def values(build):
    return dict(materialized(lambda: holding(build())).named_buffers())


def test_a_tensor_of_one_draw_is_the_initialiser_under_its_dotted_name():
    name = "model.layers.1.mlp.up_proj.weight"
    assert same_bits(materialized(llama).get_parameter(name), drawn(name, 50, 32, std=0.02))


def test_a_tie_takes_the_first_name():
    expected = drawn("model.embed_tokens.weight", 101, 32, std=0.02)
    expected[60] = 0
    assert same_bits(materialized(llama).lm_head.weight, expected)


def test_draws_before_the_last_full_overwrite_do_not_count():
    assert same_bits(values(lambda: torch.rand(5).normal_().normal_())["w"], drawn("w", 5))


def test_later_draws_are_numbered_in_the_order_that_they_were_made():
    def build():
        w = torch.empty(6, 4)
        w[4:].normal_()
        w[:4, 1:].t().normal_()
        w[:4, 0].normal_()
        return w

    w = values(build)["w"]
    assert same_bits(w[4:], drawn("w", 2, 4))
    assert same_bits(w[:4, 1:].t(), drawn("w#1", 3, 4))
    assert same_bits(w[:4, 0], drawn("w#2", 4))


def test_a_draw_that_only_parts_overwrite_still_counts():
    def build():
        w = torch.randn(4)
        w[:2].normal_()
        w[2:].normal_()
        return w

    assert same_bits(values(build)["w"], torch.cat([drawn("w#1", 2), drawn("w#2", 2)]))


def test_tensors_that_come_from_one_draw_share_it():
    def build():
        source = torch.randn(4, 3)
        return {"a": source[2:] * 2, "b": source + torch.randn(4, 3)}

    found = values(build)
    assert same_bits(found["a"], drawn("a", 4, 3)[2:] * 2)
    assert same_bits(found["b"], drawn("a", 4, 3) + drawn("b", 4, 3))


def test_parameters_name_a_draw_before_buffers_and_attributes():
    def build():
        module, source = nn.Module(), torch.randn(3)
        module.attribute = source.clone()
        module.register_buffer("buffer", source.clone())
        module.child = nn.ParameterDict({"p": source})
        return module

    model = materialized(build)
    assert same_bits(model.attribute, drawn("child.p", 3))
    assert same_bits(model.buffer, drawn("child.p", 3))


def test_a_key_of_the_constructors_own_is_kept():
    found = values(lambda: init.normal_(torch.empty(7), key=Key(0, "mine")))
    assert same_bits(found["w"], drawn("mine", 7))


def test_adding_a_layer_changes_no_other_value():
    short, long = model_bytes(materialized(Net)), model_bytes(materialized(lambda: Net(3)))
    assert short.items() < long.items()


def test_a_seed_that_torch_got_before_defer_does_not_matter():
    def values_after(seed):
        torch.manual_seed(seed)
        model = shardinit.defer(lambda: holding({"a": torch.randn(9), "b": torch.randperm(9)}))
        shardinit.materialize(model, seed=0)
        return model_bytes(model)

    assert values_after(1) == values_after(2)


def test_recording_and_materializing_leave_torchs_generator_alone():
    before = torch.get_rng_state()
    shardinit.materialize(shardinit.defer(lambda: holding(torch.randperm(9).float())), seed=0)
    shardinit.materialize(shardinit.defer(Net), seed=0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_one_seed_gives_one_model_in_every_dtype(dtype):
    found = values(lambda: torch.randn(40, 9, dtype=dtype))
    assert same_bits(found["w"], drawn("w", 40, 9).to(dtype))


def test_steps_after_a_draw_round_once():
    def by_hand(tensor):
        return tensor.erfinv_().mul_(0.02 * 2**0.5).clamp_(-2, 2)

    found = values(lambda: by_hand(torch.empty(2**18, dtype=torch.bfloat16).uniform_(-1, 1)))["w"]
    exact = by_hand(init.uniform_(torch.empty(2**18), -1, 1, key=Key(0, "w")))
    assert same_bits(found, exact.bfloat16())
    assert 0.02 * 4 < found.abs().max() < 0.02 * 6.5


def test_a_mask_sees_the_values_that_are_stored():
    def build():
        w = torch.randn(64, 64, dtype=torch.bfloat16)
        return {"w": w, "top": w == w.amax(1, keepdim=True), "gap": w.float() - w}

    found = values(build)
    assert torch.equal(found["top"], found["w"] == found["w"].amax(1, keepdim=True))
    assert not found["gap"].any()


def _two(prefixed):
    parts = {name: shardinit.defer(Net) for name in ("left", "right")}
    return nn.ModuleDict({n: shardinit.prefix(m, n) if prefixed else m for n, m in parts.items()})


def test_modules_that_were_deferred_apart_are_not_copies():
    with pytest.raises(shardinit.RecordingError, match=r"left.embed.weight and right.*\n.*prefix"):
        shardinit.materialize(_two(prefixed=False), seed=0)


def test_prefix_gives_the_values_of_deferring_together():
    model = _two(prefixed=True)
    shardinit.materialize(model, seed=0)
    together = materialized(lambda: nn.ModuleDict({"left": Net(), "right": Net()}))
    assert model_bytes(model) == model_bytes(together)


def test_a_defer_inside_a_constructor_joins_the_outer_one():
    assert model_bytes(materialized(lambda: _two(prefixed=False))) == model_bytes(
        materialized(lambda: nn.ModuleDict({"left": Net(), "right": Net()}))
    )


def test_prefix_refuses_bad_input():
    with pytest.raises(ValueError, match="no recipes"):
        shardinit.prefix(Net(), "a")
    with pytest.raises(ValueError, match="name must"):
        shardinit.prefix(shardinit.defer(Net), "")
