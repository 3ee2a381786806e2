"""Find the user's line behind an op."""

import contextlib
import os
import sys
from types import FrameType

import torch

from shardinit import errors

_LIBRARIES = (
    *(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, errors)),
    contextlib.__file__,
)


def user_line() -> str:
    """`file:line` of the innermost frame outside torch and shardinit."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
