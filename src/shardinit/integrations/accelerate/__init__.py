"""accelerate: call `prepare` in place of `accelerator.prepare`.

accelerate is imported with the first function that is asked for.
"""

import importlib
from typing import TYPE_CHECKING

from shardinit.integrations.accelerate.internals import GATES

if TYPE_CHECKING:
    from shardinit.integrations.accelerate.preparing import (
        check_options,
        check_sharding,
        fill_undeferred,
        head_in_root,
        is_sharded,
        materialize_first,
        prepare,
        prepare_frozen,
        prepare_with,
        warn_of_lost_settings,
    )

__all__ = ["prepare"]

_FOR_THE_TRAINER = (
    "check_options",
    "check_sharding",
    "fill_undeferred",
    "head_in_root",
    "is_sharded",
    "materialize_first",
    "prepare_frozen",
    "prepare_with",
    "warn_of_lost_settings",
)


def __getattr__(name: str) -> object:
    if name in (*__all__, *_FOR_THE_TRAINER):
        return getattr(importlib.import_module(f"{__name__}.preparing"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
