"""The global values of a deferred plain shard, whose storage keeps only its local ones."""

from torch import Tensor

from shardinit.deferred.values import set_state
from shardinit.layout import PlainShard, is_plain_shard
from shardinit.recipe import Recipe, View, cut, lift


def global_recipe(tensor: Tensor, recipe: Recipe) -> Recipe:
    """Return what `recipe`, which fills `tensor`, stands for on the global shape."""
    if not is_plain_shard(tensor) or recipe.shape != tensor.shape:
        return recipe
    return Recipe(lift(recipe.view, PlainShard.of(tensor)), recipe.on_cpu)


def hold_windows(tensor: Tensor, local: View, whole: View) -> None:
    """Give a plain shard, whose values are `local`, its windows of `whole`."""
    set_state(tensor, cut(whole, PlainShard.of(tensor), local))
