"""Note each draw that may come from the constructor's own seed, so that torch can make it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from shardinit._torch import (
    Operator,
    leaves,
    map_leaves,
    no_modes,
    replaced,
    replacing_trunc_normal,
)
from shardinit.init import trunc_normal_
from shardinit.layout import StridedRegion
from shardinit.recipe import View, evaluate
from shardinit.recording.histories import StorageHistories
from shardinit.recording.seeds import Run


class _Operand(NamedTuple):
    region: StridedRegion  # torch's values for a draw depend on the strides
    dtype: torch.dtype
    values: View | None = None

    def blank(self) -> Tensor:
        shape, strides = self.region.shape, self.region.strides
        return torch.empty_strided(shape, strides, dtype=self.dtype, device="cpu")


def may_be_seeded(histories: StorageHistories, generator: Generator | None) -> bool:
    is_own = generator is not None or histories.seeds.follows_default
    return is_own and not histories.in_seeded_draw


def seeded_op(
    histories: StorageHistories,
    op: Operator,
    arguments: Mapping[str, Any],
    record: Callable[[], Any],
) -> Any:
    """`record()`, which records the random `op`, noted as a use of its generator."""

    def operand(name: str, tensor: Tensor) -> _Operand:
        is_read = name not in op.unread and not (name in op.written and "bernoulli" in str(op))
        values = histories.read(tensor) if is_read else None
        return _Operand(StridedRegion.of(tensor), tensor.dtype, values)

    def real(operand: _Operand) -> Tensor:
        if operand.values is None:
            return operand.blank()
        view = histories.seeds.exact(operand.values)
        if view.traits.needs_seed or view.traits.has_unwritten:
            raise LookupError
        return evaluate(view)

    def run() -> list[Tensor] | None:
        try:
            return op.run(map_leaves(noted, _Operand, real))[1]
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
    what = str(op), repr(map_leaves(noted, _Operand, lambda operand: operand.region.shape))
    _note(histories, arguments.get("generator"), run, what, results)
    return returned


def note_unknown_draw(histories: StorageHistories) -> None:
    """One of our own initialisers has drawn, after which torch's default generator is not known."""
    if may_be_seeded(histories, None):
        histories.seeds.use(None, lambda: None, 0, None)


@contextlib.contextmanager
def following_seeds(histories: StorageHistories) -> Iterator[None]:
    """Hear of `torch.manual_seed`, and record `trunc_normal_`, whose sampler loops, as one draw."""

    def manual_seed(seed: int) -> Any:
        with no_modes():
            generator = own_manual_seed(seed)
            histories.seeds.note_manual_seed()
        return generator

    def sample(
        tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Tensor:
        if not may_be_seeded(histories, generator):
            return trunc_normal_(tensor, mean, std, a, b, generator)
        with _in_seeded_draw(histories):
            trunc_normal_(tensor, mean, std, a, b, generator)
        with no_modes():
            out, bounds = _Operand(StridedRegion.of(tensor), tensor.dtype), (mean, std, a, b)
            what = out.region.shape, *map(float, bounds)
            _note(
                histories, generator, lambda: [own_sample(out.blank(), *what[1:])], what, [tensor]
            )
        return tensor

    try:
        with (
            replaced(torch.random, "manual_seed", manual_seed) as own_manual_seed,
            replacing_trunc_normal(sample) as own_sample,
        ):
            yield
    finally:
        if histories.seeds.writes or histories.seeds.follows_default:
            with no_modes():
                histories.seeds.restore_generators()


def _note(
    histories: StorageHistories,
    generator: Generator | None,
    run: Run,
    what: Hashable,
    results: list[Tensor],
) -> None:
    use = histories.seeds.use(generator, run, sum(tensor.numel() for tensor in results), what)
    for index, tensor in enumerate(results) if use else ():
        if use and tensor.is_meta and tensor.numel():
            histories.seeds.writes[histories.state(tensor)] = use, index


@contextlib.contextmanager
def _in_seeded_draw(histories: StorageHistories) -> Iterator[None]:
    histories.in_seeded_draw = True
    try:
        yield
    finally:
        histories.in_seeded_draw = False
