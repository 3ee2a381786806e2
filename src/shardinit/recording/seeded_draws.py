"""Intercept the calls that seed a generator or draw from one, and report them to `OwnSeeds`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from shardinit._torch import (
    Operator,
    is_default_generator,
    leaves,
    map_leaves,
    no_modes,
    replaced,
    replaced_on_all_threads,
    replacing_trunc_normal,
)
from shardinit.init import deferred_keys, trunc_normal_
from shardinit.layout import StridedRegion
from shardinit.recipe import View, evaluate
from shardinit.recording.generators import Run, hide_seeding_from_other_threads, seed_name
from shardinit.recording.histories import UNSEEN_STATE, StorageHistories


class _Operand(NamedTuple):
    region: StridedRegion  # torch's values for a draw depend on the strides
    dtype: torch.dtype
    values: View | None = None

    def blank(self) -> Tensor:
        shape, strides = self.region.shape, self.region.strides
        return torch.empty_strided(shape, strides, dtype=self.dtype, device="cpu")


def seeded_op(
    histories: StorageHistories,
    op: Operator,
    arguments: Mapping[str, Any],
    record: Callable[[], Any],
) -> Any:
    """Return `record()`, which records the random `op`, and note the use of its generator."""
    if not _start_call(histories, arguments.get("generator"), leaves(arguments, Tensor)):
        return record()

    def operand(name: str, tensor: Tensor) -> _Operand:
        is_read = name not in op.unread and not (name in op.written and "bernoulli" in str(op))
        values = histories.read(tensor) if is_read else None
        return _Operand(StridedRegion.of(tensor), tensor.dtype, values)

    def real(operand: _Operand) -> Tensor:
        if operand.values is None:
            return operand.blank()
        view = histories.seeds.exact(operand.values, is_read=False)
        if view.traits.needs_seed or view.traits.has_unwritten:
            raise LookupError
        return evaluate(view)

    def run(generator: Generator) -> list[Tensor] | None:
        try:
            return _run_with(generator, op, map_leaves(noted, _Operand, real))
        except LookupError:
            return None

    noted = {
        name: map_leaves(value, Tensor, lambda tensor, name=name: operand(name, tensor))  # type: ignore[misc]
        for name, value in arguments.items()
    }
    with _in_seeded_draw(histories):
        returned = record()
    found = leaves([[arguments[name] for name in op.written], returned], Tensor)
    results = list({id(tensor): tensor for tensor in found}.values())
    options = {"generator": None, "pin_memory": None, "device": torch.device("cpu")}
    options |= {"dtype": results[0].dtype} if results else {}  # type: ignore[dict-item]
    noted |= {name: value for name, value in options.items() if name in noted}
    _note_use(histories, run, results)
    return returned


@contextlib.contextmanager
def following_seeds(histories: StorageHistories) -> Iterator[None]:
    """On this thread, intercept seeds, saved and restored states, and our own initialisers.

    `trunc_normal_`, whose sampler loops, is recorded as one draw.
    """

    def sample(
        tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Tensor:
        if not _start_call(histories, generator, [tensor]):
            return trunc_normal_(tensor, mean, std, a, b, generator)
        with _in_seeded_draw(histories):
            trunc_normal_(tensor, mean, std, a, b, generator)
        bounds = [float(bound) for bound in (mean, std, a, b)]
        with no_modes():
            out = _Operand(StridedRegion.of(tensor), tensor.dtype)
            _note_use(
                histories, lambda g: [own_sample(out.blank(), *bounds, generator=g)], [tensor]
            )
        return tensor

    def before_our_initialiser(generator: Generator | None, tensors: list[Tensor]) -> None:
        if _start_call(histories, generator, tensors, takes_a_key=True):
            with no_modes():
                histories.seeds.note_use(_take_a_key, 1, {})

    with contextlib.ExitStack() as stack:
        stack.callback(_finish, histories)
        stack.enter_context(deferred_keys(before_our_initialiser))
        own_sample = stack.enter_context(replacing_trunc_normal(sample))
        for owner, name, wrapper in _WRAPPERS:
            _wrap(stack, owner, name, functools.partial(wrapper, histories))
        for name in ("manual_seed", "seed", "set_rng_state"):
            stack.enter_context(replaced_on_all_threads(torch.random, name, _set_default))
        with no_modes():
            histories.seeds.generators.watch_default()
        yield


def _start_call(
    histories: StorageHistories,
    generator: Generator | None,
    tensors: Iterable[Tensor],
    *,
    takes_a_key: bool = False,
) -> bool:
    """Note where the next draws come from. Return whether they use a followed generator anew."""
    seeds = histories.seeds
    if histories.in_seeded_draw:
        return False
    is_default = generator is None or is_default_generator(generator)
    generator = torch.default_generator if generator is None or is_default else generator
    with no_modes():
        if is_default and not seeds.generators.follows_default():
            seeds.skip_call()
            histories.note_unseeded_draw()
            return False
        if seeds.generators.repeats_unfollowed(generator):
            histories.refuse(UNSEEN_STATE)
        device_type = seeds.devices.type_for(tensors)
    if is_default and device_type == "cuda" and seeds.devices.has_accelerator_seed:
        histories.refuse(
            "this draws on a GPU whose generator was seeded apart from the CPU's, which defer "
            "cannot follow. Seed with torch.manual_seed, or pass generator=."
        )
    seeds.start_call(generator, device_type, takes_a_key)
    return True


def _note_use(histories: StorageHistories, run: Run, results: list[Tensor]) -> None:
    writes = {n: histories.state(t) for n, t in enumerate(results) if t.is_meta and t.numel()}
    histories.seeds.note_use(run, sum(tensor.numel() for tensor in results), writes)


def _run_with(generator: Generator, op: Operator, arguments: dict[str, Any]) -> list[Tensor]:
    if op.with_generator is not None:
        return op.with_generator.run(arguments | {"generator": generator})[1]
    original = torch.default_generator.get_state()
    hide_seeding_from_other_threads()
    try:
        torch.default_generator.set_state(generator.get_state())
        results = op.run(arguments)[1]
        generator.set_state(torch.default_generator.get_state())
    finally:
        torch.default_generator.set_state(original)
    return results


def _take_a_key(generator: Generator) -> list[Tensor]:
    return [torch.empty(1, dtype=torch.int64, device="cpu").random_(generator=generator)]


@contextlib.contextmanager
def _in_seeded_draw(histories: StorageHistories) -> Iterator[None]:
    histories.in_seeded_draw = True
    try:
        yield
    finally:
        histories.in_seeded_draw = False


def _finish(histories: StorageHistories) -> None:
    with no_modes():
        histories.seeds.generators.finish()


def _set_default(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    hide_seeding_from_other_threads()
    return original(*args, **kwargs)


def _seed(histories: StorageHistories, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with no_modes():
        args, kwargs = map_leaves((args, kwargs), Tensor, lambda t: histories.compute(t, "A seed"))
        result = _set_default(original, *args, **kwargs)
        histories.seeds.generators.note_default_set()
    histories.seeds.devices.has_accelerator_seed = False
    return result


def _set_state(histories: StorageHistories, original: Any, /, new_state: Tensor) -> None:
    with no_modes():
        _set_default(original, histories.compute(new_state, "set_rng_state()"))
        histories.seeds.generators.note_default_set()


def _get_state(histories: StorageHistories, original: Any, /) -> Any:
    with no_modes():
        histories.seeds.generators.follow_default()
        return original()


def _seed_accelerator(histories: StorageHistories, original: Any, /, seed: int) -> None:
    original(seed)
    seeds, name = histories.seeds, seed_name(int(seed) % 2**64)
    place = seeds.generators.default
    if place is None or (place.origin, place.index) != (name, 0):
        seeds.devices.has_accelerator_seed = True
        with no_modes():
            seeds.generators.follow_default()


_WRAPPERS: list[tuple[object, str, Callable[..., Any]]] = [
    (torch.random, "manual_seed", _seed),
    (torch.random, "seed", _seed),
    (torch.random, "set_rng_state", _set_state),
    (torch.random, "get_rng_state", _get_state),
    (torch.cuda, "manual_seed", _seed_accelerator),
    (torch.cuda, "manual_seed_all", _seed_accelerator),
]


def _wrap(
    stack: contextlib.ExitStack, owner: object, name: str, wrapper: Callable[..., Any]
) -> None:
    original: Callable[..., Any] = stack.enter_context(
        replaced(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    )
