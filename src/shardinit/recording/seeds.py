"""Torch's exact values for draws that a constructor makes from a seed of its own.

Such a draw is recorded like any other, and also noted as a *use* of its generator. Where the exact
values are wanted, torch runs that use and those before it, and a literal takes the draw's place.

A recording does not advance a generator. To tell later whether the code has seeded it again, or
put back a state that it saved, each use leaves a state of its own there until the recording ends.
"""

import itertools
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from shardinit._torch import no_modes
from shardinit.messages import listed
from shardinit.recipe import (
    Copy,
    DrawName,
    Literal,
    Renamer,
    Task,
    View,
    Write,
    evaluate,
    reachable,
)

MAX_EARLIER_NUMEL = 2**27  # to draw, and drop, on the way to one that is wanted
_STAMP = slice(2048, 2052)  # a word in the middle of the Mersenne Twister's state
_STAMPS = itertools.count(1)

Run = Callable[[], list[Tensor] | None]
"""Makes the draw with torch's default generator. None if an operand depends on our seed."""


@dataclass(eq=False)
class Use:
    before: "Use | None"
    first_state: Tensor  # of the generator, as the code seeded it
    run: Run
    numel: int
    signature: int  # equal for two uses that torch would give equal values
    is_explicit: bool  # by `generator=`, not by `torch.manual_seed`
    state_after: Tensor | None = None

    def results(self) -> list[Tensor] | None:
        chain = [self]
        while (before := chain[-1].before) is not None and before.state_after is None:
            chain.append(before)
        if sum(use.numel for use in chain[1:]) > MAX_EARLIER_NUMEL:
            return None
        results = None
        with no_modes(), torch.random.fork_rng(devices=()):
            for use in reversed(chain):
                state = use.first_state if use.before is None else use.before.state_after
                assert state is not None
                torch.set_rng_state(state)
                if (results := use.run()) is None:
                    return None
                use.state_after = torch.get_rng_state()
        return results


class Held(NamedTuple):
    """A tensor at the end of a recording."""

    name: str
    view: View
    is_saved: bool  # whether it belongs in the state dict


class OwnSeeds:
    """The uses of seeded generators in one recording. Call it with the modes off."""

    def __init__(self) -> None:
        self.follows_default = False  # whether the code has called `torch.manual_seed`
        self.writes: dict[Write, tuple[Use, int]] = {}  # each with the number of its result
        self._last_use: dict[int, Use | None] = {}  # by the state that a generator then has
        self._stamped: set[Generator] = set()
        self._read: set[Write] = set()

    def note_manual_seed(self) -> None:
        self.follows_default = True
        self._last_use[_key(torch.get_rng_state())] = None

    def use(self, generator: Generator | None, run: Run, numel: int, what: Hashable) -> Use | None:
        """Note a draw. None unless its generator is one that the code has seeded."""
        generator = generator or torch.default_generator
        is_explicit = generator is not torch.default_generator
        if generator.device.type != "cpu" or not (is_explicit or self.follows_default):
            return None
        state = generator.get_state()
        if (key := _key(state)) not in self._last_use and not is_explicit:
            return None
        before = self._last_use.get(key)
        signature = hash((key if before is None else before.signature, what))
        use = Use(
            before, before.first_state if before else state, run, numel, signature, is_explicit
        )
        stamped = use.first_state.clone()
        stamped[_STAMP].view(torch.int32).bitwise_xor_(next(_STAMPS))
        generator.set_state(stamped)
        self._last_use[_key(stamped)] = use
        self._stamped.add(generator)
        return use

    def restore_generators(self) -> None:
        for generator in self._stamped:
            if use := self._last_use.get(_key(generator.get_state())):
                generator.set_state(use.first_state)

    def exact(self, view: View) -> View:
        """`view` with torch's values, if it then needs no seed. The model gets the same values."""
        if not view.traits.needs_seed or not (found := self._behind([view])):
            return view
        exact = View(_replaced(view.state, self._values(found)), view.region)
        if exact.traits.needs_seed:
            return view
        self._read.update(found)
        return exact

    def settled(self, tensors: Sequence[Held]) -> list[View]:
        """The final views, given that their draws have names.

        A draw keeps the stream's values if a saved tensor depends on it, unless the code read it.
        """
        if not self.writes:
            return [tensor.view for tensor in tensors]
        set_aside: dict[Write, str] = {}
        for name, view, _ in filter(lambda tensor: tensor.is_saved, tensors):
            for write in self._behind([view]):
                if write not in self._read:
                    set_aside.setdefault(write, name)
        self._warn_of_twins(set_aside)
        sharing: dict[Write, list[Held]] = {}
        for tensor in tensors:
            sharing.setdefault(tensor.view.state, []).append(tensor)
        states = {state: self._settled(group, set_aside) for state, group in sharing.items()}
        for write in self.writes:
            for earlier in reachable(View(write, write.region)):
                if earlier.draw_name is not None:
                    earlier.draw_name.seed_set_aside = True
        return [View(states[tensor.view.state], tensor.view.region) for tensor in tensors]

    def _settled(self, group: list[Held], set_aside: Collection[Write]) -> Write:
        name, view, _ = group[0]
        wanted = [w for w in self._behind(held.view for held in group) if w not in set_aside]
        if not wanted:
            return view.state
        values = self._values(wanted)
        exact = View(_replaced(view.state, values), view.region)
        if any(self.writes[write][0].is_explicit for write in wanted if write not in values):
            warnings.warn(
                f"{name} is not saved, and comes from a generator of the constructor's own, but "
                "torch's values for it cannot be made: that generator first draws too much, or "
                "from other random values. Give the tensor a generator to itself.",
                stacklevel=2,
            )
        traits = exact.traits
        if len(group) > 1 or traits.is_random or traits.is_saved or traits.has_unwritten:
            return exact.state
        if not view.region.is_nested or view.region != view.state.region:
            return exact.state
        return _literal(view.state, evaluate(exact), Write.nothing(view.dtype))  # drops operands

    def _behind(self, views: Iterable[View]) -> list[Write]:
        writes = (write for view in views for write in reachable(view)) if self.writes else ()
        return [write for write in dict.fromkeys(writes) if write in self.writes]

    def _values(self, writes: Iterable[Write]) -> dict[Write, Tensor]:
        values = {}
        for write in writes:
            use, index = self.writes[write]
            if (results := use.results()) is not None:
                values[write] = results[index]
        return values

    def _warn_of_twins(self, set_aside: Mapping[Write, str]) -> None:
        first: dict[int, tuple[Use, str]] = {}
        twins = {}
        for write, name in set_aside.items():
            use = self.writes[write][0]
            other, other_name = first.setdefault(use.signature, (use, name))
            if other is not use and other_name != name:
                twins[name] = f"{other_name} and {name}"
        if twins:
            warnings.warn(
                f"The constructor seeds torch alike more than once, which would make twins of "
                f"{listed(twins.values(), '; ', limit=3)}. Under defer they differ, since saved "
                "tensors follow materialize's seed and their names. To make them equal, build one "
                "and use copy.deepcopy.",
                stacklevel=2,
            )


class _Replacer(Renamer):
    """Copies a graph with literals in the place of some writes, and renames nothing."""

    def __init__(self, values: Mapping[Write, Tensor]) -> None:
        super().__init__("")
        self._values = values

    def _write(self, write: Write) -> Task[Write]:
        if write in self._values and write not in self._copies and write.previous is not None:
            previous = yield self._write(write.previous)
            self._copies[write] = _literal(write, self._values[write], previous)
        return (yield from super()._write(write))

    def _draw_name(self, draw_name: DrawName) -> DrawName:
        return draw_name


def _replaced(state: Write, values: Mapping[Write, Tensor]) -> Write:
    return _Replacer(values).state(state) if values else state


def _literal(like: Write, values: Tensor, previous: Write) -> Write:
    source = View.of(Literal(values.contiguous()), like.region.shape, like.dtype)
    return Write(like.dtype, like.region, Copy(source, in_constructor=True), previous)


def _key(state: Tensor) -> int:
    return hash(state.numpy().tobytes())
