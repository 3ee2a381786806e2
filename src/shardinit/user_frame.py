"""Find the line of the user's code that led to an op or an error."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = {"torch", "numpy", "shardinit", *sys.stdlib_module_names}


def is_user_frame(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    # A function that `replaced` has patched runs our code, with its own module's globals.
    return package not in _LIBRARIES and frame.f_code.co_name != "_call_switch"


def frames_outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line() -> str:
    """`file:line` of the innermost frame that is the user's, or else of the outermost."""
    for frame in frames_outwards(inspect.currentframe()):
        if is_user_frame(frame):
            break
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
