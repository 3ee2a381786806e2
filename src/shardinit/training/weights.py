"""The model's tensors in a step: its library's folder, and whatever that leaves out.

Each name of the state dict is one of these:

- a *copy*: some file has it element for element, perhaps under another key;
- *converted*: the library's loader makes it from other tensors, as it fuses experts;
- part of the *base* under adapters: no file has it, and the set-up code makes it again.

The last two are checked against fingerprints when the run resumes.
"""

import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from shardinit._torch import has_own_data
from shardinit.deferred import is_deferred
from shardinit.dtypes import dtype_name
from shardinit.errors import CheckpointError
from shardinit.exchange import Catalog, catalog_of, has_plain_values
from shardinit.formats import Checkpoint
from shardinit.kernels import MODULUS, signed, window_sum
from shardinit.layout import Piece, has_no_values, is_plain_shard, layout_of
from shardinit.materializing import load, materialize
from shardinit.messages import listed
from shardinit.model import is_extra_state, state_dict_tensors
from shardinit.ranks import Ranks
from shardinit.recipe import copied_from, read_by
from shardinit.saving import Folder, library_folders_or_state_dict, members_of
from shardinit.sources import LazyTensor
from shardinit.training.encoding import Json
from shardinit.training.generators import generators_unchanged
from shardinit.training.sharded_parts import sharded_parts
from shardinit.training.snapshots import HostMemory, Snapshots
from shardinit.training.state_reading import SavedState, open_stem, overwrite
from shardinit.training.state_writing import layout_digest

STATE_FOLDER = "training"
_MORE_STEM = "weights"
_LOADING_OPTIONS = ("checkpoint", "key_map", "allow_missing")


_Summary = tuple[torch.dtype, tuple[int, ...], int]  # of this rank's part of a tensor


@dataclass(frozen=True)
class CapturedWeights:
    """The model at one moment. `catalog` has the pieces that are written."""

    folders: Sequence[Folder]
    catalog: Catalog
    copies: Mapping[str, Sequence[str]]  # each name's stem and key
    converted: Sequence[tuple[str, str, list[str]]]  # a stem, a key, and the names it comes from
    base: Mapping[str, int]  # this rank's share of each sum

    def document(self, ranks: Ranks) -> Json:
        """Return what tells `resume` where the tensors are. Collective."""
        self.catalog.check_replicas(ranks)
        names = {name for *_, sources in self.converted for name in sources} - self.copies.keys()
        with ranks.fail_together():
            sums = {name: _sum(self.catalog.pieces.get(name, ())) for name in sorted(names)}
        return {
            "copies": self.copies,
            "converted": self.converted,
            "base": list(self.base),
            "fingerprints": _fingerprints({**sums, **self.base}, self.catalog, ranks),
        }


class Weights:
    """Saves and restores the state dict of a model's stages."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        self._stages, self.parts = stages, sharded_parts(stages)
        self._set_up: dict[str, _Summary] | None = None  # what the set-up code would give again
        self._planned_for: object = None
        self._folders: Sequence[Folder] = ()
        self.layout = ""  # the `layout_digest` at the last capture

    def start(self, options: Mapping[str, Any], ranks: Ranks) -> None:
        """Give the model its first weights. Collective."""
        needed = [_has_meta(s) or _gives_values(options) for s in self._stages]
        group = _group_if_alike(needed, ranks)
        with ranks.fail_together():
            for stage, is_needed in zip(self._stages, needed, strict=True):
                if is_needed:
                    materialize(stage, **{**group, **options})
            self._set_up = _summaries(self._tensors(), lambda name, t: not t.requires_grad)

    def capture(self, memory: HostMemory, source: Snapshots, ranks: Ranks) -> CapturedWeights:
        """Copy what a step holds of the model. Collective."""
        catalog = self._catalog(ranks)
        with ranks.fail_together() as is_new:
            trained = [p.requires_grad for stage in self._stages for p in stage.parameters()]
            windows = [[(p.window, p.tensor.shape) for p in ps] for ps in catalog.pieces.values()]
            model = source, catalog.listings, trained, windows, _configs(self._stages)
            is_new.is_set = self._planned_for != model
        if is_new.is_set:  # this can take as long as the copy
            with source.serving(catalog), generators_unchanged():  # a library may read values
                tied = source.tied_tensors()
                self._folders = library_folders_or_state_dict(self._stages, tied, ranks)
            self.layout = layout_digest(self._stages)
            self._planned_for = model
        folders = list(self._folders)
        base: dict[str, int] = {}
        has_adapters = any(folder.is_adapter for folder in folders)
        if has_adapters:
            base, changed = self._base(catalog, ranks)
            if changed - _copies(folders, catalog).keys():
                folders = []  # the library would put the adapters on weights that are no more
        copies = _copies(folders, catalog)
        base = {name: total for name, total in base.items() if name not in copies}
        converted = [] if has_adapters else _converted(folders)
        known = {*copies, *base, *(name for *_, names in converted for name in names)}
        known = {catalog.listings[name].first_name for name in known}
        more = [
            source.tensor(name, listing.shape, listing.dtype, name)
            for name, listing in catalog.listings.items()
            if listing.first_name == name and name not in known and not is_extra_state(name)
        ]
        if more:
            folders.append(Folder(more, stem=_MORE_STEM, subfolder=STATE_FOLDER))
        read = {s.location for each in folders for t in each.tensors for s in read_by(t)}
        if odd := sorted(name for name in read if not catalog.listings[name].is_plain):
            raise CheckpointError(
                f"{listed(odd)} is quantised or sparse, and safetensors holds only plain tensors. "
                "Train adapters on this model, or keep it with torch.distributed.checkpoint."
            )
        with ranks.fail_together():
            replicated = {
                label: size
                for label, size in catalog.replicated.items()
                if catalog.window_names.get(label, label) in read
            }
            copied = replace(
                catalog,
                pieces={n: memory.copies(p) for n, p in catalog.pieces.items() if n in read},
                replicated=replicated,
                copies=[
                    copy._replace(pieces=memory.copies(copy.pieces))
                    for copy in catalog.copies
                    if copy.name in replicated
                ],
            )
        return CapturedWeights(folders, copied, _copies(folders, catalog), converted, base)

    def open(self, step: Path, saved: SavedState) -> tuple[list[Checkpoint], dict[str, LazyTensor]]:
        """Return what the step has for each stage, and for sharded parts. Only headers are read."""
        document = saved.document["weights"]
        places = [*document["copies"].values(), *document["converted"]]
        stems = {s: open_stem(step / s, verify=saved.verify) for s in {each[0] for each in places}}
        in_parts, result = self.parts.tensors().keys(), []
        of_parts = {
            name: saved.checked(stems[stem], key)
            for name, (stem, key) in document["copies"].items()
            if name in in_parts
        }
        for stage in self._stages:
            names = state_dict_tensors(stage).keys() - in_parts
            converted = {
                key: saved.checked(stems[stem], key)
                for stem, key, sources in document["converted"]
                if not names.isdisjoint(sources)
            }
            # Under a name of the model, a converted tensor would pass for a copy.
            is_state_dict = names.isdisjoint(converted)
            copies = {
                name if is_state_dict else key: saved.checked(stems[stem], key)
                for name, (stem, key) in document["copies"].items()
                if name in names
            }
            result.append(Checkpoint(converted | copies, is_state_dict, name=str(step)))
        return result, of_parts

    def check(self, step: Path, document: Json, ranks: Ranks) -> None:
        """Raise on every rank unless the model and the step have the same names. Collective."""
        names, tensors = sorted({*document["copies"], *document["fingerprints"]}), self._tensors()
        is_held = ranks.max(_numbers(name in tensors for name in names)).tolist()
        with ranks.fail_together():
            tied = {id(tensors[name]) for name in names if name in tensors}
            new = [name for name, tensor in tensors.items() if id(tensor) not in tied]
            gone = [name for name, is_here in zip(names, is_held, strict=True) if not is_here]
            problems = [f"it lacks {listed(new)}"] if new else []
            problems += [f"the model lacks {listed(gone)}"] if gone else []
            if problems:
                raise CheckpointError(
                    f"{step} is of another model: {', and '.join(problems)}. Build the model as "
                    "the saved run did. To start a new run from these weights, name another "
                    f"folder, and call resume(checkpoint={str(step)!r})."
                )

    def restore(
        self,
        opened: Sequence[Checkpoint],
        of_parts: Mapping[str, LazyTensor],
        document: Json,
        options: Mapping[str, Any],
        ranks: Ranks,
    ) -> None:
        """Give the model the step's values, and its base those of the set-up code. Collective."""
        base = set(document["base"])
        firsts = [_is_set_up_first(stage, options, bool(base)) for stage in self._stages]
        plans = [
            (is_first, _has_meta(stage), bool(checkpoint.tensors))
            for is_first, stage, checkpoint in zip(firsts, self._stages, opened, strict=True)
        ]
        group = _group_if_alike(plans, ranks)
        with ranks.fail_together() as is_deferred_yet:
            for stage, is_first in zip(self._stages, firsts, strict=True):
                if is_first:
                    init = {} if _has_meta(stage) else {"init": None}
                    materialize(stage, **{**group, **options, **init})
            is_deferred_yet.is_set = any(map(_has_meta, self._stages))
        if not is_deferred_yet.is_set:  # so a live model is refused before it changes
            self._check_base(opened[0].name, document, ranks)
        rest = {key: value for key, value in options.items() if key not in _LOADING_OPTIONS}
        with ranks.fail_together() as has_parts:
            for stage, checkpoint in zip(self._stages, opened, strict=True):
                if checkpoint.tensors:
                    with self.parts.cut_out():
                        load(stage, checkpoint, allow_missing="{**}" if base else (), **group)
                if _has_meta(stage):
                    materialize(stage, **{**group, **rest})
            wanted = [(of_parts[n], t) for n, t in self.parts.prepare().items() if n in of_parts]
            has_parts.is_set = bool(wanted)
        if has_parts.is_set:
            overwrite(wanted, ranks)
        if is_deferred_yet.is_set:
            self._check_base(opened[0].name, document, ranks)
        converted = {n: each for n, each in document["fingerprints"].items() if n not in base}
        now, _ = self._fingerprints_now(converted, ranks)
        if wrong := [n for n, was in converted.items() if was[0] == now[n][0] and was != now[n]]:
            raise CheckpointError(
                f"{opened[0].name}: the model's library does not convert its files back to the "
                f"saved values of {listed(wrong)}. Use the release of it that the saved run had."
            )

    def _check_base(self, step: str, document: Json, ranks: Ranks) -> None:
        now, summaries = self._fingerprints_now(document["base"], ranks)
        if wrong := [name for name in now if now[name] != document["fingerprints"][name]]:
            raise WrongBaseError.of(step, wrong)
        self._set_up = summaries

    def _fingerprints_now(
        self, names: Collection[str], ranks: Ranks
    ) -> tuple[dict[str, Json], dict[str, _Summary]]:
        if not names:
            return {}, {}
        catalog, wanted = self._catalog(ranks), set(names)
        with ranks.fail_together():
            tensors = self._tensors()
            summaries = _summaries(tensors, lambda name, tensor: name in wanted)
            sums = _given_sums(names, tensors, summaries, catalog)
        return _fingerprints(sums, catalog, ranks), summaries

    def _base(self, catalog: Catalog, ranks: Ranks) -> tuple[dict[str, int], set[str]]:
        """Return the sums of what is as the set-up code made it, and the other parameters.

        All of it is hashed each time, since frozen weights can change too, as when adapters merge.
        """
        with ranks.fail_together():
            tensors, before = self._tensors(), self._set_up
            if before is None:  # with no resume, buffers may have moved already
                now = self._set_up = before = _summaries(tensors, lambda _, t: _is_frozen(t))
            else:
                now = _summaries(tensors, lambda name, t: name in before and not t.requires_grad)
            changed = {name for name in tensors if name not in now or now[name] != before[name]}
        names = [name for name in catalog.listings if not is_extra_state(name)]
        marks = ((name in changed) * (1 + _is_frozen(tensors.get(name))) for name in names)
        anywhere = dict(zip(names, ranks.max(_numbers(marks)).tolist(), strict=True))
        sums = _given_sums([name for name in names if not anywhere[name]], tensors, now, catalog)
        return sums, {name for name, mark in anywhere.items() if mark == 2}

    def _tensors(self) -> dict[str, Tensor]:
        stages = reversed(self._stages)  # the first that has a name gives it
        return {name: t for stage in stages for name, t in state_dict_tensors(stage).items()}

    def _catalog(self, ranks: Ranks) -> Catalog:
        members = frozenset(members_of(ranks))
        return catalog_of(self._stages, ranks, members, compare_replicas=False)


class WrongBaseError(CheckpointError):
    """The frozen weights under the adapters are not those that they were trained on."""

    @classmethod
    def of(cls, step: str, names: Sequence[str]) -> Self:
        return cls(
            f"{step} holds only what trains, and was saved on another base: the set-up code now "
            f"gives other values to {listed(names)}. Give it the weights, dtype and seed that the "
            "saved run had."
        )


def weights_summary(step: Path, saved: SavedState) -> dict[str, int]:
    """Return the sum of each tensor of the model in a step. Only headers are read."""
    document = saved.document["weights"]
    stems = {stem: open_stem(step / stem) for stem in dict(document["copies"].values())}
    sums = {name: int(each[2], 16) for name, each in document["fingerprints"].items()}
    for name, (stem, key) in document["copies"].items():
        checksum = saved.checked(stems[stem], key).checksum
        sums[name] = checksum.total if checksum else 0
    return sums


def _configs(stages: Sequence[nn.Module]) -> list[str]:
    """Return text that changes with the modules' configs, such as `generation_config`."""
    found = {
        id(value): value
        for stage in stages
        for module in stage.modules()
        for name, value in vars(module).items()
        if name.endswith("config")
    }
    return [repr(getattr(value, "__dict__", value)) for value in found.values()]


def _is_frozen(tensor: Tensor | None) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _has_meta(stage: nn.Module) -> bool:
    return is_deferred(stage) or any(map(has_no_values, (*stage.parameters(), *stage.buffers())))


def _gives_values(options: Mapping[str, Any]) -> bool:
    return any(options.get(key) is not None for key in ("checkpoint", "rules", "init"))


def _is_set_up_first(stage: nn.Module, options: Mapping[str, Any], has_base: bool) -> bool:
    """Return whether the model needs its first weights before the step's. Most need none."""
    if has_base and _gives_values(options):
        return True
    has_own_way = options.get("rules") is not None or options.get("init") is not None
    return _has_meta(stage) and (has_own_way or not is_deferred(stage))


def _group_if_alike(calls: object, ranks: Ranks) -> dict[str, Any]:
    """Return the option by which all ranks agree in each call, if they all make the same calls."""
    return {"process_group": ranks.groups[0]} if ranks.groups and ranks.all_equal(calls) else {}


def _stem(folder: Folder) -> str:
    return posixpath.join(folder.subfolder, folder.stem)


def _copied(tensor: LazyTensor) -> LazyTensor | None:
    source = copied_from(tensor)
    is_exact = source and (source.shape, source.dtype) == (tensor.shape, tensor.dtype)
    return source if is_exact else None


def _copies(folders: Sequence[Folder], catalog: Catalog) -> dict[str, Sequence[str]]:
    """Return the stem and key of each name that `folders` hold as it is, with its ties."""
    places = {
        catalog.listings[source.location].first_name: (_stem(folder), tensor.key)
        for folder in folders
        for tensor in folder.tensors
        if (source := _copied(tensor))
    }
    return {
        name: places[listing.first_name]
        for name, listing in catalog.listings.items()
        if listing.first_name in places and not is_extra_state(name)
    }


def _converted(folders: Sequence[Folder]) -> list[tuple[str, str, list[str]]]:
    return [
        (_stem(folder), tensor.key, sorted({source.location for source in read_by(tensor)}))
        for folder in folders
        for tensor in folder.tensors
        if not _copied(tensor)
    ]


def _numbers(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int64, device="cpu")


def _sum(pieces: Iterable[Piece]) -> int:
    """Return the fingerprint's sum over `pieces`. Quantised ones have no plain bits."""
    total = 0
    for piece in pieces:
        if has_plain_values(values := piece.tensor):
            if not has_own_data(values):
                values = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)
            total += window_sum(values, piece.window)
    return signed(total)


def _summaries(
    tensors: Mapping[str, Tensor], is_wanted: Callable[[str, Tensor], bool]
) -> dict[str, _Summary]:
    by_id: dict[int, _Summary] = {}
    wanted = {name: tensor for name, tensor in tensors.items() if is_wanted(name, tensor)}
    for tensor in wanted.values():
        if id(tensor) not in by_id:
            layout = layout_of(tensor)
            by_id[id(tensor)] = tensor.dtype, layout.global_shape, _sum(layout.pieces)
    return {name: by_id[id(tensor)] for name, tensor in wanted.items()}


def _given_sums(
    names: Iterable[str],
    tensors: Mapping[str, Tensor],
    summaries: Mapping[str, _Summary],
    catalog: Catalog,
) -> dict[str, int]:
    """Return the sum of what this rank gives of each name: of a plain shard, maybe only a part."""

    def given(name: str) -> int:
        if not (pieces := catalog.pieces.get(name)):
            return 0
        return _sum(pieces) if is_plain_shard(tensors[name]) else summaries[name][2]

    return {name: given(name) for name in names}


def _fingerprints(sums: Mapping[str, int], catalog: Catalog, ranks: Ranks) -> dict[str, Json]:
    """Return each tensor's dtype, shape and sum over all ranks. Collective."""
    totals = ranks.sum(_numbers(sums.values())).tolist() if sums else []
    listings = (catalog.listings[name] for name in sums)
    return {
        name: [dtype_name(listing.dtype), list(listing.shape), f"{total % MODULUS:016x}"]
        for name, listing, total in zip(sums, listings, totals, strict=True)
    }
