"""Our 14 initialisers under torch's names, and `patched_init`, which puts them in torch's place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType

import torch

from shardinit.init import constants, draws, orthogonal, sparse
from shardinit.init.patching import patched, rerouted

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

# Taken at import: libraries wrap these for a while, and their wrappers must keep working.
_TORCH_FUNCTIONS = {name: getattr(torch.nn.init, name) for name in INITIALISERS}


@contextmanager
def patched_init() -> Iterator[None]:
    """On this thread, send calls of `torch.nn.init`'s functions to `shardinit.init`.

    References taken earlier, as by `from torch.nn.init import normal_`, are sent there too.
    """
    with ExitStack() as patches:
        for name, ours in INITIALISERS.items():
            theirs = _TORCH_FUNCTIONS[name]
            if isinstance(theirs, FunctionType) and theirs.__closure__ is None:
                patches.enter_context(rerouted(theirs, ours))
            else:  # another library wrapped it before we were imported
                patches.enter_context(patched(torch.nn.init, name, ours))
        yield
