"""Count the instructions that the Triton kernel runs for a contiguous normal. Needs no GPU.

The kernel chooses its form and dtype by branches that all threads take alike. A contiguous normal
takes the shortest way through the loop that passes the normal's polynomial and a store of four
elements, so a search of the machine code's control flow finds what runs.
"""

import math
import re
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardinit.stream import BODY, TAIL, TAIL_START, coefficients

# The share of elements that need the tail's polynomial: where p * (1 - p) is under this bound.
_RARE = 1 - math.sqrt(1 - 4 * 2 ** (TAIL_START - coefficients.LOG_OFFSET))

Waypoint = Callable[[str], bool]


class Instruction(NamedTuple):
    text: str
    jumps_to: list[int]


def disassemble(cubin: bytes) -> list[Instruction]:
    """The instructions of an NVIDIA binary, by the disassembler that comes with Triton."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    texts, places = [], {}
    for label, text in re.findall(r"^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", listing, re.M):
        if label:
            places[label] = len(texts)
        else:
            texts.append(text)
    return [
        Instruction(text, [places[to] for to in re.findall(r"\.L\w+", text) if " BR" in f" {text}"])
        for text in texts
    ]


def instructions_per_element(code: list[Instruction], store: str, turns: int, lanes: int) -> float:
    """The mean for a program of `turns` turns. `store` is the opcode that writes four elements."""
    loop, end = min((to, at) for at in range(len(code)) for to in code[at].jumps_to if to < at)
    body, tail = _uses(BODY[-2]), _uses(TAIL[-2])
    finish = [lambda text: f"{store} " in text, lambda text: text == code[end].text]
    common = _shortest(code, loop, [body, *finish])
    start = _shortest(code, 0, [body, *finish]) - common
    rare = min(_shortest(code, loop, [*both, *finish]) for both in ([body, tail], [tail, body]))
    share = 1 - (1 - _RARE) ** (4 * lanes)  # one element takes its whole warp there
    count = (start / turns + common + share * (rare - common)) / 4
    if not math.isfinite(count):
        raise ValueError(f"The machine code has no way through the normal's polynomial to {store}.")
    return count


def _uses(coefficient: float) -> Waypoint:
    def uses(text: str) -> bool:
        numbers = re.findall(r"-?\d\.\d+(?:e-?\d+)?", text) if "FFMA" in text else []
        return any(math.isclose(float(number), coefficient) for number in numbers)

    return uses


def _shortest(code: list[Instruction], first: int, waypoints: Sequence[Waypoint]) -> float:
    """The fewest instructions from `first` through one of each waypoint, in order."""
    queue, seen = deque([(first, 0, 1)]), set()
    while queue:
        at, passed, length = queue.popleft()
        text, jumps_to = code[at]
        passed += waypoints[passed](text)
        if passed == len(waypoints):
            return length
        always_leaves = re.match(r"EXIT$|BRA `|BRXU? ", text)
        for to in jumps_to if always_leaves else [at + 1, *jumps_to]:
            if to > at and (to, passed) not in seen:
                seen.add((to, passed))
                queue.append((to, passed, length + 1))
    return math.inf
