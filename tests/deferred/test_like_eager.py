import pytest

from tests.deferred.constructors import CONSTRUCTORS
from tests.support.eager import assert_like_eager


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_a_constructor_means_what_it_means_in_eager_mode(name):
    assert_like_eager(CONSTRUCTORS[name])
