"""Where one tensor's values come from."""

from collections.abc import Sequence
from typing import NamedTuple

from shardinit.layout import Piece
from shardinit.recipe import Recipe, replay_


class Source(NamedTuple):
    kind: str  # constructor, init, rule or checkpoint
    recipe: Recipe
    seed: int | None
    max_scratch_bytes: int

    def fill_(self, pieces: Sequence[Piece]) -> None:
        """Overwrite each piece with its window. No collectives."""
        replay_(self.recipe, pieces, seed=self.seed, max_scratch_bytes=self.max_scratch_bytes)
