import pytest

from tests.support.eager import assert_like_eager
from tests.zoo.models import TYPES, constructor

# Between them: ties, padding rows, experts, state spaces, weight norm, batch norm, QR, NumPy
# tables, values read back with item(), and draws made by hand.
SAMPLE = (
    "bart bert clip encodec gemma3 gpt2 llama mamba2 marian mixtral phi3 "
    "qwen2_vl qwen3_next recurrent_gemma resnet rwkv swin t5 vit_mae whisper xlnet"
)


@pytest.mark.parametrize("model_type", SAMPLE.split())
def test_a_varied_sample_is_like_eager(model_type):
    assert_like_eager(constructor(model_type))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", TYPES)
def test_every_type_is_like_eager(model_type):
    assert_like_eager(constructor(model_type))
