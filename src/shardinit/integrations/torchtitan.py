"""Follow the slices that torchtitan cuts from its parameters with `spmd_types.shard`.

That is a custom op, which a recording would otherwise take for a computation on the whole tensor.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardinit.recording import Decomposition


def _own_slice(arguments: Mapping[str, Any]) -> Tensor:
    whole: Tensor = arguments["x"]
    dim, rank = arguments["split_dim"], int(arguments["rank"])
    if arguments["stack"]:
        return whole.select(dim, rank)
    return whole.chunk(arguments["world_size"], dim)[rank]


def _is_even(out: Tensor, arguments: Mapping[str, Any]) -> bool:
    """On the meta device, the op gives an uneven slice the wrong shape."""
    return bool(arguments["x"].shape[arguments["split_dim"]] % arguments["world_size"] == 0)


DECOMPOSITIONS = {
    "spmd_types.replicate_to_varying": Decomposition(
        lambda out, arguments: out.copy_(_own_slice(arguments)), _is_even
    )
}
