"""Gradient clipping for parameters that lie on several meshes."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shardinit._torch import foreach_mul_
from shardinit.parallel.runtime.forwards import to_local

_Spread = tuple[DeviceMesh | None, tuple[int, ...]]  # a mesh, and the axes that split a tensor


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pipeline_group: dist.ProcessGroup | None = None,
    copies: Tensor | Iterable[Tensor] = (),
) -> Tensor:
    """Clip as `torch.nn.utils.clip_grad_norm_` does, for gradients on any mix of meshes or none.

    Replicas count once. Every rank must call it: it makes one small all-reduce for each axis of
    each mesh that splits a gradient.

    Args:
        parameters: The tensors whose gradients are scaled in place.
        max_norm: The largest total norm to allow.
        norm_type: The order of the norm. It may be infinite.
        error_if_nonfinite: Whether to raise if the total norm is NaN or infinite.
        foreach: Whether to use torch's foreach ops. By default, where they are supported.
        pipeline_group: Ranks that hold different parameters of one model. Their norms are
            combined.
        copies: Those of `parameters` that another stage counts, such as a tied embedding whose
            gradient you have summed over two stages. They are scaled, and add nothing to the norm.

    Returns:
        The total norm before clipping: a plain tensor, equal on every rank.

    Raises:
        ValueError: If `norm_type` is not positive, with `DTensor` gradients or `pipeline_group`;
            or if `copies` are not among `parameters`, or come without `pipeline_group`.
        RuntimeError: If `error_if_nonfinite` is set, and the total norm is not finite.

    Examples:
        >>> weight = nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> shardinit.clip_grad_norm_([weight], max_norm=1.0)
        tensor(5.)
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    copies = [copies] if isinstance(copies, Tensor) else list(copies)
    if copies and (pipeline_group is None or not {*tensors}.issuperset(copies)):
        raise ValueError(
            "copies must be some of parameters, which another rank of pipeline_group counts. Take "
            "them from the model after sharding, and pass pipeline_group."
        )
    grads = [tensor.grad for tensor in tensors if tensor.grad is not None]
    uncounted = {id(copy.grad) for copy in copies}
    is_plain = not any(isinstance(grad, DTensor) for grad in grads)
    if is_plain and pipeline_group is None:
        return torch.nn.utils.clip_grad_norm_(
            (tensor for tensor in tensors), max_norm, norm_type, error_if_nonfinite, foreach
        )
    if not (norm_type := float(norm_type)) > 0:
        raise ValueError(f"norm_type must be positive or inf for sharded gradients: {norm_type}.")
    total = _total_norm([grad for grad in grads if id(grad) not in uncounted], norm_type, foreach)
    if pipeline_group is not None:
        total = total.to(_device_type(tensors), torch.float64)  # stages may differ in dtype
        total = _over_ranks(total, pipeline_group, norm_type).float()
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {norm_type} of the gradients is non-finite, so it cannot be "
            "clipped. Pass error_if_nonfinite=False to scale by it anyway."
        )
    _scale_([to_local(grad) for grad in grads], (max_norm / (total + 1e-6)).clamp(max=1.0), foreach)
    return total


def _total_norm(grads: Sequence[Tensor], norm_type: float, foreach: bool | None) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (g.dtype.to_real() for g in grads), torch.float32)
    shards: dict[_Spread, list[Tensor]] = defaultdict(list)
    for grad in grads:
        spread, shard = _spread(grad)
        shards[spread].append(shard)
    norms = []
    for (mesh, axes), tensors in shards.items():
        filled = [tensor for tensor in tensors if tensor.numel()]
        norm = torch.nn.utils.get_total_norm(filled, norm_type, foreach=foreach)
        # An offloaded gradient is on the CPU, where the mesh's backend may not reach.
        norm = norm.to(tensors[0].device if mesh is None else mesh.device_type, dtype)
        for axis in axes:
            assert mesh is not None
            norm = _over_ranks(norm, mesh.get_group(axis), norm_type)
        norms.append(norm)
    return torch.nn.utils.get_total_norm(norms, norm_type)


def _spread(grad: Tensor) -> tuple[_Spread, Tensor]:
    if not isinstance(grad, DTensor):
        return (None, ()), grad
    mesh, placements = grad.device_mesh, grad.placements
    if any(placement.is_partial() for placement in placements):
        placements = tuple(Replicate() if p.is_partial() else p for p in placements)
        grad = grad.redistribute(placements=placements)
    axes = [i for i, p in enumerate(placements) if not p.is_replicate() and mesh.size(i) > 1]
    return (mesh, tuple(axes)), to_local(grad)


def _over_ranks(norm: Tensor, group: dist.ProcessGroup, norm_type: float) -> Tensor:
    """Return the norm of the ranks' norms. It gathers by a sum, since a maximum may lose a NaN."""
    norms = norm.new_zeros(group.size())
    norms[group.rank()] = norm
    dist.all_reduce(norms, group=group)
    total: Tensor = torch.linalg.vector_norm(norms, norm_type)
    return total


def _scale_(shards: Sequence[Tensor], factor: Tensor, foreach: bool | None) -> None:
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for shard in shards:
        alike[shard.device, shard.dtype].append(shard)
    for (device, _), tensors in alike.items():
        local_factor = factor.to(device)
        if foreach is False:
            for tensor in tensors:
                tensor.mul_(local_factor)
        else:
            foreach_mul_(tensors, local_factor)


def _device_type(tensors: Sequence[Tensor]) -> str:
    kinds = (
        t.device_mesh.device_type if isinstance(t, DTensor) else t.device.type for t in tensors
    )
    return next(kinds, "cpu")
