"""Follow torch's generators through a recording, which draws nothing from them.

A generator's *place* says how it was seeded, and how far the recorded draws have moved it. After
each draw, the generator gets a state that is *stamped* with a new number. Code that saves, restores
or clones the state then carries the place along, and code that seeds the generator wipes it. A
stamp changes none of the numbers that the generator gives.

Most code neither seeds nor saves the default generator, which is then not *followed*. Each draw
only takes one number from it, so that a state which is put back unseen can be told and refused.
"""

import ctypes
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from shardinit._torch import no_modes

MAX_EARLIER_NUMEL = 2**27  # to draw, and drop, on the way to one that is wanted
_STAMP = slice(24, 28)  # the Mersenne Twister's first word, whose low 31 bits it never reads again
_HEAD = ctypes.c_char * 40  # the seed, the position and two words, which tell states apart
_POSITION = slice(16, 24)
_NOTHING_DRAWN = bytes(8)
_FINAL = 2**30  # marks a stamp that outlives its recording
_STAMPS = itertools.count(1)
with torch.inference_mode(False):
    _DROPPED = torch.empty((), dtype=torch.float32, device="cpu")  # takes one number at a time

Run = Callable[[Generator], list[Tensor] | None]
"""Makes a draw with torch, and returns its results. None if it cannot."""


@dataclass(eq=False)
class Use:
    """One call that draws from a generator, which torch can make when its values are wanted."""

    before: "Use | None"
    first_state: Tensor  # of the generator, as the code seeded it
    run: Run
    numel: int
    state_after: Tensor | None = None

    def results(self) -> list[Tensor] | None:
        """Return torch's values, or None if this call or an earlier one cannot be made."""
        chain = [self]
        while (before := chain[-1].before) is not None and before.state_after is None:
            chain.append(before)
        if sum(use.numel for use in chain[1:]) > MAX_EARLIER_NUMEL:
            return None
        results, generator = None, Generator()
        with no_modes():
            for use in reversed(chain):
                state = use.first_state if use.before is None else use.before.state_after
                assert state is not None
                if (results := use.run(generator.set_state(state))) is None:
                    return None
                use.state_after = generator.get_state()
        return results


@dataclass(frozen=True, eq=False)
class Place:
    """How a generator was seeded, and how far the recorded draws have moved it."""

    origin: str | None  # the seed's name. None if the default generator was not seeded here.
    first_state: Tensor
    index: int = 0
    last_use: Use | None = None
    on_meta: "Place | None" = None  # of the draws on the meta device, which do not move torch's

    def for_meta(self) -> "Place":
        return self.on_meta or Place(self.origin and f"meta.{self.origin}", self.first_state)

    def without_uses(self) -> "Place":
        """Return a copy that keeps no recording alive, and cannot give torch's values."""
        unknown = self.last_use and Use(None, self.first_state, lambda generator: None, 0)
        return replace(self, last_use=unknown, on_meta=self.on_meta and self.on_meta.without_uses())


_LEFT_BY_RECORDINGS: dict[int, Place] = {}  # so that the next one goes on from there
_WATCHING: "dict[Generators, int]" = {}  # each with its thread


class Generators:
    """The places of the CPU generators in one recording. Call it with the modes off."""

    def __init__(self) -> None:
        self.default: Place | None = None  # until the code seeds that generator or saves its state
        self._places: dict[int, Place] = {}  # by stamped state
        self._stamped: set[Generator] = set()
        self._last_seen = b""  # the head of the default generator's state
        self._used_heads: set[bytes] = set()  # of the states that unfollowed draws started from
        self._other_heads: set[bytes] = set()  # the same for draws from other generators
        self._is_rewound = False  # the code last set the default generator to one of `_used_heads`
        self._start: Tensor | None = None  # the default generator's state before the recording
        self._steps = 0  # the numbers that `step_default` has taken since

    def watch_default(self) -> None:
        """From now until `finish`, notice calls of the default generator's own methods.

        They cannot be patched. `manual_seed` shows only as a state that was just seeded, and
        `set_state` as a state that was seen before.
        """
        _WATCHING[self] = threading.get_ident()
        self._start = (generator := torch.default_generator).get_state()
        if _is_just_seeded(generator):  # so that the same seed shows
            self._stamp(generator, Place(None, self._start))

    def follows_default(self) -> bool:
        """Return whether the code has seeded the default generator, or saved its state."""
        head = _head(torch.default_generator)
        if head != self._last_seen:
            self._last_seen = head
            is_seeded = head[_POSITION] == _NOTHING_DRAWN and self in _WATCHING
            if is_seeded and _is_just_seeded(torch.default_generator):
                self.note_default_set()
        return self.default is not None

    def step_default(self) -> bool:
        """Move the default generator for a draw, after `follows_default` has returned False.

        Return whether the draw repeats an earlier one. This takes a number from the generator,
        since a stamp could undo the draws of another thread.
        """
        head = self._last_seen
        repeats = (head in self._used_heads or head in self._other_heads) and self in _WATCHING
        self._used_heads.add(head)
        self._steps += 1
        _DROPPED.uniform_()
        return repeats

    def repeats_unfollowed(self, generator: Generator) -> bool:
        """Note a followed draw. Return whether it repeats one that `step_default` was told of."""
        if generator.device.type != "cpu" or self not in _WATCHING:
            return False
        if generator is torch.default_generator:
            return self._is_rewound or self._last_seen in self._used_heads
        self._other_heads.add(head := _head(generator))
        return head in self._used_heads

    def place(self, generator: Generator) -> Place | None:
        is_default = generator is torch.default_generator
        if is_default and self.default is None:
            return None
        # Other threads may move the default generator, which is no seeding.
        known = self._places.get(_key(generator.get_state()))
        return known or (self.default if is_default else _first_place(generator))

    def move(self, generator: Generator, place: Place) -> None:
        self._stamp(generator, place)
        if generator is torch.default_generator:
            self.default, self._last_seen = place, b""

    def follow_default(self) -> None:
        """Stamp the default generator where it is, without counting that as a seed."""
        self.follows_default()
        generator = torch.default_generator
        known = self.place(generator) or self._places.get(_key(generator.get_state()))
        self.move(generator, known or Place(None, generator.get_state()))

    def note_default_set(self) -> None:
        """Note that the code has just seeded the default generator, or set its state."""
        generator = torch.default_generator
        self._is_rewound = _head(generator) in self._used_heads
        known = self._places.get(_key(generator.get_state()))
        self.move(generator, known or _first_place(generator))

    def finish(self) -> None:
        """Leave the default generator as it was last seeded, and the others moved on.

        Call it again once torch has made more of their draws.
        """
        _WATCHING.pop(self, None)
        if torch.default_generator in self._stamped:
            hide_seeding_from_other_threads()
        for generator in self._stamped:
            if place := self._places.get(_key(generator.get_state())):
                if generator is torch.default_generator or place.origin is None:
                    generator.set_state(place.first_state)
                else:
                    generator.set_state(state := _final_state(place))
                    self._places[_key(state)] = place
        self._undo_steps()

    def _undo_steps(self) -> None:
        """Put the default generator back, unless anything but `step_default` has moved it."""
        if not self._steps or self._start is None:
            return
        twin = Generator().set_state(self._start)
        torch.rand(self._steps, dtype=torch.float32, device="cpu", generator=twin)
        self._steps = 0
        if _head(twin) == _head(torch.default_generator):
            hide_seeding_from_other_threads()
            torch.default_generator.set_state(self._start)

    def _stamp(self, generator: Generator, place: Place) -> None:
        state = _stamped(place.first_state, next(_STAMPS) % _FINAL)
        self._places[_key(state)] = place
        self._stamped.add(generator)
        generator.set_state(state)


def hide_seeding_from_other_threads() -> None:
    """Stop other threads' recordings from taking this thread's next seed for their own."""
    for generators, thread in list(_WATCHING.items()):
        if thread != threading.get_ident():
            _WATCHING.pop(generators, None)


def seed_name(seed: int) -> str:
    return f"manual_seed({seed})"


def _first_place(generator: Generator) -> Place:
    state = generator.get_state()
    if left := _LEFT_BY_RECORDINGS.get(_key(state)):
        return left
    if _is_just_seeded(generator):
        return Place(seed_name(generator.initial_seed()), state)
    number = torch.empty((), dtype=torch.int64, device="cpu")
    return Place(f"state({number.random_(generator=generator.clone_state()).item()})", state)


def _is_just_seeded(generator: Generator) -> bool:
    seeded = Generator().manual_seed(generator.initial_seed())
    return _key(generator.get_state()) == _key(seeded.get_state())


def _final_state(place: Place) -> Tensor:
    """Return torch's own state at `place` if it is known, or else one that stands for it."""
    if place.on_meta is None and place.last_use and place.last_use.state_after is not None:
        return place.last_use.state_after
    number = hash((place.index, place.for_meta().index)) % _FINAL
    state = _stamped(place.first_state, _FINAL | number)
    _LEFT_BY_RECORDINGS[_key(state)] = place.without_uses()
    return state


def _stamped(state: Tensor, number: int) -> Tensor:
    stamped = state.clone()
    stamped[_STAMP].view(torch.int32).bitwise_xor_(number)
    return stamped


def _head(generator: Generator) -> bytes:
    state = generator.get_state()
    return _HEAD.from_address(state.data_ptr()).raw  # far quicker than through NumPy


def _key(state: Tensor) -> int:
    return hash(state.numpy().tobytes())
