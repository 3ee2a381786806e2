import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from tests.support.eager import assert_like_eager
from tests.zoo.models import LEFT_OUT, PATIENCE, TYPES, class_of, constructor

# Between them: ties, padding rows, experts, state spaces, weight norm, batch norm, QR, NumPy
# tables, values read back with item(), and draws made by hand.
SAMPLE = (
    "bart bert clip encodec gemma3 gpt2 llama mamba2 marian mixtral phi3 "
    "qwen2_vl qwen3_next recurrent_gemma resnet rwkv swin t5 vit_mae whisper xlnet"
)


@pytest.mark.parametrize("model_type", SAMPLE.split())
def test_a_varied_sample_is_like_eager(model_type):
    assert_like_eager(constructor(model_type), patience=PATIENCE)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", TYPES)
def test_every_type_is_like_eager(model_type):
    assert_like_eager(constructor(model_type), patience=PATIENCE)


def test_every_type_is_listed_or_left_out_for_a_reason():
    known = set(transformers.CONFIG_MAPPING.keys())
    assert not TYPES.keys() & LEFT_OUT.keys()
    assert TYPES.keys() | LEFT_OUT.keys() <= known
    # A type with no class of its own, such as the text tower of a larger model, needs no line.
    assert not [name for name in known - TYPES.keys() - LEFT_OUT.keys() if class_of(name)]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model_type", [t for t, why in LEFT_OUT.items() if "default config" in why]
)
def test_a_config_that_is_said_to_fail_does_so_without_shardinit(model_type):
    model_class = class_of(model_type)
    errors = (AttributeError, KeyError, StrictDataclassError, TypeError, ValueError)
    with pytest.raises(errors), torch.device("meta"):
        model_class(transformers.CONFIG_MAPPING[model_type]())
