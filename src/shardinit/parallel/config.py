"""`ShardConfig`: the keys of a sharding config, and the spellings that each accepts."""

import os
import re
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
import torch
from pydantic import BeforeValidator, PlainSerializer

from shardinit.dtypes import FLOATS_BY_NAME, parse_float_dtype
from shardinit.errors import ConfigError
from shardinit.messages import did_you_mean, listed
from shardinit.model import Pattern
from shardinit.parallel.reader import Origin, Unreadable, read_yaml

_FLAGS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


def _word(value: object) -> str:
    """The value as lower-case text, or nothing for a container."""
    return "" if isinstance(value, list | tuple | set | Mapping) else str(value).strip().lower()


def _expected(what: str, value: object, choices: Sequence[str] = ()) -> ValueError:
    shown = repr(value) if isinstance(value, Unreadable) else reprlib.repr(value)
    return ValueError(f"expected {what}, not {shown}.{did_you_mean(_word(value)[:50], choices)}")


def _integer(value: object, least: int, what: str, choices: Sequence[str] = ()) -> int:
    match = re.fullmatch(r"\+?([0-9]{1,9})(\.0{1,2})?", _word(value))
    if match is None or int(match[1]) < least:
        raise _expected(what, value, choices)
    return int(match[1])


def _count(value: object) -> int:
    return _integer(value, 0, "a whole number, 0 or more")


def _size(value: object) -> int:
    return _integer(value, 1, "a number of ranks, 1 or more")


def _size_or_auto(value: object) -> int | str:
    if _word(value) == "auto":
        return "auto"
    return _integer(value, 1, "a number of ranks, or 'auto' for all", ["auto"])


def _flag(value: object) -> bool:
    if _word(value) not in _FLAGS:
        raise _expected("true or false", value, ["true", "false"])
    return _FLAGS[_word(value)]


def _flag_or_size(value: object) -> bool | int:
    if _word(value) in _FLAGS and not _word(value).isdigit():
        return _flag(value)
    return _integer(value, 1, "true, false or a number of ranks", ["true", "false"])


def _dtype(value: object) -> torch.dtype:
    if (dtype := parse_float_dtype(_word(value))) is None:
        raise _expected("bf16, fp16, fp32 or torch's name for one", value, list(FLOATS_BY_NAME))
    return dtype


def _pattern(value: object) -> str:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__name__}"
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise _expected("a module's path or class name", value)
    return Pattern.parse(str(value)).text


def _items(value: object) -> tuple[object, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(item for item in items if item is not None)


_Flag = Annotated[bool, BeforeValidator(_flag)]
_Count = Annotated[int, BeforeValidator(_count)]
_Dtype = Annotated[torch.dtype, BeforeValidator(_dtype), PlainSerializer(str, when_used="json")]
_Patterns = Annotated[
    tuple[Annotated[str, BeforeValidator(_pattern)], ...], BeforeValidator(_items)
]


class _Keys(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    sharding_size: Annotated[int | Literal["auto"], BeforeValidator(_size_or_auto)] = "auto"
    sub_modules_to_wrap: _Patterns | None = None
    reshard_after_forward: Annotated[bool | int, BeforeValidator(_flag_or_size)] = True
    param_dtype: _Dtype | None = None
    reduce_dtype: _Dtype | None = None
    output_dtype: _Dtype | None = None
    cast_forward_inputs: _Flag = True
    offload_to_cpu: _Flag = False
    pin_memory: _Flag = True
    num_to_forward_prefetch: _Count = 0
    num_to_backward_prefetch: _Count = 0
    ignored_modules: _Patterns = ()
    recompute_modules: _Patterns = ()
    use_reentrant: _Flag = False
    align_fsdp_param_groups: _Flag = False
    expert_parallel_size: Annotated[int, BeforeValidator(_size)] = 1
    moe_modules: _Patterns = ()
    reshard_local_experts: _Flag = True


class ShardConfig(_Keys):
    """How to shard a model. Frozen; its fields are the YAML keys, and `==` compares only those.

    A wrong key or value raises `ConfigError`.
    """

    _origin: Origin = pydantic.PrivateAttr(default_factory=Origin)

    if not TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, **values: Any) -> None:
            super().__init__(**_validate(values, Origin(), strict=True))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, strict: bool = True) -> Self:
        """Read a YAML file. If not `strict`, an unknown key only warns."""
        return cls._build(*read_yaml(path), strict=strict)

    @classmethod
    def _build(cls, values: Mapping[Any, object], origin: Origin, *, strict: bool) -> Self:
        config = cls(**_validate(values, origin, strict=strict))
        config._origin = origin
        return config

    def __eq__(self, other: object) -> bool:
        return self._values() == other._values() if isinstance(other, ShardConfig) else False

    def __hash__(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[object, ...]:
        return tuple((type(value), value) for _, value in self)  # True and 1 differ in meaning


ConfigLike = ShardConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def as_config(config: ConfigLike, *, strict: bool) -> ShardConfig:
    if isinstance(config, str | os.PathLike):
        return ShardConfig.load(config, strict=strict)
    if isinstance(config, ShardConfig):  # `model_copy(update=...)` skips validation
        return ShardConfig._build(dict(config), config._origin, strict=strict)
    if config is None or isinstance(config, Mapping):
        return ShardConfig._build(config or {}, Origin(), strict=strict)
    raise TypeError(f"config is a path, a mapping or a ShardConfig, not {type(config).__name__}.")


def located(config: ShardConfig, key: str, message: str, item: str = "") -> str:
    """`message`, after the file and line that set `key`, or that list `item` under it."""
    return f"{config._origin.where(key, item)}: {key}: {message}"


def refuse(problems: Sequence[str]) -> None:
    """Raise one `ConfigError` for all the problems, if there are any."""
    if problems:
        raise ConfigError(listed(problems, "\n"))


def _validate(values: Mapping[Any, object], origin: Origin, *, strict: bool) -> dict[str, Any]:
    problems = [_unknown(str(key), origin) for key in values if key not in _Keys.model_fields]
    while problems and not strict:
        warnings.warn(problems.pop(0), stacklevel=4)
    known = {key: value for key, value in values.items() if key in _Keys.model_fields}
    given = {key: value for key, value in known.items() if _word(value) not in ("none", "null")}
    if "sharding_size" in known and "sharding_size" not in given:
        given["sharding_size"] = 1
        warnings.warn(
            f"{origin.where('sharding_size')}: sharding_size: null means 1, so every rank holds "
            "the whole model. Write 'auto' to shard over all ranks, or 1 to keep this.",
            stacklevel=4,
        )
    try:
        keys = _Keys.model_validate(given)
    except pydantic.ValidationError as error:
        problems += [_invalid(detail, origin) for detail in error.errors()]
    refuse(problems)
    return {key: getattr(keys, key) for key in given}


def _unknown(key: str, origin: Origin) -> str:
    hint = did_you_mean(key[:100].lower(), _Keys.model_fields)
    return f"{origin.where(key)}: unknown key {key[:100]!r}.{hint}"


def _invalid(detail: Mapping[str, Any], origin: Origin) -> str:
    key, value = detail["loc"][0], detail["input"]
    where = origin.where(key, value.strip() if isinstance(value, str) else "")
    return f"{where}: {key}: {detail['msg'].removeprefix('Value error, ')}"
