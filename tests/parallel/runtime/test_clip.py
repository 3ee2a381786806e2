"""Clipping over pipeline stages gives what it gives in one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardinit
from tests.support.ranks import fake_rank, run_ranks


def with_gradient(*values):
    parameter = nn.Parameter(torch.zeros(len(values)))
    parameter.grad = torch.tensor(values)
    return parameter


def _clip_a_stage():
    rank = dist.get_rank()
    tied, own = with_gradient(1.0, 2.0), with_gradient(3.0 + rank)
    norm = shardinit.clip_grad_norm_(
        [tied, own], 1.0, pipeline_group=dist.group.WORLD, copies=[tied] if rank else []
    )
    return norm, tied.grad, own.grad


def test_copies_that_no_other_stage_could_count_are_refused():
    weight, stale = with_gradient(3.0), with_gradient(3.0)
    with fake_rank(0, 2):
        for copies, group in ((weight, None), (stale, dist.group.WORLD)):
            with pytest.raises(ValueError, match="copies must be some of parameters"):
                shardinit.clip_grad_norm_(weight, 1.0, pipeline_group=group, copies=copies)
    assert weight.grad.item() == 3


def test_a_weight_that_two_stages_share_counts_once():
    tied, *own = with_gradient(1.0, 2.0), with_gradient(3.0), with_gradient(4.0)
    norm = torch.nn.utils.clip_grad_norm_([tied, *own], 1.0)
    expected = [(norm, tied.grad, parameter.grad) for parameter in own]
    torch.testing.assert_close(run_ranks(2, _clip_a_stage), expected)
