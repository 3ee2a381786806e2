"""Plain shards on real ranks give the values, files and fingerprint of one process."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardinit
from shardinit import CheckpointError
from tests.support.bits import same_bits
from tests.support.plain_shards import mark, windows_of
from tests.support.ranks import run_ranks


class Model(nn.Module):
    """Part `part` of `parts`, in each way that a plain tensor can be split."""

    def __init__(self, part=0, parts=1):
        super().__init__()
        size = 64 // parts
        start = part * size
        self.rows = nn.Parameter(torch.randn(size, 96))
        self.columns = nn.Parameter(torch.rand(8, size))
        self.gated = nn.Parameter(torch.randn(2 * size, 4))
        self.with_shared = nn.Parameter(torch.randn(size + 8, 4))
        self.norm = nn.Parameter(torch.ones(4))
        self.register_buffer("counts", torch.zeros(size))
        self.tied = self.rows
        if parts > 1:
            mark(self.rows, (64, 96), 0, (start,))
            mark(self.columns, (8, 64), 1, (start,))
            mark(self.gated, (128, 4), 0, (start, 64 + start))
            mark(self.counts, (64,), 0, (start,))
            vars(self.with_shared).update(  # every rank has the last 8 rows
                global_shape=(72, 4),
                global_offsets=((start, 0), (64, 0)),
                local_offsets=((0, 0), (size, 0)),
                local_sizes=((size, 4), (8, 4)),
            )


def built(parts, **options):
    model = shardinit.defer(Model, dist.get_rank() % parts if parts > 1 else 0, parts)
    shardinit.materialize(model, seed=0, **options)
    return model


def assert_part_of(model, whole):
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert same_bits(tensor, windows_of(whole.state_dict()[name], tensor)), name


def train(model, optimizer):
    optimizer.zero_grad()
    sum((parameter * parameter).sum() for parameter in model.parameters()).backward()
    optimizer.step()
    model.counts += 1


def _check_same_model(folder, world):
    whole = built(1)
    for parts in (2, 4):
        model = built(parts, process_group=world)
        assert_part_of(model, whole)
        assert shardinit.fingerprint(model, process_group=world) == shardinit.fingerprint(whole)
        assert shardinit.audit(model, process_group=world) == []
        shardinit.save(model, out := folder / str(parts))
        saved = load_file(out / "model.safetensors")
        assert all(same_bits(saved[name], tensor) for name, tensor in whole.named_parameters())
        assert_part_of(built(6 - parts, checkpoint=out, process_group=world), whole)
        other = Model(dist.get_rank() % (6 - parts), 6 - parts)
        assert_part_of(shardinit.load(other, model, process_group=world), whole)


def _check_faults(folder, world):
    rank, model = dist.get_rank(), built(2)
    for check in (shardinit.fingerprint, shardinit.audit):
        with pytest.raises(ValueError, match=r"rows \(they hold 3,072 of .*process_group="):
            check(model)
    model.gated.data += rank == 3
    with pytest.raises(CheckpointError, match=r"gated\[32:64, 0:4\] \(other .* ranks 1 and 3"):
        shardinit.save(model, folder / "drifted")
    model.columns.data.copy_(torch.arange(256.0).view(8, 32))
    model.rows.data[0, 0] = 1e6 if rank % 2 else 0
    found = {(each.name, each.kind) for each in shardinit.audit(model, process_group=world)}
    assert found == {
        ("gated", "replica_mismatch"),
        ("columns", "duplicate_shards"),
        ("rows", "outliers"),
    }
    model = built(2)
    mark(model.rows, (64, 96), 0, (16 * (rank % 2),))
    with pytest.raises(ValueError, match=r"rows \(different windows overlap"):
        shardinit.save(model, folder / "overlapping")


def _check_resuming(folder):
    whole = built(1)
    reference = torch.optim.AdamW(whole.parameters())
    for step, parts in enumerate([2, 4, 1, 2]):
        model = shardinit.defer(Model, dist.get_rank() % parts, parts)
        optimizer = torch.optim.AdamW(model.parameters())
        with shardinit.Checkpoints(folder / "run", model, {"optimizer": optimizer}) as run:
            run.resume(seed=0)
            train(model, optimizer)
            run.save(step + 1)
        train(whole, reference)
        assert_part_of(model, whole)
        for part, full in zip(model.parameters(), whole.parameters(), strict=True):
            expected = windows_of(reference.state[full]["exp_avg"], part)
            assert same_bits(optimizer.state[part]["exp_avg"], expected)


def _check_factored_state(folder):
    def run(name, parts, step):
        model = shardinit.defer(Model, dist.get_rank() % parts, parts)
        optimizer = torch.optim.Adafactor([model.rows])
        with shardinit.Checkpoints(folder / name, model, {"optimizer": optimizer}) as steps:
            steps.resume(seed=0)
            if step:
                train(model, optimizer)
                steps.save(step)
        return optimizer.state[model.rows]["col_var"]

    assert same_bits(run("factored", 2, 1), run("factored", 2, None))
    run("whole", 1, 1)
    for name in ("factored", "whole"):
        with pytest.raises(CheckpointError, match="Shard the model as"):
            run(name, 4, None)


def _check_all(folder):
    _check_same_model(folder, dist.group.WORLD)
    _check_faults(folder, dist.group.WORLD)
    _check_resuming(folder)
    _check_factored_state(folder)


def test_every_job_takes_plain_shards_and_their_replicas(tmp_path):
    run_ranks(4, _check_all, tmp_path)
