"""The initialisers of `torch.nn.init`, with values that do not depend on the layout."""

from torch.nn.init import calculate_gain

from shardinit.init.constants import constant_, dirac_, eye_, ones_, zeros_
from shardinit.init.draws import (
    bits_,
    kaiming_normal_,
    kaiming_uniform_,
    normal_,
    trunc_normal_,
    uniform_,
    xavier_normal_,
    xavier_uniform_,
)
from shardinit.init.keys import deferred_keys, read_generator
from shardinit.init.legacy import LAYOUT_DEPENDENT, USE_TRUNC_NORMAL, legacy_trunc_normal_
from shardinit.init.orthogonal import orthogonal_
from shardinit.init.redirect import patched_init
from shardinit.init.sparse import sparse_
from shardinit.init.strings import create_init_fn, is_legacy

__all__ = [
    "bits_",
    "calculate_gain",
    "constant_",
    "create_init_fn",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "legacy_trunc_normal_",
    "normal_",
    "ones_",
    "orthogonal_",
    "patched_init",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]
