"""`materialize`: plan, agree, allocate, fill, and only then change the model."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.distributed import ProcessGroup

from shardinit._torch import interrupt_safe
from shardinit.collector import paused_collector
from shardinit.deferred import PartedShards, rejoining, weight_links
from shardinit.errors import RecordingError
from shardinit.exchange import renumbered_layers
from shardinit.formats import CheckpointLike, open_checkpoint
from shardinit.layout import global_shape_of, holds_no_window, ranks_of
from shardinit.materializing.allocation import Allocation, allocate_all, check_device
from shardinit.materializing.committing import commit, unswappable
from shardinit.materializing.filling import Run, fill
from shardinit.materializing.live import overwriting, reshard
from shardinit.materializing.loading import KeyMap
from shardinit.materializing.plan import Init, Plan, Rules, plan_sources
from shardinit.materializing.rank_seeds import Spread
from shardinit.materializing.report import Report, ReportEntry
from shardinit.materializing.stand_ins import plan_with_stand_ins
from shardinit.materializing.unguarded import no_guard
from shardinit.materializing.wrappers import wrap
from shardinit.model import ModelTensor, describe_shards
from shardinit.parallel import fsdp_units, sharded_replicas, take_first_replica_
from shardinit.ranks import Ranks
from shardinit.recipe import MAX_SCRATCH_BYTES, Recipe, ReplayJob, depends_on_device
from shardinit.recording import is_recording

_ORDER = {"constructor": 0, "init": 0, "checkpoint": 1, "rule": 2}  # where tensors share memory


@interrupt_safe
@paused_collector()
@no_guard()
def materialize(
    model: nn.Module,
    *,
    seed: int | None = None,
    device: torch.device | str | int | None = None,
    init: Init | None = None,
    rules: Rules | None = None,
    checkpoint: CheckpointLike | None = None,
    key_map: KeyMap | None = None,
    allow_missing: str | Iterable[str] = (),
    verify: bool = True,
    progress: bool | None = None,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
    process_group: ProcessGroup | None = None,
) -> Report:
    """Allocate and fill this rank's part of every meta tensor. `Parameter` objects are kept.

    A tensor takes its values from the first of `rules` that matches it, else from `checkpoint`,
    else from what `defer` or `init` recorded. Rules and the checkpoint also overwrite tensors that
    have values, in place. Otherwise those only take the values of their first replica.

    Every rank of the model's meshes, and of `process_group`, must call this. It makes a few small
    all-reduces on each of their groups. If any rank fails, all raise, and no model is changed,
    unless the fault comes while tensors that had values are written: the error then names those.

    Args:
        model: A result of `defer`, or a model built on the meta device. It may be sharded.
        seed: Required if anything is random. The same on every rank.
        device: Where to allocate. By default, the mesh's device, else that of the model's other
            tensors, else torch's default. Shards under CPU offload always go to the CPU.
        init: A function that initialises the model, which is recorded on global shapes. Without
            it or `defer`, `init_weights` is used, or else each module's `reset_parameters`.
        rules: Maps patterns for tensors or modules, such as "layers.{*}.bias", to a config string
            (see `create_init_fn`) or a function that fills a whole tensor in place.
        checkpoint: A file, a folder, a URL or a Hugging Face Hub name, with weights from
            safetensors, `torch.save` or `torch.distributed.checkpoint`.
        key_map: Renames the checkpoint's keys: a mapping of prefixes, or a function of a key. A
            new name of None leaves the key out.
        allow_missing: Patterns for tensors that the checkpoint may lack. Those are initialised.
        verify: Whether weights that `save` wrote must be of one save and match their checksums,
            and whether the ranks' own copies of the files are compared.
            It also covers what `load` and `from_pretrained` have deferred.
        progress: Whether rank 0 shows a bar. By default it does after a second, on a terminal.
        max_scratch_bytes: The memory limit for steps that need whole tensors, such as QR.
        process_group: More ranks that must agree and fail together, such as other pipeline stages.

    Returns:
        A `Report` of where each tensor's values came from.

    Raises:
        UninitializedError: If some elements would never be written.
        RecordingError: If the ranks disagree on the seed or the model, an initialiser cannot be
            replayed or needs over `max_scratch_bytes`, modules deferred apart would be copies
            (see `prefix`), stages number their layers alike, or this is called inside `defer`.
        CheckpointError: If the checkpoint cannot be read, is damaged, or does not fit the model.
        ConfigError: If a pattern or a config string is wrong, or a rule matches nothing.
        TypeError: If an argument has the wrong type.
        ValueError: If `seed` is needed and missing, `device` is meta, `max_scratch_bytes` is
            negative, or `key_map` or `allow_missing` comes without `checkpoint`.

    Examples:
        >>> model = shardinit.defer(nn.Linear, 8, 2)
        >>> report = shardinit.materialize(model, seed=0, rules={"bias": "nn.init.zeros_"})
        >>> model.bias.tolist()
        [0.0, 0.0]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if is_recording():
        raise RecordingError("materialize cannot run inside defer. Call it on defer's result.")
    start = time.perf_counter()
    if checkpoint is not None or rules:
        reshard(model)
    parameters = list(model.parameters())
    tensors = [*parameters, *model.buffers()]
    ranks = ranks_of(tensors, [process_group]).on(device)
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as ties:
        with ranks.fail_together() as has_live:
            chosen = check_device(device, process_group)
            describe_shards(model)
            has_live.is_set = bool(live := sharded_replicas(model, ranks))
            if checkpoint is not None and not verify:
                checkpoint = open_checkpoint(checkpoint, verify=False)
            plan = functools.partial(
                plan_sources,
                model,
                seed=seed,
                init=init,
                rules=rules,
                checkpoint=checkpoint,
                key_map=key_map,
                allow_missing=allow_missing,
                max_scratch_bytes=max_scratch_bytes,
            )
            planned = _with_ties_joined(lambda: plan_with_stand_ins(model, tensors, plan), ties)
            links = weight_links(model, {t: source.recipe for t, source in planned.sources})
        planned, allocations = fill_model(
            model,
            planned,
            ranks,
            same_tensors=process_group is None,
            device=chosen,
            parameters=parameters,
            progress=progress,
            verify=verify,
            ends_deferral=True,
        )
        links.restore(model)
        if has_live.is_set:
            take_first_replica_(live, ranks)
    entries = tuple(
        ReportEntry(
            target.names,
            global_shape_of(target.tensor),
            target.tensor.dtype,
            source.kind,
            source.recipe.describe(),
            allocations[target].local_bytes,
            depends_on_device(source.recipe.view),
            any(draw.origin for draw in source.recipe.draws()),
        )
        for target, source in planned.sources
    )
    return Report(entries, planned.unused, time.perf_counter() - start)


def _with_ties_joined(plan: Callable[[], Plan], undo: contextlib.ExitStack) -> Plan:
    """Call `plan`, and again after joining each set of tied shards that it finds parted."""
    while True:
        try:
            return plan()
        except PartedShards as parted:
            undo.enter_context(rejoining(parted.pairs))


def fill_model(
    model: nn.Module,
    planned: Plan,
    ranks: Ranks,
    *,
    same_tensors: bool,
    device: torch.device | None = None,
    parameters: Iterable[torch.Tensor] = (),
    progress: bool | None = False,
    verify: bool = True,
    ends_deferral: bool = False,
    run: Run = operator.call,
) -> tuple[Plan, dict[ModelTensor, Allocation]]:
    """Carry out a plan with `fill`. Every rank calls it.

    Live tensors are overwritten in place. Meta tensors get new memory, once all ranks have filled
    theirs. Return the plan with each tensor's first rank's seeds, and the memory that was written.
    `parameters` are the model's, and spare a walk if the caller has listed them.
    """
    if not same_tensors and (message := renumbered_layers([model], ranks)):
        raise RecordingError(message)
    targets = {target.name: target for target, _ in planned.sources}
    recipes = {
        target.name: chosen.recipe
        for target, chosen in planned.sources
        if not holds_no_window(target.tensor)
    }
    units = functools.cache(lambda: fsdp_units(model))
    allocations: dict[ModelTensor, Allocation] = {}
    replaced: set[Allocation] = set()

    @contextlib.contextmanager
    def place(agreed: Mapping[str, Recipe]) -> Iterator[list[ReplayJob]]:
        nonlocal planned
        reseeded = {name: recipe for name, recipe in agreed.items() if recipe is not recipes[name]}
        planned = planned.with_recipes(reseeded) if reseeded else planned
        plain = planned.plain().sources
        allocations.update(allocate_all(model, parameters or model.parameters(), plain, device))
        yield [
            ReplayJob(t.name, c.recipe, allocations[t].pieces(c), c.seed, c.max_scratch_bytes)
            for t, c in sorted(plain, key=lambda pair: _ORDER[pair[1].kind])
        ]
        wrap(model, planned.unwrapped, allocations)
        replaced.update(unswappable([each for each in allocations.values() if each.is_new]))

    with contextlib.ExitStack() as writing:
        fill(
            recipes,
            place,
            ranks,
            seed=planned.seed,
            spread_of=lambda name: Spread.of(targets[name].slots[0], units()),
            once_agreed=lambda: writing.enter_context(overwriting(targets.values())),
            order=[name for name, t in targets.items() if t.slots[0].kind == "parameter"],
            same_tensors=same_tensors,
            progress=progress,
            verify=verify,
            run=run,
        )
    new = [allocation for allocation in allocations.values() if allocation.is_new]
    commit(model, new, replaced, planned.attributes, ends_deferral=ends_deferral)
    return planned, allocations
