"""Send each token to the ranks that hold its experts, for modules with no `ep_forward`."""

import inspect
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardinit.parallel.runtime.forwards import Forward

_INDEX_NAME = re.compile("ind|idx|ids|experts")


def can_dispatch(forward: Forward) -> bool:
    """Return whether `forward` takes hidden states, expert indices and weights, in that order."""
    names = list(inspect.signature(forward).parameters)
    return len(names) == 3 and _INDEX_NAME.search(names[1]) is not None


def dispatch(
    forward: Forward,
    group: dist.ProcessGroup,
    num_experts: int,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Return what `forward` would give with all the experts, though it sees only the local ones.

    It makes three all-to-alls, and the host waits for the token counts.
    """
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    top_k = top_k_index.shape[-1]
    _check_routing(tokens, top_k_index, top_k_weights)
    experts, order = top_k_index.flatten().sort(stable=True)
    sent = torch.bincount(experts, minlength=num_experts)
    if len(sent) > num_experts:
        raise ValueError(f"A token is routed to expert {len(sent) - 1} of {num_experts}.")
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    counts = torch.stack([sent, received]).view(2, group.size(), -1)
    sent_to, received_from = counts.sum(-1).tolist()

    rows = _exchange(tokens[order // top_k], sent_to, received_from, group)
    local_ids = torch.arange(counts.shape[-1], device=rows.device).repeat(group.size())
    ids = local_ids.repeat_interleave(received, output_size=len(rows))
    rows = _exchange(_run_local(forward, rows, ids), received_from, sent_to, group)

    chosen = rows[order.argsort()].view(len(tokens), top_k, rows.shape[-1])
    output: Tensor = (chosen * top_k_weights.reshape(len(tokens), top_k, 1)).sum(1)
    return output.to(rows.dtype).view(*hidden_states.shape[:-1], rows.shape[-1])


def local_columns(rows: Tensor, num_experts: int, group: dist.ProcessGroup) -> Tensor:
    """Trade this rank's rows of a matrix for its experts' whole columns, in one all-to-all.

    Column `j` of the matrix belongs to expert `j % num_experts`.
    """
    ranks = group.size()
    by_rank = rows.reshape(len(rows), -1, ranks, num_experts // ranks).movedim(2, 0)
    counts = [len(rows)] * ranks
    columns: Tensor = _exchange(by_rank.reshape(ranks * len(rows), -1), counts, counts, group)
    return columns


def _check_routing(tokens: Tensor, index: Tensor, weights: Tensor) -> None:
    fits = index.shape == weights.shape and index.shape[:-1].numel() == len(tokens)
    if index.is_floating_point() or not fits:
        raise ValueError(
            f"For {len(tokens)} tokens, the dispatcher needs integer indices and weights, both of "
            f"shape (tokens, top_k). Got {index.dtype} {tuple(index.shape)} and "
            f"{tuple(weights.shape)}. Give the experts an ep_forward method."
        )


def _run_local(forward: Forward, rows: Tensor, ids: Tensor) -> Tensor:
    count = len(rows)
    if count == 0:  # a dummy row keeps this rank in the collectives of backward
        rows, ids = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), ids.new_zeros(1)
    output: Tensor = forward(rows, ids[:, None], rows.new_ones(len(rows), 1))
    return output.reshape(len(rows), -1)[:count]


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows, whose backward is the opposite one."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.opposite = received, sent, group
        output = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group=group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.opposite), None, None, None


_exchange: Forward = _Exchange.apply
