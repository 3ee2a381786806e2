"""The seeds that recorded code sets: they name its draws, and give its buffers torch's values.

A seeded draw is recorded like any other, under a name from its generator's place. It is also noted
as a *use* of that generator. Where torch's values are wanted, torch runs that use and those before
it, and a literal takes the draw's place. docs/reference/stream.md states the rule.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Generator

from shardinit.recipe import (
    Copy,
    DrawName,
    Elementwise,
    Literal,
    Renamer,
    Task,
    View,
    Write,
    evaluate,
    reachable,
)
from shardinit.recording.asked_devices import AskedDevices
from shardinit.recording.generators import Generators, Place, Run, Use
from shardinit.stream import Distribution, Normal

_NORMAL_BLOCK = 16  # torch makes normal values in blocks, and redraws a last one that is not full
_KEY_WORDS = 2  # what one of our own initialisers takes from a generator


class NamedView(NamedTuple):
    """A tensor of the model at the end of a recording."""

    name: str
    view: View
    is_parameter: bool


class _Result(NamedTuple):
    """One of the tensors that a random call writes."""

    use: Use
    number: int
    origin: str
    signature: Hashable  # equal for twins


@dataclass
class _RandomCall:
    """The random op or initialiser that is being recorded."""

    generator: Generator
    device_type: str
    takes_a_key: bool  # as our own initialisers do
    draws: list[Hashable] = field(default_factory=list)


class OwnSeeds:
    """Names the seeded draws of one recording, and gives them torch's values where needed.

    Call it with the modes off.
    """

    def __init__(self) -> None:
        self.generators = Generators()
        self.devices = AskedDevices()
        self._seeded: set[DrawName] = set()
        self._call: _RandomCall | None = None
        self._results: dict[Write, _Result] = {}
        self._read: set[Write] = set()
        self._unseeded: dict[Hashable, DrawName] = {}

    @property
    def follows_default(self) -> bool:
        """Whether the default generator was followed at the last draw, or has been since."""
        return self.generators.default is not None

    def start_call(self, generator: Generator, device_type: str, takes_a_key: bool) -> None:
        """Note that the draws from now until the next call come from `generator`."""
        self._call = _RandomCall(generator, device_type, takes_a_key)

    def skip_call(self) -> None:
        """Note that the next draws come from the default generator, which is not followed."""
        self._call = None

    def draw_name(self, numel: int, kind: Distribution | str) -> DrawName:
        """Return the name of the next draw. `kind` is its distribution, or the name of its op."""
        name = DrawName() if self._call is None else self._next_name(self._call, numel, kind)
        if name.origin is not None:
            self._seeded.add(name)
        return name

    def _next_name(self, call: _RandomCall, numel: int, kind: Distribution | str) -> DrawName:
        if call.generator.device.type != "cpu":
            return _on_accelerator(call.generator)
        if (place := self._place(call)) is None:
            return DrawName()
        is_op = isinstance(kind, str)
        call.draws.append((place.index, numel, kind if is_op else type(kind).__name__))
        count = max(numel, 1) if is_op else numel
        if isinstance(kind, Normal) and numel % _NORMAL_BLOCK:
            count += _NORMAL_BLOCK
        count = _KEY_WORDS if call.takes_a_key else count
        self._move(call, replace(place, index=place.index + count))
        if place.origin is None:
            return self._unseeded.setdefault((call.device_type, call.draws[-1]), DrawName())
        if is_op or call.takes_a_key:
            return DrawName(f"{place.origin}+{place.index}", origin=place.origin)
        return DrawName(place.origin, origin=place.origin, start=place.index)

    def note_use(self, run: Run, numel: int, results: Mapping[int, Write]) -> None:
        """Note how torch would make this call. `results` are its writes, by their number."""
        call = self._call
        assert call is not None
        if call.generator.device.type != "cpu" or call.device_type not in ("cpu", "meta"):
            return  # an accelerator's generator has other values, and leaves the CPU's alone
        if (place := self._place(call)) is None or place.origin is None:
            return
        use = Use(place.last_use, place.first_state, run, numel)
        self._move(call, replace(place, last_use=use))
        for number, write in results.items():
            self._results[write] = _Result(use, number, place.origin, (place.origin, *call.draws))

    def exact(self, view: View, *, is_read: bool = True) -> View:
        """Return `view` with torch's values for its seeded draws, if it then needs no seed.

        With `is_read`, the code sees those values, so the model's tensors must get them too.
        """
        if not view.traits.needs_seed or not (found := self._behind([view])):
            return view
        exact = View(_Replacer(self._literals(found)).state(view.state), view.region)
        if exact.traits.needs_seed:
            return view
        self._read.update(found if is_read else ())
        return exact

    def with_torchs_values(self, tensors: Sequence[NamedView]) -> list[View]:
        """Return the final views of `tensors`, whose draws have their names.

        A draw keeps the stream's values if only parameters, and what is made from them, need it.
        Any other that torch cannot make is marked, for `materialize` to refuse if it is needed.
        """
        if not self._seeded:
            return [tensor.view for tensor in tensors]
        streamed = _draws(tensor.view for tensor in tensors if tensor.is_parameter)
        streamed -= _draws(map(_whole, self._read)) | _draws_of_buffers(tensors)
        found, wanted = self._behind(tensor.view for tensor in tensors), []
        for write in found:
            draws = _draws([_whole(write)])  # with those of its operands
            if any(draw.origin is None or draw in streamed for draw in draws):
                streamed |= draws
            else:
                wanted.append(write)
        literals = self._literals(wanted)
        made = {self._results[write].signature for write in (*literals, *self._read)}
        twins = (w for w in found if w not in literals and self._results[w].signature in made)
        literals |= self._literals(twins)
        self.generators.finish()

        sharing: dict[Write, list[View]] = {}
        for _, view, _ in tensors:
            sharing.setdefault(view.state, []).append(view)
        states = {state: self._with_literals(group, literals) for state, group in sharing.items()}
        views = [View(states[view.state], view.region) for _, view, _ in tensors]
        for draw in (_draws(views) & self._seeded) - streamed:
            draw.lacks_torchs_values = True
        return views

    def _with_literals(self, group: list[View], literals: Mapping[Write, Literal]) -> Write:
        """Return the state that the views in `group` share, with `literals` in place of draws."""
        view = group[0]
        if not (replaced := [write for write in self._behind(group) if write in literals]):
            return view.state
        exact = View(_Replacer(literals).state(view.state), view.region)
        traits = exact.traits
        if len(group) > 1 or traits.is_random or traits.is_saved or traits.has_unwritten:
            return exact.state
        if not view.region.is_nested or view.region != view.state.region:
            return exact.state
        literal = Literal(evaluate(exact).contiguous(), literals[replaced[0]].origin)
        return _copy_of(literal, view.state, Write.nothing(view.dtype))  # drops the operands

    def _behind(self, views: Iterable[View]) -> list[Write]:
        """Return the seeded writes that `views` depend on."""
        writes = (write for view in views for write in reachable(view)) if self._results else ()
        return [write for write in dict.fromkeys(writes) if write in self._results]

    def _literals(self, writes: Iterable[Write]) -> dict[Write, Literal]:
        """Return torch's values for those of `writes` that torch can make."""
        literals = {}
        for write in writes:
            use, number, origin, _ = self._results[write]
            if (results := use.results()) is not None:
                literals[write] = Literal(results[number].contiguous(), origin)
        return literals

    def _place(self, call: _RandomCall) -> Place | None:
        place = self.generators.place(call.generator)
        return place.for_meta() if place and call.device_type == "meta" else place

    def _move(self, call: _RandomCall, place: Place) -> None:
        if call.device_type == "meta" and (on_cpu := self.generators.place(call.generator)):
            place = replace(on_cpu, on_meta=place)
        self.generators.move(call.generator, place)


class _Replacer(Renamer):
    """Copies a graph with literals in the place of some writes, and renames nothing."""

    def __init__(self, literals: Mapping[Write, Literal]) -> None:
        super().__init__("")
        self._literals = literals

    def _write(self, write: Write) -> Task[Write]:
        if write in self._literals and write not in self._copies and write.previous is not None:
            previous = yield self._write(write.previous)
            self._copies[write] = _copy_of(self._literals[write], write, previous)
        return (yield from super()._write(write))

    def _draw_name(self, draw_name: DrawName) -> DrawName:
        return draw_name


def _on_accelerator(generator: Generator) -> DrawName:
    """Name a draw after the offset of an accelerator's generator, and move that offset on."""
    origin = f"{generator.device.type}.manual_seed({generator.initial_seed()})"
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # torch takes only multiples of 4
    return DrawName(f"{origin}+{offset}", origin=origin)


def _copy_of(literal: Literal, like: Write, previous: Write) -> Write:
    source = View.of(literal, like.region.shape, like.dtype)
    return Write(like.dtype, like.region, Copy(source), previous)


def _whole(write: Write) -> View:
    return View(write, write.region)


def _draws(views: Iterable[View]) -> set[DrawName]:
    return {name for view in views for write in reachable(view) if (name := write.draw_name)}


def _draws_of_buffers(tensors: Sequence[NamedView]) -> set[DrawName]:
    """Return the draws that buffers and attributes depend on, other than through a parameter."""
    own = [write for tensor in tensors if tensor.is_parameter for write in tensor.view.live]
    skipped = set(own)
    for write in own:  # what a parameter was before a cast, a copy or an op in place
        earlier = write.inputs if isinstance(write.step, Copy) else ()
        if isinstance(write.step, Elementwise) and write.step.call.operator.written == ("self",):
            earlier = (write.step.call.arguments["self"],)
        own += (fresh := {w for view in earlier for w in view.live} - skipped)
        skipped |= fresh

    def other_writes(view: View) -> list[Write]:
        return [write for write in view.live if write not in skipped]

    views = (tensor.view for tensor in tensors if not tensor.is_parameter)
    return {name for view in views for w in reachable(view, other_writes) if (name := w.draw_name)}
