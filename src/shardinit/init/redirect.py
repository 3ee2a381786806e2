"""Our 14 initialisers under torch's names, and `patched_init`, which puts them in torch's place."""

from collections.abc import Callable, Iterator

import torch

from shardinit._torch import interrupt_safe_context, replacing_initialisers
from shardinit.init import constants, draws, orthogonal, sparse

INITIALISERS: dict[str, Callable[..., torch.Tensor]] = {
    "constant_": constants.constant_,
    "dirac_": constants.dirac_,
    "eye_": constants.eye_,
    "kaiming_normal_": draws.kaiming_normal_,
    "kaiming_uniform_": draws.kaiming_uniform_,
    "normal_": draws.normal_,
    "ones_": constants.ones_,
    "orthogonal_": orthogonal.orthogonal_,
    "sparse_": sparse.sparse_,
    "trunc_normal_": draws.trunc_normal_,
    "uniform_": draws.uniform_,
    "xavier_normal_": draws.xavier_normal_,
    "xavier_uniform_": draws.xavier_uniform_,
    "zeros_": constants.zeros_,
}


@interrupt_safe_context
def patched_init() -> Iterator[None]:
    """A context that sends this thread's calls of `torch.nn.init` to `shardinit.init`.

    References taken earlier, as by `from torch.nn.init import normal_`, are sent there too.
    Tensor methods, such as `weight.normal_()`, are not.

    Examples:
        >>> with shardinit.patched_init():
        ...     theirs = nn.init.normal_(torch.empty(4), generator=torch.manual_seed(0))
        >>> ours = shardinit.init.normal_(torch.empty(4), generator=torch.manual_seed(0))
        >>> torch.equal(theirs, ours)
        True
    """
    with replacing_initialisers(INITIALISERS):
        yield
