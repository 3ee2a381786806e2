"""The MODEL argument."""

import enum
import importlib
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import typer
from torch import nn

from shardinit.errors import ConfigError, Error
from shardinit.integrations.transformers import configs
from shardinit.recipe import defer

_FUNCTION = re.compile(r"[\w.]+:[\w.]+")


class Dtype(enum.StrEnum):
    """The values of --dtype."""

    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"
    FP64 = "fp64"


# Unlike Module.to, these methods leave complex tensors alone.
_DTYPES: dict[Dtype, tuple[torch.dtype, Callable[[nn.Module], nn.Module]]] = {
    Dtype.BF16: (torch.bfloat16, nn.Module.bfloat16),
    Dtype.FP16: (torch.float16, nn.Module.half),
    Dtype.FP32: (torch.float32, nn.Module.float),
    Dtype.FP64: (torch.float64, nn.Module.double),
}


def parse_dtype(text: str) -> Dtype:
    """Takes torch's names too, which are those of a transformers config."""
    for choice, (dtype, _) in _DTYPES.items():
        if text.lower() in (choice, str(dtype), str(dtype).removeprefix("torch.")):
            return choice
    raise typer.BadParameter(f"{text!r} is not one of {', '.join(Dtype)}.")


@dataclass(frozen=True)
class ModelChoice:
    """A model as the command line names it."""

    text: str
    dtype: Dtype | None

    @property
    def is_function(self) -> bool:
        return bool(_FUNCTION.fullmatch(self.text)) and not Path(self.text).exists()

    def deferred(self) -> nn.Module:
        """Record the model. Whatever goes wrong in the user's code becomes a `ConfigError`."""
        try:
            if self.is_function:
                return defer(self._call, _function(self.text))
            return defer(configs.builder(self.text, _DTYPES[self.dtype][0] if self.dtype else None))
        except Error:
            raise
        except Exception as error:
            raise ConfigError(f"Building {self.text} raised {_summary(error)}") from error

    def _call(self, function: Callable[[], object]) -> nn.Module:
        model = function()
        if not isinstance(model, nn.Module):
            raise ConfigError(
                f"{self.text} returned {type(model).__name__}, not a torch.nn.Module."
            )
        return _DTYPES[self.dtype][1](model) if self.dtype else model


def _function(text: str) -> Any:
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import {text}: {error}. Write package.module:function, with no '.py'; the "
            "module is looked for in the current folder too."
        ) from error
    if isinstance(function, nn.Module) or not callable(function):
        raise ConfigError(
            f"{text} is a {type(function).__name__}. Name a function or a class that builds the "
            "model when it is called with no arguments."
        )
    return function


def _summary(error: Exception) -> str:
    """The exception, and the last line that led to it outside torch, shardinit and importing."""
    libraries = [Path(__file__).parents[1], Path(pkgutil.__file__)]
    libraries += [Path(package.__path__[0]) for package in (torch, importlib)]
    places = [
        f" ({frame.filename}:{frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_file()
        and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    return f"{type(error).__name__}: {error}{places[-1] if places else ''}"
