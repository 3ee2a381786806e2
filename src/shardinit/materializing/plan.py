"""Choose each tensor's recipe: a rule's, else the checkpoint's, else its own. Allocates nothing."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from shardinit._torch import reset_method
from shardinit.deferred import (
    Attributes,
    PartedShards,
    built_of,
    check_ties,
    check_ties_of_init,
    recipe_of,
    recipes_on,
    record_init,
)
from shardinit.errors import CheckpointError, RecordingError
from shardinit.formats import CheckpointLike
from shardinit.layout import global_shape_of, holds_no_window, is_distributed
from shardinit.materializing.live import check_unchanged, live_tensors
from shardinit.materializing.loading import KeyMap, plan_loading
from shardinit.materializing.rules import Rules, apply_rules
from shardinit.materializing.targets import ChosenRecipe, meta_tensors
from shardinit.materializing.unguarded import no_guard
from shardinit.materializing.wrappers import Unwrapped, unwrap
from shardinit.messages import listed
from shardinit.model import ModelTensor
from shardinit.recipe import (
    MAX_SCRATCH_BYTES,
    Constant,
    DrawName,
    Recipe,
    View,
    check_scratch,
    check_seeded_buffers,
    check_written,
)
from shardinit.recording import patching_libraries
from shardinit.stream import Key

Init = Callable[[Any], object]

_UNWRITTEN = (
    "Initialise them in {where}, or give each its initialiser in rules={{{{'{{name}}': ...}}}}."
)
_UNWRITTEN_ON_META = (
    "Build the model with shardinit.defer(Model, ...), which records what its constructor "
    "computes. Otherwise:\n"
)

# For each model library: whether a module's own initialisation ties its weights.
TIES_IN_INIT: list[Callable[[nn.Module], bool]] = []


@dataclass(frozen=True)
class Plan:
    """The recipe of each tensor that is to be filled."""

    sources: list[tuple[ModelTensor, ChosenRecipe]]
    unwrapped: dict[ModelTensor, Unwrapped]  # the wrapper subclasses among them
    seed: int | None = None  # None if nothing is drawn
    unused: tuple[str, ...] = ()  # keys of the checkpoint
    attributes: Attributes = field(default_factory=list)  # set by `init` and by load hooks

    @classmethod
    def of(cls, sources: list[tuple[ModelTensor, ChosenRecipe]]) -> "Plan":
        """Return the plan that fills `sources`, or raise if one of them cannot be filled."""
        for target, chosen in sources:
            check_scratch(target.name, chosen.recipe, chosen.max_scratch_bytes)
        return cls(sources, {t: parts for t, chosen in sources if (parts := unwrap(t, chosen))})

    def with_recipes(self, recipes: Mapping[str, Recipe]) -> "Plan":
        """Return the plan with these recipes for the tensors that they name."""
        sources = [(t, s._replace(recipe=recipes.get(t.name, s.recipe))) for t, s in self.sources]
        return replace(self, sources=sources, unwrapped=Plan.of(sources).unwrapped)

    def plain(self) -> "Plan":
        """Return the plan with the inner tensors of each wrapper in the wrapper's place."""
        sources = [pair for pair in self.sources if pair[0] not in self.unwrapped]
        sources += (pair for parts in self.unwrapped.values() for pair in parts.sources())
        return replace(self, sources=sources)


@no_guard()
def plan_sources(
    model: nn.Module,
    *,
    seed: int | None = None,
    init: Init | None = None,
    rules: Rules | None = None,
    checkpoint: CheckpointLike | None = None,
    key_map: KeyMap | None = None,
    allow_missing: str | Iterable[str] = (),
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
) -> Plan:
    """Return the plan that `materialize` carries out, or raise its error. No collectives."""
    if seed is not None:
        seed = Key(seed, "").seed
    if not isinstance(max_scratch_bytes, int | float) or not max_scratch_bytes >= 0:
        raise ValueError(f"max_scratch_bytes must be 0 or more, not {max_scratch_bytes!r}.")
    if init is not None and not callable(init):
        raise TypeError(f"init must be a function that takes the model, not {init!r}.")
    if checkpoint is None and (key_map is not None or allow_missing):
        raise ValueError("key_map and allow_missing are for loading. Pass checkpoint= too.")

    check_ties(model)
    targets = meta_tensors(model)
    if not targets and init is not None and [*model.parameters(), *model.buffers()]:
        raise ValueError(
            "The model already has its values, so init= would do nothing. Build it with "
            "shardinit.defer, or pass rules=."
        )
    if checkpoint is not None or rules:
        targets += live_tensors(model)
    with patching_libraries() if rules else contextlib.nullcontext():  # once for all tensors
        ruled = apply_rules(model, targets, {} if rules is None else rules)
    rest = [target for target in targets if target not in ruled]
    loading = None
    if checkpoint is not None:
        try:
            loading = plan_loading(model, rest, checkpoint, key_map, allow_missing)
        except CheckpointError:  # it may have a tie under one of its names only
            if init is None:
                _check_own_ties(model)
            raise
    loaded = loading.recipes(rest) if loading else {}
    unfilled = [target for target in rest if target not in loaded and target.tensor.is_meta]
    kind, recorded, attributes = _find_recipes(model, unfilled, init, {*ruled, *loaded})
    if init is not None and loaded and not any(target.is_persistent for target in recorded):
        warnings.warn(
            "The checkpoint has every weight, so none gets its values from init=. To edit "
            "loaded weights, call shardinit.load(model, checkpoint), then "
            "shardinit.defer(init, model).",
            stacklevel=3,
        )
    _check_names(recorded | loaded)

    recipes = recorded | loaded | ruled
    check_seeded_buffers((target.name, recipe) for target, recipe in recipes.items())
    drawn = next((target.name for target, recipe in recipes.items() if recipe.is_random), None)
    if drawn is not None and seed is None:
        raise ValueError(f"seed is required, since {drawn} is random. Pass the same on every rank.")
    _check_no_copy_of_a_part(model, ruled | (recorded if init is not None else {}), seed)
    sources = []
    for target in filter(recipes.__contains__, targets):  # the others keep their values
        recipe = recipes[target]
        is_loaded = target in loaded or recipe.view.traits.is_saved
        origin = "rule" if target in ruled else "checkpoint" if is_loaded else kind
        sources.append((target, ChosenRecipe(origin, recipe, seed, max_scratch_bytes)))
    return replace(
        Plan.of(sources),
        seed=None if drawn is None else seed,
        unused=loading.unused if loading else (),
        attributes=attributes + (loading.attributes if loading else []),
    )


def _find_recipes(
    model: nn.Module, targets: list[ModelTensor], init: Init | None, replaced: set[ModelTensor]
) -> tuple[str, dict[ModelTensor, Recipe], Attributes]:
    """Return the kind of recipe that `targets` get, their recipes, and what `init` sets.

    They come from `init` if it is given, else from `defer`, else from the model's own scheme.
    `replaced` has the tensors that a rule or the checkpoint fills.
    """
    attributes: Attributes = []
    if init is None and (not targets or any(map(recipes_on, model.modules()))):
        _check_own_ties(model)
        kind, advice = "constructor", _UNWRITTEN.format(where="the constructor")
        recipes = {target: _deferred_recipe(target) for target in targets}
    else:
        kind, where = "init", "init"
        if init is None and callable(getattr(model, "init_weights", None)):
            init, where = _init_weights, "init_weights()"
        elif init is None:
            init, where = _reset_parameters, "reset_parameters()"
        makes_ties = init in (_init_weights, _reset_parameters) and any(
            ties(module) for module in model.modules() for ties in TIES_IN_INIT
        )
        by_id, attributes, left_out = record_init(model, init, makes_ties=makes_ties)
        if where == "init":  # a model's own scheme is only asked to fill what is on meta
            for target in replaced:
                left_out.pop(id(target.tensor), None)
            check_unchanged(model, left_out)
        recipes = {target: by_id[id(target.tensor)] for target in targets}
        advice = _UNWRITTEN_ON_META + _UNWRITTEN.format(where=where)
    named = ((target.name, recipe) for target, recipe in recipes.items())
    check_written(named, advice)
    return kind, recipes, attributes


def _check_own_ties(model: nn.Module) -> None:
    """Raise for shards that `init_weights` would tie, although it is to give no values.

    Without `defer`, only that method shows a tie that sharding has parted.
    """
    if not callable(getattr(model, "init_weights", None)) or built_of(model):
        return
    if not any(each.is_meta and is_distributed(each) for each in model.parameters()):
        return
    try:
        check_ties_of_init(model, _init_weights)
    except PartedShards as parted:
        if any(recipes_on(slot.module) for pair in parted.pairs for slot in pair):
            names = listed(f"{first.name} and {other.name}" for first, other in parted.pairs)
            raise RecordingError(
                f"init_weights ties {names}, but sharding has parted them, and each has got "
                "values of its own. Load with materialize(checkpoint=...), which joins them, or "
                "load and edit before you shard."
            ) from None
        raise


def _deferred_recipe(target: ModelTensor) -> Recipe:
    tensor = target.tensor
    if holds_no_window(tensor):  # so nothing was recorded, and nothing will be replayed
        return Recipe(View.of(Constant(0), global_shape_of(tensor), tensor.dtype))
    return recipe_of(target.slots) or Recipe.lost(tensor, "not made by defer")


def _init_weights(model: Any) -> None:
    model.init_weights()


def _reset_parameters(model: nn.Module) -> None:
    """Reset every module, children first, as their constructors would."""

    def reset(module: nn.Module) -> None:
        if method := reset_method(module):
            method()
        if callable(scheme := getattr(module, "init_weights", None)) and _needs_nothing(scheme):
            scheme()  # a library's model may sit inside one of the user's own

    model.apply(reset)


def _needs_nothing(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def _check_names(recipes: Mapping[ModelTensor, Recipe]) -> None:
    """Raise for two draws of one name, which would be equal. Seeded draws are meant to be."""
    owners: dict[str | None, tuple[DrawName, str]] = {}
    clashes = []
    for target, recipe in recipes.items():
        for draw_name in (draw for draw in recipe.draws() if draw.origin is None):
            first, owner = owners.setdefault(draw_name.text, (draw_name, target.name))
            if first.lifted_as != draw_name.lifted_as:
                raise RecordingError(
                    f"The draw {draw_name.text!r} cannot become a global one, since it is used on "
                    f"its local shape in several ways, by {listed({owner: 0, target.name: 0})}. "
                    "Give a copy the windows of its shard, and make anything else in "
                    "shardinit.defer(edit, model), where shards have their global shapes."
                )
            if first is not draw_name and first.lifted_as is None:
                clashes.append(f"{owner} and {target.name} (both {draw_name.text!r})")
    if clashes:
        raise RecordingError(
            f"Modules that were deferred apart have draws of the same name, and would be copies: "
            f"{listed(clashes, limit=5)}.\n"
            "Rename each module's with shardinit.prefix(module, name), or defer them together."
        )


def _check_no_copy_of_a_part(
    model: nn.Module, recipes: Mapping[ModelTensor, Recipe], seed: int | None
) -> None:
    """Raise if `model` is a part of a larger one, and would get the draws of another part.

    The draws of rules and of `init` are named from `model`, so equal parts share those names.
    """
    if (built := built_of(model)) is None or built.first_name is None:
        return
    for target, recipe in recipes.items():
        if not recipe.is_random:
            continue
        earlier = recipe_of(target.slots) if target.tensor.is_meta else None
        for draw in set(recipe.draws()).difference(earlier.draws() if earlier else ()):
            key = seed, draw.text, recipe.shape
            if draw.origin is None and built.part_draws.setdefault(key, id(built)) != id(built):
                raise RecordingError(
                    f"{target.name} would be a copy of {draw.text} in another part of this "
                    "model, since rules= and init= name their draws from the module that they "
                    "get. Materialize the whole model, or give each part a seed of its own."
                )
