"""Where one tensor's values come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from shardinit.layout import Piece
from shardinit.recipe import Recipe, replay_


class Source(Protocol):
    @property
    def kind(self) -> str:
        """One of `constructor`, `init`, `rule` and `checkpoint`."""

    def describe(self) -> str:
        """Its values in words."""

    def digest(self) -> bytes:
        """Equal on two ranks that would fill in the same values."""

    def fill_(self, pieces: Sequence[Piece]) -> None:
        """Overwrite each piece with its window. No collectives."""


@dataclass(frozen=True)
class RecipeSource:
    kind: str
    recipe: Recipe
    seed: int | None
    max_scratch_bytes: int

    def describe(self) -> str:
        return self.recipe.describe()

    def digest(self) -> bytes:
        return self.recipe.digest()

    def fill_(self, pieces: Sequence[Piece]) -> None:
        replay_(self.recipe, pieces, seed=self.seed, max_scratch_bytes=self.max_scratch_bytes)
