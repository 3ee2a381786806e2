"""`ShardConfig`: the keys of a sharding config."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import pydantic

from shardinit.errors import ConfigError
from shardinit.messages import did_you_mean, listed
from shardinit.parallel.config.dialects import TRANSLATORS, Dialect
from shardinit.parallel.config.values import (
    Count,
    Dtype,
    Flag,
    FlagOrSize,
    Patterns,
    Size,
    SizeOrAuto,
    is_given,
    validation_problems,
)
from shardinit.parallel.config.yaml_files import Origin, read_yaml


class _Keys(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
    )

    sharding_size: SizeOrAuto = "auto"
    """Ranks in a shard group; groups replicate each other. "auto" is all, and None is 1."""
    sub_modules_to_wrap: Patterns | None = None
    """The FSDP2 units. By default, the repeated blocks; [] wraps only the root."""
    reshard_after_forward: FlagOrSize = True
    """Free a unit's gathered parameters after forward. A number reshards over that many ranks."""
    param_dtype: Dtype | None = None
    """The dtype of computation, such as "bf16". By default, that of the parameters."""
    reduce_dtype: Dtype | None = None
    """The dtype in which gradients are reduced. By default, that of computation."""
    output_dtype: Dtype | None = None
    """The dtype to which each unit's output is cast. By default, it is not cast."""
    cast_forward_inputs: Flag = True
    """Cast each unit's floating-point inputs to `param_dtype`."""
    offload_to_cpu: Flag = False
    """Keep shards and their gradients on the CPU."""
    pin_memory: Flag = True
    """Pin offloaded shards, where there is an accelerator."""
    num_to_forward_prefetch: Count = 0
    """How many following units each unit gathers early in forward. 0 leaves it to FSDP2."""
    num_to_backward_prefetch: Count = 0
    """How many preceding units each unit gathers early in backward. 0 leaves it to FSDP2."""
    ignored_modules: Patterns = ()
    """Modules whose parameters stay whole on every rank."""
    recompute_modules: Patterns = ()
    """Modules whose activations are computed again in backward (activation checkpointing)."""
    use_reentrant: Flag = False
    """Use torch's reentrant form of activation checkpointing."""
    align_fsdp_param_groups: Flag = False
    """Make each norm and router in a block a unit, leaving the block only its linear layers."""
    expert_parallel_size: Size = 1
    """Ranks over which the experts are split. It must divide the numbers of ranks and experts."""
    moe_modules: Patterns = ()
    """The modules that hold the experts' weights, stacked along dim 0."""
    reshard_local_experts: Flag = True
    """Shard each rank's experts over the remaining ranks. If false, replicate them."""


class ShardConfig(_Keys):
    """How to shard a model. Frozen; its fields are the YAML keys, and `==` compares only those.

    Modules are chosen by patterns: a path such as "model.layers.{*}" or "model.layers.{0-3}", or
    a class name. One pattern serves for a list. A unit is a module whose parameters FSDP2 gathers
    together.

    Raises:
        ConfigError: If a key or a value is wrong.

    Examples:
        >>> config = shardinit.ShardConfig(sub_modules_to_wrap="layers.{*}", param_dtype="bf16")
        >>> config.sub_modules_to_wrap, config.param_dtype
        (('layers.{*}',), torch.bfloat16)
    """

    _origin: Origin = pydantic.PrivateAttr(default_factory=Origin)
    _dialect: Dialect = pydantic.PrivateAttr(default_factory=Dialect)

    if not TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, **values: Any) -> None:
            super().__init__(**_validate(values, Origin(), strict=True))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, strict: bool = True) -> Self:
        """Read and check a YAML file. This needs no model and no process group.

        Args:
            path: The file, of at most 1 MiB, in UTF-8 or in UTF-16 with a byte-order mark. It has
                flat keys, or is a MindSpeed-MM job file with `parallel:` and `features:` sections.
            strict: If false, an unknown key only warns.

        Returns:
            The config. It remembers the file's lines, for the errors of `shard`.

        Raises:
            ConfigError: If the file cannot be read or parsed, a key or a value is wrong, or a job
                file asks for a layout that `shard` cannot give.

        Examples:
            >>> from pathlib import Path
            >>> _ = Path("fsdp2.yaml").write_text("param_dtype: bf16")
            >>> shardinit.ShardConfig.load("fsdp2.yaml").param_dtype
            torch.bfloat16
        """
        return cls._build(*read_yaml(path), strict=strict)

    @classmethod
    def _build(cls, values: Mapping[Any, object], origin: Origin, *, strict: bool) -> Self:
        dialect = Dialect()
        for translate in TRANSLATORS:
            if translation := translate(values, origin, strict=strict):
                values, dialect = translation
                break
        config = cls(**_validate(values, origin, strict=strict))
        config._origin, config._dialect = origin, dialect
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
    """Return a checked config from a path, a mapping, a `ShardConfig` or None."""
    if isinstance(config, str | os.PathLike):
        return ShardConfig.load(config, strict=strict)
    if isinstance(config, ShardConfig):  # `model_copy(update=...)` skips validation
        checked = ShardConfig._build(dict(config), config._origin, strict=strict)
        checked._dialect = config._dialect
        return checked
    if config is None or isinstance(config, Mapping):
        return ShardConfig._build(config or {}, Origin(), strict=strict)
    raise TypeError(f"config is a path, a mapping or a ShardConfig, not {type(config).__name__}.")


def dialect_of(config: ShardConfig) -> Dialect:
    """Return the rules of the format that `config` was read from."""
    return config._dialect


def located(config: ShardConfig, key: str, message: str, item: str = "") -> str:
    """Return `message` after the file and line that set `key`, or that list `item` under it."""
    return config._origin.located(config._dialect.key_path(key), message, item)


def settings(config: ShardConfig) -> dict[str, object]:
    """Return all that decides what `shard` does, by key. Ranks must agree on it."""
    return {**dict(config), **config._dialect.settings()}


def refuse(problems: Sequence[str]) -> None:
    """Raise one `ConfigError` for all the problems, if there are any."""
    if problems:
        raise ConfigError(listed(problems, "\n"))


def _validate(values: Mapping[Any, object], origin: Origin, *, strict: bool) -> dict[str, Any]:
    problems = [_unknown(str(key), origin) for key in values if key not in _Keys.model_fields]
    while problems and not strict:
        warnings.warn(problems.pop(0), stacklevel=4)
    known = {key: value for key, value in values.items() if key in _Keys.model_fields}
    given = {key: value for key, value in known.items() if is_given(value)}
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
        problems += validation_problems(error, origin)
    refuse(problems)
    return {key: getattr(keys, key) for key in given}


def _unknown(key: str, origin: Origin) -> str:
    hint = did_you_mean(key[:100].lower(), _Keys.model_fields)
    return f"{origin.where(key)}: unknown key {key[:100]!r}.{hint}"
