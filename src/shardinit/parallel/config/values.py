"""The types of a config's values, and the spellings that each accepts.

pydantic's own types are too lax here: they read `true` as 1 rank, and the number 1 as true.
"""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, PlainSerializer, ValidationError

from shardinit.dtypes import FLOATS_BY_NAME, parse_float_dtype
from shardinit.messages import did_you_mean
from shardinit.model import Pattern
from shardinit.parallel.config.yaml_files import Origin, Section, Unreadable

_FLAGS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


def lower_text(value: object) -> str:
    """Return the value as lower-case text, or an empty string for a container."""
    return "" if isinstance(value, list | tuple | set | Mapping) else str(value).strip().lower()


def expected(what: str, value: object, choices: Sequence[str] = ()) -> ValueError:
    shown = repr(value) if isinstance(value, Unreadable | Section) else reprlib.repr(value)
    return ValueError(
        f"expected {what}, not {shown}.{did_you_mean(lower_text(value)[:50], choices)}"
    )


def _integer(value: object, least: int, what: str, choices: Sequence[str] = ()) -> int:
    match = re.fullmatch(r"\+?([0-9]{1,9})(\.0{1,2})?", lower_text(value))
    if match is None or int(match[1]) < least:
        raise expected(what, value, choices)
    return int(match[1])


def _count(value: object) -> int:
    return _integer(value, 0, "a whole number, 0 or more")


def _size(value: object) -> int:
    return _integer(value, 1, "a number of ranks, 1 or more")


def _size_or_auto(value: object) -> int | str:
    if lower_text(value) == "auto":
        return "auto"
    return _integer(value, 1, "a number of ranks, or 'auto' for all", ["auto"])


def _flag(value: object) -> bool:
    if lower_text(value) not in _FLAGS:
        raise expected("true or false", value, ["true", "false"])
    return _FLAGS[lower_text(value)]


def _flag_or_size(value: object) -> bool | int:
    if lower_text(value) in _FLAGS and not lower_text(value).isdigit():
        return _flag(value)
    return _integer(value, 1, "true, false or a number of ranks", ["true", "false"])


def _dtype(value: object) -> torch.dtype:
    if (dtype := parse_float_dtype(lower_text(value))) is None:
        raise expected("bf16, fp16, fp32 or torch's name for one", value, list(FLOATS_BY_NAME))
    return dtype


def _pattern(value: object) -> str:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__name__}"
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise expected("a module's path or class name", value)
    return Pattern.parse(str(value)).text


def _items(value: object) -> tuple[object, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(item for item in items if item is not None)


def is_given(value: object) -> bool:
    """Return False for a key with no value, which takes its default."""
    return lower_text(value) not in ("none", "null")


def is_true(value: object) -> bool:
    return _FLAGS.get(lower_text(value), False)


def validation_problems(error: ValidationError, origin: Origin) -> list[str]:
    """Return each of pydantic's messages, after the file, line and key of its value."""
    return [_located(detail, origin) for detail in error.errors()]


def _located(detail: Mapping[str, Any], origin: Origin) -> str:
    key, value = ".".join(part for part in detail["loc"] if isinstance(part, str)), detail["input"]
    message = detail["msg"].removeprefix("Value error, ")
    return origin.located(key, message, value.strip() if isinstance(value, str) else "")


Flag = Annotated[bool, BeforeValidator(_flag)]
FlagOrSize = Annotated[bool | int, BeforeValidator(_flag_or_size)]
Count = Annotated[int, BeforeValidator(_count)]
Size = Annotated[int, BeforeValidator(_size)]
SizeOrAuto = Annotated[int | Literal["auto"], BeforeValidator(_size_or_auto)]
Dtype = Annotated[torch.dtype, BeforeValidator(_dtype), PlainSerializer(str, when_used="json")]
PatternText = Annotated[str, BeforeValidator(_pattern)]
Listed = BeforeValidator(_items)
Patterns = Annotated[tuple[PatternText, ...], Listed]
