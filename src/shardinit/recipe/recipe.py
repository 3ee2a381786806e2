"""A recipe: the steps that give one tensor its values."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import map_leaves
from shardinit.dtypes import raw_bytes
from shardinit.errors import RecordingError, UninitializedError
from shardinit.layout import StridedRegion, global_shape_of
from shardinit.messages import listed
from shardinit.recipe.coverage import describe_unwritten, unwritten_parts
from shardinit.recipe.describe import describe
from shardinit.recipe.schedule import schedule, scratch_bytes
from shardinit.recipe.steps import (
    BlockwiseOp,
    Constant,
    Copy,
    Draw,
    DrawName,
    Elementwise,
    FullTensorOp,
    Literal,
    Load,
    Seeded,
    View,
    Write,
    reachable,
)
from shardinit.recipe.trampoline import Task, run_task


@dataclass(frozen=True, eq=False)
class Recipe:
    view: View
    on_cpu: bool = False  # the code asked for the CPU, which counts for a plain attribute

    @staticmethod
    def lost(tensor: Tensor, reason: str) -> "Recipe":
        """Return a recipe with no values, for a tensor that was changed unrecorded."""
        return Recipe(
            View(
                Write.nothing(tensor.dtype, reason),
                StridedRegion.contiguous(global_shape_of(tensor)),
            )
        )

    def __deepcopy__(self, memo: object) -> "Recipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle recurses. Given the oldest writes first, it finds each one's inputs done already.
        return _unpickled, (_oldest_first(self.view.state), self.view, self.on_cpu)

    def __repr__(self) -> str:
        return f"Recipe({self.describe()})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.region.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype

    @property
    def is_random(self) -> bool:
        """Whether its values depend on the seed."""
        return self.view.traits.needs_seed

    @property
    def is_zero(self) -> bool:
        """Whether it is the constant 0, perhaps copied or cast."""
        steps = (write.step for write in reachable(self.view))
        return all(isinstance(s, Copy) or (isinstance(s, Constant) and s.is_zero) for s in steps)

    def describe(self) -> str:
        return describe(self.view)

    def cast(self, dtype: torch.dtype) -> "Recipe":
        if dtype == self.dtype:
            return self
        return Recipe(View.of(Copy(self.view), self.shape, dtype), self.on_cpu)

    def draws(self) -> list[DrawName]:
        view = self.view
        if isinstance(step := view.state.step, Draw) and view.live == (view.state,):  # as most are
            return [step.key] if isinstance(step.key, DrawName) else []
        writes = reachable(view) if view.traits.is_random else ()
        return [name for write in writes if (name := write.draw_name) is not None]

    def seeded(self) -> list[Seeded]:
        """Return the seeded draws and literals, in one order for all recipes of equal digest."""
        found = (
            w.step if isinstance(w.step, Literal) else w.draw_name for w in reachable(self.view)
        )
        return [each for each in found if each is not None and each.origin is not None]

    def digest(self) -> bytes:
        """Return a hash that two processes share if their values will, given equal `seeded()`."""
        writes = reachable(self.view)
        numbers = {write: number for number, write in enumerate(writes)}

        def refer(view: View) -> str:
            return f"{view.region} of {[numbers[write] for write in view.live]}"

        digest = hashlib.blake2b(refer(self.view).encode(), digest_size=16)
        for write in writes:
            detail: object = None
            name = write.draw_name
            text = name and ("" if name.origin else name.text)
            match step := write.step:
                case Constant():
                    detail = step.value
                case Literal() if step.values.numel() and step.origin is None:
                    digest.update(raw_bytes(step.values.resolve_conj().resolve_neg()))
                case Load():  # `check_same_files` compares the values
                    sources = step.tensor, *step.tensor.made_from
                    detail = [each.key for each in sources], step.tensor.shape
                case Draw():
                    start = step.stream.offset - (name.start if name else 0)
                    key = text if name else step.key
                    detail = step.distribution, step.stream._replace(offset=start), key
                case Copy():
                    detail = refer(step.source)
                case Elementwise() | BlockwiseOp() | FullTensorOp():
                    arguments = map_leaves(step.call.arguments, View, refer)
                    detail = str(step.call.operator), arguments, text, getattr(step, "index", 0)
            digest.update(repr((write.dtype, write.region, detail)).encode())
        return digest.digest()


def _oldest_first(state: Write) -> list[Write]:
    done: dict[Write, None] = {}

    def visit(write: Write) -> Task[None]:
        for earlier in (write.previous, *(view.state for view in write.inputs)):
            if earlier is not None and earlier not in done:
                yield visit(earlier)
        done[write] = None

    run_task(visit(state))
    return list(done)


def _unpickled(writes: list[Write], view: View, on_cpu: bool) -> Recipe:
    return Recipe(view, on_cpu)


def check_written(recipes: Iterable[tuple[str, Recipe]], advice: str) -> None:
    """Raise for all the named recipes that leave an element without a value.

    In `advice`, `{name}` stands for the first of them.
    """
    lost, unwritten = {}, {}
    for name, recipe in recipes:
        found = unwritten_parts(recipe.view)
        if reasons := [part.reason for part in found if part.reason]:
            lost[name] = reasons[0]
        elif found:
            unwritten[name] = describe_unwritten(found, recipe.shape)
    if lost:
        raise RecordingError(
            f"{_counted(lost, 'has', 'have')} no valid recipe: {_details(lost)}.\n"
            "Make such changes with shardinit.defer(edit, model), where edit(model) makes them, "
            f"or pass rules={{{next(iter(lost))!r}: ...}}."
        )
    if unwritten:
        raise UninitializedError(
            f"{_counted(unwritten, 'is', 'are')} never fully written: {_details(unwritten)}.\n"
            + advice.format(name=next(iter(unwritten)))
        )


def check_seeded_buffers(recipes: Iterable[tuple[str, Recipe]]) -> None:
    """Raise for all the named recipes that should have torch's values for a seed, and cannot."""
    names = [name for name, r in recipes if any(draw.lacks_torchs_values for draw in r.draws())]
    if names:
        raise RecordingError(
            f"The code seeds the draws of {listed(names)}. A seeded tensor that is no parameter "
            "gets torch's own values, but these cannot be made: their generator first draws too "
            "much, has drawn in an earlier recording or is a GPU's, or shardinit.init draws them.\n"
            "Draw each with torch, on the CPU, from a new generator=torch.Generator()"
            ".manual_seed(n). If any random values will do, set no seed inside defer, or pass "
            f"rules={{{names[0]!r}: ...}}."
        )


def check_scratch(name: str, recipe: Recipe, max_scratch_bytes: int) -> None:
    """Raise if the steps that need whole tensors would pass the limit on any window."""
    if not recipe.view.traits.calls:
        return
    needs = scratch_bytes(schedule(reversed(recipe.view.live)))
    for call, count in needs.items():
        if count > max_scratch_bytes:
            raise RecordingError(
                f"{name} depends on {call.operator} ({call.line}), which needs whole tensors: "
                f"{max(needs.values()):,} bytes on each rank, but max_scratch_bytes is "
                f"{max_scratch_bytes:,}. Raise max_scratch_bytes, or give the tensor a rule."
            )


def _counted(tensors: dict[str, str], singular: str, plural: str) -> str:
    return f"1 tensor {singular}" if len(tensors) == 1 else f"{len(tensors)} tensors {plural}"


def _details(tensors: dict[str, str]) -> str:
    return ", ".join(f"{name} ({detail})" for name, detail in tensors.items())
