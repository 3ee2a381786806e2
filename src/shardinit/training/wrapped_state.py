"""An optimiser's state that has no global form, as plain data: quantised, or a partial sum.

A step names a tensor subclass, but never imports one. The class must be among torch's safe
globals, as for `torch.load(weights_only=True)`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardinit._torch import WrapperSpec, local_tensor, take_apart
from shardinit.errors import CheckpointError
from shardinit.exchange import has_plain_values


def is_wrapped(value: object) -> bool:
    """Return whether `value` is a tensor that can only be stored by its parts."""
    if isinstance(value, DTensor):
        return any(each.is_partial() for each in value.placements) or is_wrapped(
            local_tensor(value)
        )
    return isinstance(value, Tensor) and not has_plain_values(value) and bool(take_apart(value))


def unwrapped(tensor: Tensor, parameter: Tensor) -> Any:
    """Return this rank's parts of a tensor in the state of `parameter`, or else the tensor."""
    if isinstance(tensor, DTensor):
        if not isinstance(parameter, DTensor) or parameter.device_mesh != tensor.device_mesh:
            return tensor
        as_parameter = tensor.placements == parameter.placements
        if not as_parameter and {*map(type, tensor.placements)} - {Shard, Replicate, Partial}:
            return tensor
        return {
            "placements": None if as_parameter else list(map(_described, tensor.placements)),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "local": unwrapped(local_tensor(tensor), parameter),
        }
    if (parts := take_apart(tensor)) is None:
        return tensor
    spec, inner = parts
    _safe_class(name := _name_of(spec.kind))
    return {
        "class": name,
        "context": spec.context,
        "shape": list(spec.shape),
        "strides": list(spec.strides),
        "inner": {key: unwrapped(part, parameter) for key, part in inner.items()},
    }


def check_classes(parts: Any) -> None:
    """Raise if `wrapped` would not find a class that `parts` name."""
    if isinstance(parts, dict):
        if "class" in parts:
            _safe_class(parts["class"])
        for inner in parts["inner"].values() if "class" in parts else [parts["local"]]:
            check_classes(inner)


def wrapped(parts: Any, parameter: Any) -> Tensor:
    """Return the tensor that `unwrapped` got."""
    if isinstance(parts, Tensor):
        return parts
    shape, strides = torch.Size(parts["shape"]), tuple(parts["strides"])
    if "class" in parts:
        spec = WrapperSpec(_safe_class(parts["class"]), parts["context"], shape, strides)
        return spec.build({key: wrapped(part, parameter) for key, part in parts["inner"].items()})
    local, described = wrapped(parts["local"], parameter), parts["placements"]
    placements = parameter.placements if described is None else list(map(_placement, described))
    mesh = parameter.device_mesh
    whole = DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)
    return whole.to(local.device)  # under CPU offload, that is not the mesh's


def _described(placement: Placement) -> int | str | None:
    return (
        placement.reduce_op if isinstance(placement, Partial) else getattr(placement, "dim", None)
    )


def _placement(described: int | str | None) -> Placement:
    if described is None:
        return Replicate()
    return Partial(described) if isinstance(described, str) else Shard(described)


def _name_of(kind: type) -> str:
    """Return the package and the name, since libraries move classes between their modules."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _safe_class(name: str) -> type:
    for each in torch.serialization.get_safe_globals():
        kind = each[0] if isinstance(each, tuple) else each
        if isinstance(kind, type) and issubclass(kind, Tensor) and _name_of(kind) == name:
            return kind
    raise CheckpointError(
        f"The optimiser's state has a {name}, which is not among torch's safe globals. If you "
        "trust the class, pass it to torch.serialization.add_safe_globals first."
    )
