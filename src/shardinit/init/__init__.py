"""The initialisers of `torch.nn.init`, with values that do not depend on the layout.

    shardinit.init.normal_(weight, std=0.02, key=shardinit.Key(0, "weight"))

`weight` may be a plain tensor, a `DTensor` or a `ShardedTensor`, and only this rank's part is
written. With `key=` there is no collective. Without it, the seed comes from torch's generator on
the first rank. For a plain tensor that is a part of a larger one, pass `window=`.
"""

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
from shardinit.init.fans import UsedFans, note_fans, take_fans
from shardinit.init.keys import deferred_keys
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
