"""Run one recorded call on real tensors, so that its bits depend on nothing but its inputs."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from shardinit._torch import map_leaves, no_autocast, undoing
from shardinit.errors import RecordingError
from shardinit.kernels import allocate
from shardinit.recipe.steps import Call, DrawName, TensorSpec, View
from shardinit.stream import key_value
from shardinit.turns import running_alone, taking_turn

CPU = torch.device("cpu")
LANES = 128  # a multiple of every unrolled vector loop in torch's CPU kernels


def key_of(key: DrawName | int, seed: int | None) -> int:
    if isinstance(key, int):
        return key
    assert seed is not None
    return key_value(seed, key.text or "")


def run_on_full_tensors(
    call: Call, inputs: Mapping[View, Tensor], seed: int | None
) -> list[Tensor]:
    """Return the results of `call` on the CPU. It may write to `inputs`."""
    arguments = map_leaves(call.arguments, View, inputs.__getitem__)
    arguments = map_leaves(
        arguments, TensorSpec, lambda spec: allocate(spec.shape, spec.dtype, CPU)
    )
    if "device" in arguments:
        arguments["device"] = CPU
    operator = call.operator
    with contextlib.ExitStack() as stack:
        stack.enter_context(_as_recorded(call))
        if call.draw_name is not None:
            if operator.with_generator is None:
                stack.enter_context(torch.random.fork_rng(devices=()))
                generator = torch.default_generator
            else:
                operator = operator.with_generator
                generator = arguments["generator"] = torch.Generator()
            generator.manual_seed(key_of(call.draw_name, seed))
        results = operator.run(arguments)[1]
    found = tuple(TensorSpec(tuple(result.shape), result.dtype) for result in results)
    if call.results and found != call.results:
        raise RecordingError(
            f"{call.line}: {operator} gave {found}, but was recorded as giving {call.results}. "
            "Pass rules= for the tensors that depend on it."
        )
    return results


def run_on_block(call: Call, inputs: Mapping[View, Tensor]) -> Tensor:
    """Run a blockwise `call` on slices of its inputs."""
    return _run_to_one(call, map_leaves(call.arguments, View, inputs.__getitem__))


def run_elementwise(call: Call, inputs: Mapping[View, Tensor], size: int) -> Tensor:
    """Run `call` on flat inputs of `size` elements, which it leaves unchanged.

    Torch's vector loop and its scalar tail can round differently. The caller pads to a multiple
    of `LANES` and runs on one thread, so that no element meets the tail.
    """
    arguments = map_leaves(call.arguments, View, inputs.__getitem__)
    for name in call.operator.written:
        if name in call.operator.unread:
            device = next(iter(inputs.values())).device if inputs else CPU
            shape, dtype = call.results[0]
            dtype = wide(dtype) if call.traits.is_random else dtype
            arguments[name] = allocate((size,) if shape else (), dtype, device)
        else:
            arguments[name] = arguments[name].clone()
    return _run_to_one(call, arguments)


def _run_to_one(call: Call, arguments: Mapping[str, object]) -> Tensor:
    with _as_recorded(call):
        result: Tensor = call.operator.call(arguments)
    return result


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that steps after a draw are computed in."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


@contextlib.contextmanager
def _as_recorded(call: Call) -> Iterator[None]:
    """Restore the default dtype where it could matter, and name the user's line in any error."""
    matters = not any(view.dtype.is_floating_point for view in call.inputs)
    try:
        # Autocast's casts were recorded as steps.
        with (
            no_autocast(),
            _default_dtype(call.default_dtype) if matters else contextlib.nullcontext(),
        ):
            yield
    except (RuntimeError, IndexError) as error:
        raise RecordingError(f"{call.line}: {call.operator} failed on replay: {error}") from error


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set the process-wide default dtype, while no other thread records or replays."""
    with taking_turn():
        if (current := torch.get_default_dtype()) == dtype:
            yield
            return
        with running_alone(), undoing(lambda: torch.set_default_dtype(current)):
            torch.set_default_dtype(dtype)
            yield
