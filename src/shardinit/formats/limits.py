"""What no real file exceeds, so that a malformed one is refused before it costs time or memory.

Each check raises `ValueError`, which the format's reader turns into its own `CheckpointError`.
"""

import contextlib
import functools
import io
import json
import math
import os
import pickle
import pickletools
import re
from collections.abc import Sequence
from typing import IO, Any

from shardinit.storage import File

MAX_DIMS = 64
MAX_KEY_LENGTH = 2048  # characters
MAX_DEPTH = 128  # of a key's dotted parts, and of containers within containers
SPARE_VALUES = 500_000  # in a header, beside those that describe its tensors

_BLOCK_BYTES = 2**21
_TAIL_BYTES = 64
_NO_MARKS = bytes(set(range(256)) - set(b'",[{'))
_FOLLOWED_BYTES = 2**18


class LimitError(ValueError):
    """A file is beyond one of the limits."""


class _BrokenOffError(ValueError):
    """A pickle has an impossible opcode or argument, or ends before its last one."""


def check_key(key: str) -> None:
    if len(key) > MAX_KEY_LENGTH or key.count(".") >= MAX_DEPTH:
        raise LimitError(
            f"the key {key[:40]!r}... has more than {MAX_KEY_LENGTH} characters "
            f"or {MAX_DEPTH} parts"
        )


def check_shape(key: str, shape: Sequence[int]) -> None:
    """Check a tensor's key, and its shape or the offsets of one of its parts."""
    check_key(key)
    if len(shape) > MAX_DIMS:
        raise LimitError(f"{key!r} has {len(shape):,} dims, and the limit is {MAX_DIMS}")
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**63:
            raise LimitError(f"{key!r} has a size that is no count")
    if math.prod(filter(None, shape)) >= 2**63:
        raise LimitError(f"{key!r} is larger than a tensor can be")


def read_json(
    file: File, start: int, length: int, head: bytes | bytearray, entry: bytes, entry_values: int
) -> Any:
    """Parse `length` bytes of `file`, and stop at the first block that cannot be a header's.

    The text becomes part of the file's stamp.

    Args:
        head: The first of those bytes, if they were read.
        entry: A text that each tensor's entry has once.
        entry_values: How many JSON values each entry may add to `SPARE_VALUES`.
    """
    if length > _BLOCK_BYTES:
        last = file.read(start + length - _TAIL_BYTES, _TAIL_BYTES).rstrip(b" \t\r\n\0")
        if last and not last.endswith(b"}"):
            raise ValueError("it does not end as a JSON object does")
    text, checked, spare = bytearray(head[:length]), 0, SPARE_VALUES
    values = _ValueCounter()
    while checked < length:
        text += file.read(start + len(text), min(_BLOCK_BYTES, length - len(text)))
        spare += entry_values * text.count(entry, checked)
        spare -= values.count(bytes(text[checked:]))
        if text.find(0, checked) >= 0 and json.detect_encoding(text[:4]).startswith("utf-8"):
            raise ValueError("it has bytes that are no text")
        if spare < 0:
            raise LimitError(f"it has more than {SPARE_VALUES:,} values that describe no tensor")
        if checked == len(text):
            raise ValueError("it ends too early")
        checked = len(text)
    file.add_to_stamp(text)
    return json.loads(text)


class _ValueCounter:
    """Counts the commas and opening brackets of a JSON text, a block at a time.

    Those within strings do not count: a header's metadata may hold a whole tokeniser.
    """

    def __init__(self) -> None:
        self._is_in_string = False
        self._open_escape = b""

    def count(self, block: bytes) -> int:
        plain = (self._open_escape + block).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if plain.endswith(b"\\") else b""
        runs = plain.translate(None, _NO_MARKS).replace(b'""', b"").split(b'"')
        outside = runs[self._is_in_string :: 2]
        self._is_in_string ^= len(runs) % 2 == 0
        return sum(map(len, outside))


# What an opcode does to the containers on a pickle's stack.
_PLAIN, _BYTES, _MARK, _BUILDS, _ADDS, _PUTS, _GETS, _GLOBAL, _STOP = range(9)
_EFFECTS = {
    "MARK": _MARK,
    "GLOBAL": _GLOBAL,
    "STOP": _STOP,
    **dict.fromkeys(("SHORT_BINBYTES", "BINBYTES", "BINBYTES8"), _BYTES),
    **dict.fromkeys(("BINPUT", "LONG_BINPUT", "MEMOIZE"), _PUTS),
    **dict.fromkeys(("BINGET", "LONG_BINGET"), _GETS),
    **dict.fromkeys(("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"), _ADDS),
    **dict.fromkeys(("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET"), _BUILDS),
}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_UP_TO_MARK = -1
_BYTEARRAY = [0, 0, 0]  # the class, on the stack


def _described(opcode: pickletools.OpcodeInfo) -> tuple[int, int, int, int]:
    """Return an opcode's effect, the bytes of its argument, and how many items it pops and adds."""
    before = opcode.stack_before
    effect = _EFFECTS.get(opcode.name, _BUILDS if before else _PLAIN)
    popped = _UP_TO_MARK if pickletools.markobject in before else len(before) - (effect == _ADDS)
    return effect, opcode.arg.n if opcode.arg else 0, popped, len(opcode.stack_after)


# Protocol 2 and later have no other opcode that is text, and need no DUP.
_OPCODES = {
    opcode.code.encode("latin-1"): _described(opcode)
    for opcode in pickletools.opcodes
    if opcode.name == "GLOBAL"
    or not (opcode.name == "DUP" or (opcode.arg and opcode.arg.n == pickletools.UP_TO_NEWLINE))
}


def check_pickle(stream: IO[bytes]) -> int:
    """Check the next pickle's opcodes without running them, and return its length in bytes.

    Unpicklers allocate whatever a length or a memo's index says, and hash and print containers
    without regard to their depth or to how often they share a part. `stream` stays where it was.
    """
    start = stream.tell()
    end = stream.seek(0, os.SEEK_END)
    stream.seek(start)
    try:
        _follow_opcodes(stream, start, end)
    except (IndexError, KeyError, TypeError) as error:
        raise _BrokenOffError(f"its pickle breaks off at byte {stream.tell() - start:,}") from error
    length = stream.tell() - start
    stream.seek(start)
    return length


def skim_pickle(data: bytes) -> None:
    """Do `check_pickle` on the start of `data`, and check only the lengths and indices of the rest.

    A large job's metadata has tens of millions of opcodes, too many to follow one by one.
    """
    with contextlib.suppress(_BrokenOffError):
        check_pickle(io.BytesIO(data[:_FOLLOWED_BYTES]))
    harmless, at = _harmless_opcodes(), 0
    while data[at : at + 1] != pickle.STOP:
        if (run := harmless.match(data, at)) and run.end() > at:
            at = run.end()
            continue
        effect, size, _, _ = _OPCODES.get(data[at : at + 1], (_STOP, 0, 0, 0))
        after = at + 1 + _LENGTH_BYTES.get(size, size)
        number = int.from_bytes(data[at + 1 : after], "little")
        if effect in (_STOP, _GLOBAL) or number > len(data):
            raise ValueError(f"its pickle breaks off at byte {at:,}")
        at = after if effect == _PUTS else after + number


@functools.cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    """Match a run of opcodes that have no large length, and no large index into the memo."""
    by_size: dict[int, bytes] = {}
    for code, (_, size, _, _) in _OPCODES.items():
        if code not in (pickle.STOP, pickle.LONG_BINPUT):
            by_size[size] = by_size.get(size, b"") + re.escape(code)
    short_text = b"|".join(b"%b.{%d}" % (re.escape(bytes([n])), n) for n in range(256))
    choices = [
        *(b"[%b]" % by_size[size] + b"." * size for size in sorted(by_size) if size > 0),
        b"[%b](?:%b)" % (by_size[pickletools.TAKEN_FROM_ARGUMENT1], short_text),
        pickle.GLOBAL + rb"[^\n]*\n[^\n]*\n",
    ]
    bare = b"[%b]{0,64}" % by_size[0]  # most opcodes have no argument, and a run of them is quick
    # With bounds, because the engine keeps some state for each repetition.
    return re.compile(b"(?:%b(?:%b)){0,256}%b" % (bare, b"|".join(choices), bare), re.DOTALL)


def _follow_opcodes(stream: IO[bytes], start: int, end: int) -> None:
    """A container is [its depth, the containers in it, its length]. Any other value is None."""
    read, from_bytes = stream.read, int.from_bytes
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[list[int] | None] = []
    while True:
        effect, size, popped, added = _OPCODES[read(1)]
        if effect == _PUTS:
            # Picklers count up, from 0 or from 1.
            if size and (skipped := from_bytes(read(size), "little") - len(memo)):
                if skipped != 1 or memo:
                    raise _BrokenOffError("its pickle numbers its objects out of order")
                memo.append(None)
            memo.append(stack[-1])
        elif effect == _GETS:
            stack.append(memo[from_bytes(read(size), "little")])
        elif effect in (_PLAIN, _BYTES):
            if size > 0:
                read(size)
            elif size:
                count = from_bytes(read(_LENGTH_BYTES[size]), "little")
                if count > end or stream.seek(count, os.SEEK_CUR) > end:
                    raise _BrokenOffError("its pickle has a text that is longer than the file")
            if added:
                stack.append([1, 1, 0] if effect == _BYTES else None)
        elif effect == _MARK:
            marks.append(len(stack))
        elif effect == _GLOBAL:
            _, name = stream.readline(MAX_KEY_LENGTH), stream.readline(MAX_KEY_LENGTH)
            stack.append(_BYTEARRAY if name == b"bytearray\n" else None)
        elif effect == _STOP:
            return
        else:
            first = marks.pop() if popped == _UP_TO_MARK else len(stack) - popped
            items = stack[first:]
            del stack[first:]
            if items and items[0] is _BYTEARRAY and items[-1] == [1, 1, 1]:  # given a number
                raise LimitError("its pickle asks for memory that it does not fill")
            if effect == _BUILDS:
                stack.append([1, 1, len(items)])
            if (container := stack[-1]) and container is not _BYTEARRAY:
                for item in filter(None, items):
                    container[1] += item[1]
                    if item[0] >= container[0]:
                        container[0] = item[0] + 1
                if container[0] > MAX_DEPTH:
                    raise LimitError(f"its containers are nested more than {MAX_DEPTH} deep")
                if container[1] > SPARE_VALUES and container[1] > 4 * (stream.tell() - start):
                    raise LimitError(f"it repeats its containers over {SPARE_VALUES:,} times")
            if effect == _BUILDS and not added:
                stack.pop()
            if len(stack) > SPARE_VALUES:
                raise LimitError("its pickle builds objects that it never uses")
