"""Recomputation changes neither the loss nor a gradient of a model that is given a cache."""

import pytest
import torch
import transformers

import shardinit
from shardinit.parallel.runtime import recompute_
from tests.parallel import models
from tests.parallel.training import batch


def language_model(use_reentrant=None, model_type="llama", **options):
    model = shardinit.defer(models.Causal, model_type, **options)
    shardinit.materialize(model, seed=0)
    for layer in model.lm.model.layers if use_reentrant is not None else ():
        recompute_(layer, use_reentrant=use_reentrant)
    return model.lm.train()


def with_a_prefix(model):
    """As prefix tuning does."""
    shape = (2, 2, 8, 2, 3, model.config.head_dim)
    prefix = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    cache = transformers.DynamicCache(config=model.config)
    for index, (keys, values) in enumerate(prefix.tanh()):
        cache.update(keys, values, index)
    return model(batch(0), labels=batch(0), past_key_values=cache), [prefix]


def in_two_segments(model):
    return model(batch(1), labels=batch(1), past_key_values=model(batch(0)).past_key_values), []


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("run", [with_a_prefix, in_two_segments])
@pytest.mark.parametrize("options", [{}, {"model_type": "mistral", "sliding_window": 6}])
def test_a_cache_counts_as_without_recomputation(run, use_reentrant, options):
    seen, calls = [], []
    for model in (language_model(**options), language_model(use_reentrant, **options)):
        model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
        output, inputs = run(model)
        before = len(calls)
        output.loss.backward()
        grads = [tensor.grad for tensor in (*inputs, *model.parameters())]
        seen.append([output.loss, grads, output.past_key_values.get_seq_length()])
    torch.testing.assert_close(*seen)
    assert len(calls) > before, "nothing was computed again"


def test_a_cache_that_is_overwritten_is_refused():
    model = language_model(use_reentrant=False)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    with torch.no_grad():
        model(batch(0), past_key_values=cache)
    with pytest.raises(ValueError, match="overwrites tensors of its cache"):
        model(batch(1), past_key_values=cache)
    model(batch(1), labels=batch(1), use_cache=False).loss.backward()


def test_state_that_a_layer_keeps_in_attributes_is_put_back_for_the_second_run():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "lru_width": 8}
    config = transformers.RecurrentGemmaConfig(
        vocab_size=models.VOCAB, num_hidden_layers=3, **sizes
    )
    seen = []
    for is_recomputed in (False, True):
        torch.manual_seed(0)
        model = transformers.RecurrentGemmaForCausalLM(config)
        for layer in model.model.layers if is_recomputed else ():
            recompute_(layer, use_reentrant=False)
        model(batch(0), labels=batch(0)).loss.backward()
        state = model.model.layers[0].temporal_block.rg_lru.recurrent_states
        seen.append([state, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*seen)
