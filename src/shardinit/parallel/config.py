"""`ShardConfig`: the keys of a sharding config, and the spellings that each accepts."""

import inspect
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
    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
    )

    sharding_size: Annotated[int | Literal["auto"], BeforeValidator(_size_or_auto)] = "auto"
    """Ranks in a shard group; groups replicate each other. "auto" is all, and None is 1."""
    sub_modules_to_wrap: _Patterns | None = None
    """The FSDP2 units. By default, the repeated blocks; [] wraps only the root."""
    reshard_after_forward: Annotated[bool | int, BeforeValidator(_flag_or_size)] = True
    """Free a unit's gathered parameters after forward. A number reshards over that many ranks."""
    param_dtype: _Dtype | None = None
    """The dtype of computation, such as "bf16". By default, that of the parameters."""
    reduce_dtype: _Dtype | None = None
    """The dtype in which gradients are reduced. By default, that of computation."""
    output_dtype: _Dtype | None = None
    """The dtype to which each unit's output is cast. By default, it is not cast."""
    cast_forward_inputs: _Flag = True
    """Cast each unit's floating-point inputs to `param_dtype`."""
    offload_to_cpu: _Flag = False
    """Keep shards and their gradients on the CPU."""
    pin_memory: _Flag = True
    """Pin offloaded shards, where there is an accelerator."""
    num_to_forward_prefetch: _Count = 0
    """How many following units each unit gathers early in forward. 0 leaves it to FSDP2."""
    num_to_backward_prefetch: _Count = 0
    """How many preceding units each unit gathers early in backward. 0 leaves it to FSDP2."""
    ignored_modules: _Patterns = ()
    """Modules whose parameters stay whole on every rank."""
    recompute_modules: _Patterns = ()
    """Modules whose activations are computed again in backward (activation checkpointing)."""
    use_reentrant: _Flag = False
    """Use torch's reentrant form of activation checkpointing."""
    align_fsdp_param_groups: _Flag = False
    """Make each norm and router in a block a unit, leaving the block only its linear layers."""
    expert_parallel_size: Annotated[int, BeforeValidator(_size)] = 1
    """Ranks over which the experts are split. It must divide the numbers of ranks and experts."""
    moe_modules: _Patterns = ()
    """The modules that hold the experts' weights, stacked along dim 0."""
    reshard_local_experts: _Flag = True
    """Shard each rank's experts over the remaining ranks. If false, replicate them."""


class ShardConfig(_Keys):
    """How to shard a model. Frozen; its fields are the YAML keys, and `==` compares only those.

    Modules are chosen by patterns: a path such as "model.layers.{*}" or "model.layers.{0-3}", or
    a class name. One pattern serves for a list. A unit is a module whose parameters FSDP2 gathers
    together.

    Raises:
        ConfigError: If a key or a value is wrong.

    Example:
        >>> config = shardinit.ShardConfig(sub_modules_to_wrap="layers.{*}", param_dtype="bf16")
        >>> config.sub_modules_to_wrap, config.param_dtype
        (('layers.{*}',), torch.bfloat16)
    """

    _origin: Origin = pydantic.PrivateAttr(default_factory=Origin)

    if not TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, **values: Any) -> None:
            super().__init__(**_validate(values, Origin(), strict=True))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, strict: bool = True) -> Self:
        """Read and check a YAML file. This needs no model and no process group.

        Args:
            path: The file, in UTF-8, or in UTF-16 with a byte-order mark.
            strict: If false, an unknown key only warns.

        Returns:
            The config. It remembers the file's lines, for the errors of `shard`.

        Raises:
            ConfigError: If the file cannot be read or parsed, or a key or a value is wrong.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("fsdp2.yaml").write_text("param_dtype: bf16")
            >>> shardinit.ShardConfig.load("fsdp2.yaml").param_dtype
            torch.bfloat16
        """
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


# `help()` does not show the descriptions of pydantic's fields by itself.
ShardConfig.__doc__ = f"{inspect.getdoc(ShardConfig)}\n\nAttributes:\n" + "\n".join(
    f"    {name}:\n        {field.description}" for name, field in ShardConfig.model_fields.items()
)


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
