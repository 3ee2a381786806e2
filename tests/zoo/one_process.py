"""Judge set-up code that was deferred, sharded and materialized, by the same code in one process.

Torch runs the code once if every bit agrees. Else it runs it with a second seed, to learn which
elements are random, and with more only while a tensor is in doubt.
"""

import traceback

import torch
import torch.distributed as dist

import shardinit
from tests.support.bits import same_bits, tensors_of, whole
from tests.support.eager import everything_in, seeded

_ROUNDS = (1, 2, 3, 8, 32)  # builds so far, at each look
_SIGMAS = 7
_SAMPLED = 2**16  # random elements of a tensor


def deferred_on_ranks(set_up, **options):
    model = seeded(lambda: shardinit.defer(set_up))
    real = [name for name, parameter in model.named_parameters() if not parameter.is_meta]
    assert not real, f"not deferred: {real}"
    if dist.is_initialized():
        shardinit.shard(model)
    shardinit.materialize(model, seed=0, **options)
    return model


def assert_as_in_one_process(set_up, tolerance=0.0, reference=None, **options):
    """Call it on every rank, or with no process group. Rank 0 is the judge.

    Names, dtypes, ties, `requires_grad` and modes are the same. So are the elements that no seed
    changes, and the others have the same mean and spread.
    """
    model = deferred_on_ranks(set_up, **options)
    ours = {name: whole(tensor) for name, tensor in everything_in(model).items()}
    if dist.is_initialized() and dist.get_rank():
        return model
    reference = reference or set_up
    eager = seeded(reference)
    mine, theirs = _outline(model), _outline(eager)
    assert mine == theirs, f"ours, then torch's: {sorted(mine - theirs)}, {sorted(theirs - mine)}"
    registered = tensors_of(eager)
    builds = {
        name: [tensor.detach()]
        for name, tensor in everything_in(eager).items()
        if name in registered or not tensor.is_meta  # loaders leave plain attributes on meta
    }
    done = 1
    for count in _ROUNDS:
        for seed in range(done, count):
            tensors = everything_in(seeded(reference, seed))
            for name in builds:
                builds[name].append(tensors[name].detach())
        done = count
        doubts = {name: _doubt(ours[name], found, tolerance) for name, found in builds.items()}
        builds = {name: builds[name] for name in doubts if doubts[name]}
        if not builds:
            return model
    raise AssertionError("; ".join(f"{name} {doubts[name]}" for name in builds))


def failures(check, cases, *args):
    """What `check(case, *args)` raises, by case, so that one launch of ranks serves many cases."""
    found = {}
    for case in cases:
        try:
            check(case, *args)
        except Exception as error:
            place = "".join(traceback.format_tb(error.__traceback__)[-3:])
            found[case] = f"{type(error).__name__}: {str(error)[:1000]}\n{place}"
    return found


def assert_none_failed(by_rank):
    found = {case: error for rank in reversed(by_rank) for case, error in rank.items()}
    assert not found, "\n".join(f"{case}: {error}" for case, error in found.items())


def on_rank_0(function, *args):
    """Write files while the other ranks wait. They raise too if that fails."""
    errors = [None]
    if not dist.is_initialized():
        function(*args)
        return
    try:
        if dist.get_rank() == 0:
            function(*args)
    except Exception as error:
        errors = [f"{function.__name__}: {error!r}"]
        raise
    finally:
        dist.broadcast_object_list(errors)
    assert errors == [None], errors[0]


def perturbed(model):
    """`model` with other values than any fresh one has, as after training."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def _outline(model):
    first = {}
    facts = {f"{name} trains" for name, module in model.named_modules() if module.training}
    for name, tensor in sorted(everything_in(model).items()):
        tie = first.setdefault(id(tensor), name)
        grad = tensor.requires_grad and tensor.is_leaf
        facts.add(f"{name} is {tie}: {list(tensor.shape)}, {tensor.dtype}, grad {grad}")
    return facts


def _doubt(ours, builds, tolerance):
    """What may be wrong with `ours`, or None."""
    if ours.is_sparse:
        ours, builds = ours.to_dense(), [each.to_dense() for each in builds]
    first, *others = builds
    if same_bits(ours, first):
        return None
    close = torch.isclose(ours, first, rtol=tolerance, atol=tolerance, equal_nan=True)
    if tolerance and close.all():
        return None
    random = torch.zeros_like(close)
    for other in others:
        random |= other != first
    if wrong := int((~close & ~random).sum()):
        return f"has {wrong} wrong elements of {ours.numel()}"
    step = int(random.sum()) // _SAMPLED | 1
    mine, *theirs = (_powers(tensor[random][::step]) for tensor in (ours, *builds))
    if not mine.isfinite().all():
        return "is not finite"
    # A few builds tell the error of a mean only if elements are independent. Many always do.
    means = torch.stack(theirs).mean(2)
    error = (torch.cat(theirs, 1).var(1) / mine.shape[1]).sqrt()
    if len(builds) >= 8:
        error = error.maximum(means.std(0))
    is_off = (mine.mean(1) - means.mean(0)).abs() > _SIGMAS * error + 1e-6 * means.mean(0).abs()
    return "has another distribution" if is_off.any() else None


def _powers(values):
    values = (torch.view_as_real(values) if values.is_complex() else values).double().flatten()
    return torch.stack([values, values.abs(), values.square()])
