"""The global values of a deferred plain shard, whose storage keeps only its local ones."""

from torch import Tensor

from shardinit.deferred.values import hold, set_state
from shardinit.layout import PlainShard, global_shape_of, is_plain_shard
from shardinit.recipe import Recipe, View, cut, lift


def global_recipe(tensor: Tensor, recipe: Recipe) -> Recipe:
    """Return what `recipe`, which fills `tensor`, stands for on the global shape."""
    if not is_plain_shard(tensor) or recipe.shape != tensor.shape:
        return recipe
    return Recipe(lift(recipe.view, PlainShard.of(tensor)), recipe.on_cpu)


def hold_windows(tensor: Tensor, local: View, whole: View) -> None:
    """Give a plain shard, whose values are `local`, its windows of `whole`."""
    set_state(tensor, cut(whole, PlainShard.of(tensor), local))


def check_same_whole(old: Tensor, new: Tensor) -> None:
    """Lose the values of a DTensor that takes the plain shard `old` for a whole tensor."""
    if is_plain_shard(old) and new.shape == old.shape != global_shape_of(old):
        hold(new, Recipe.lost(new, "sharding took a shard's local shape for the global one"))
