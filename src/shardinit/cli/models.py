"""Turn the MODEL and --dtype arguments into a deferred model."""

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

from shardinit.deferred import defer
from shardinit.dtypes import parse_float_dtype
from shardinit.errors import ConfigError, Error
from shardinit.integrations.transformers import builder_from_config
from shardinit.user_frame import is_user_frame

_FUNCTION = re.compile(r"[\w.]+:[\w.]+")
DTYPES = ("bf16", "fp16", "fp32", "fp64")
# Unlike Module.to, these methods leave complex tensors alone.
_CASTS: dict[torch.dtype, Callable[[nn.Module], nn.Module]] = {
    torch.bfloat16: nn.Module.bfloat16,
    torch.float16: nn.Module.half,
    torch.float32: nn.Module.float,
    torch.float64: nn.Module.double,
}


def parse_dtype(text: str) -> torch.dtype:
    if (dtype := parse_float_dtype(text)) is None:
        raise typer.BadParameter(f"{text!r} is not one of {', '.join(DTYPES)}.")
    return dtype


@dataclass(frozen=True)
class ModelChoice:
    """A model as the command line names it."""

    text: str
    dtype: torch.dtype | None

    @property
    def is_function(self) -> bool:
        return bool(_FUNCTION.fullmatch(self.text)) and not Path(self.text).exists()

    def deferred(self) -> nn.Module:
        """Record the model. Whatever goes wrong in the user's code becomes a `ConfigError`."""
        try:
            if self.is_function:
                return defer(self._build, _import_function(self.text))
            return defer(builder_from_config(self.text, self.dtype))
        except Error:
            raise
        except Exception as error:
            raise ConfigError(f"Building {self.text} raised {_describe(error)}") from error

    def _build(self, function: Callable[[], object]) -> nn.Module:
        model = function()
        if not isinstance(model, nn.Module):
            raise ConfigError(
                f"{self.text} returned {type(model).__name__}, not a torch.nn.Module."
            )
        return _CASTS[self.dtype](model) if self.dtype else model


def _import_function(text: str) -> Any:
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


def _describe(error: Exception) -> str:
    """Return the error's type and message, and the last line of the user's code before it."""
    places = [
        f" ({frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_user_frame(frame)
    ]
    return f"{type(error).__name__}: {error}{places[-1] if places else ''}"
