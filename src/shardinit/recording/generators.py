"""Follow torch's generators through a recording, which draws nothing from them.

A generator's *place* says how it was seeded, and how far the recorded draws have moved it. After
each draw, the generator gets a state that is *stamped* with a new number. Code that saves, restores
or clones the state then carries the place along, and code that seeds the generator wipes it.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from shardinit._torch import no_modes

MAX_EARLIER_NUMEL = 2**27  # to draw, and drop, on the way to one that is wanted
# Two words in the middle of the Mersenne Twister's state.
_STAMP, _FINAL_STAMP = slice(2048, 2052), slice(2056, 2060)
_STAMPS = itertools.count(1)

Run = Callable[[], list[Tensor] | None]
"""Makes a draw with torch's default generator, and returns its results. None if it cannot."""


@dataclass(eq=False)
class Use:
    """One call that draws from a generator, which torch can make when its values are wanted."""

    before: "Use | None"
    first_state: Tensor  # of the generator, as the code seeded it
    run: Run
    numel: int
    state_after: Tensor | None = None

    def results(self) -> list[Tensor] | None:
        """Torch's values, or None if this call or an earlier one cannot be made."""
        chain = [self]
        while (before := chain[-1].before) is not None and before.state_after is None:
            chain.append(before)
        if sum(use.numel for use in chain[1:]) > MAX_EARLIER_NUMEL:
            return None
        results, generator = None, torch.default_generator
        with no_modes():
            original = generator.get_state()
            try:
                for use in reversed(chain):
                    state = use.first_state if use.before is None else use.before.state_after
                    assert state is not None
                    generator.set_state(state)
                    if (results := use.run()) is None:
                        return None
                    use.state_after = generator.get_state()
            finally:
                generator.set_state(original)
        return results


@dataclass(frozen=True, eq=False)
class Place:
    origin: str | None  # the seed's name. None if the default generator was not seeded here.
    first_state: Tensor
    index: int = 0
    last_use: Use | None = None
    on_meta: "Place | None" = None  # of the draws on the meta device, which do not move torch's

    def for_meta(self) -> "Place":
        return self.on_meta or Place(self.origin and f"meta.{self.origin}", self.first_state)

    def without_uses(self) -> "Place":
        """The same place, which keeps no recording alive. Torch's values from here are unknown."""
        unknown = self.last_use and Use(None, self.first_state, lambda: None, 0)
        return replace(self, last_use=unknown, on_meta=self.on_meta and self.on_meta.without_uses())


_LEFT_BY_RECORDINGS: dict[int, Place] = {}  # so that the next one goes on from there


class Generators:
    """The places of the CPU generators in one recording. Call it with the modes off."""

    def __init__(self) -> None:
        self.default: Place | None = None  # until the code seeds that generator or saves its state
        self._places: dict[int, Place] = {}  # by stamped state
        self._stamped: set[Generator] = set()

    def place(self, generator: Generator) -> Place | None:
        is_default = generator is torch.default_generator
        if is_default and self.default is None:
            return None
        # Other threads may move the default generator, which is no seeding.
        known = self._places.get(_key(generator.get_state()))
        return known or (self.default if is_default else _first_place(generator))

    def move(self, generator: Generator, place: Place) -> None:
        state = _stamped(place.first_state, _STAMP, next(_STAMPS))
        generator.set_state(state)
        self._places[_key(state)] = place
        self._stamped.add(generator)
        if generator is torch.default_generator:
            self.default = place

    def follow_default(self) -> None:
        """Stamp the default generator where it is, without counting that as a seed."""
        generator = torch.default_generator
        self.move(generator, self.place(generator) or Place(None, generator.get_state()))

    def note_default_set(self) -> None:
        """Note that the code has just seeded the default generator, or set its state."""
        generator = torch.default_generator
        known = self._places.get(_key(generator.get_state()))
        self.move(generator, known or _first_place(generator))

    def finish(self) -> None:
        """Leave the default generator as it was last seeded, and the others moved on.

        Call it again once torch has made more of their draws.
        """
        for generator in self._stamped:
            if place := self._places.get(_key(generator.get_state())):
                if generator is torch.default_generator or place.origin is None:
                    generator.set_state(place.first_state)
                else:
                    generator.set_state(state := _final_state(place))
                    self._places[_key(state)] = place


def seed_name(seed: int) -> str:
    return f"manual_seed({seed})"


def _first_place(generator: Generator) -> Place:
    state, seed = generator.get_state(), generator.initial_seed()
    if left := _LEFT_BY_RECORDINGS.get(_key(state)):
        return left
    if torch.equal(state, Generator().manual_seed(seed).get_state()):
        return Place(seed_name(seed), state)
    number = torch.empty((), dtype=torch.int64, device="cpu")
    return Place(f"state({number.random_(generator=generator.clone_state()).item()})", state)


def _final_state(place: Place) -> Tensor:
    """Torch's own state if it is known. Either way the same in every run, as code may draw on."""
    if place.on_meta is None and place.last_use and place.last_use.state_after is not None:
        return place.last_use.state_after
    state = _stamped(place.first_state, _FINAL_STAMP, hash((place.index, place.for_meta().index)))
    _LEFT_BY_RECORDINGS[_key(state)] = place.without_uses()
    return state


def _stamped(state: Tensor, word: slice, number: int) -> Tensor:
    stamped = state.clone()
    stamped[word].view(torch.int32).bitwise_xor_(number % 2**31)
    return stamped


def _key(state: Tensor) -> int:
    return hash(state.numpy().tobytes())
