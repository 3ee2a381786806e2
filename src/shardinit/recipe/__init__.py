"""Record a constructor, and replay it on a window. Nothing here knows of ranks."""

from shardinit.recipe.deferring import defer, prefix
from shardinit.recipe.initialisers import record_init, record_initialiser
from shardinit.recipe.recipe import Recipe, check_scratch, check_written, replay_, replay_rows
from shardinit.recipe.schedule import MAX_SCRATCH_BYTES

__all__ = [
    "MAX_SCRATCH_BYTES",
    "Recipe",
    "check_scratch",
    "check_written",
    "defer",
    "prefix",
    "record_init",
    "record_initialiser",
    "replay_",
    "replay_rows",
]
