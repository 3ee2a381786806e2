import pytest

from tests.support.eager import assert_like_eager
from tests.zoo.models import TYPES, constructor


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", TYPES)
def test_every_type_is_like_eager(model_type):
    assert_like_eager(constructor(model_type))
