"""DeepSpeed: call `materialize` in place of `deepspeed.zero.Init`. This imports DeepSpeed."""

from shardinit.integrations.deepspeed.zero3 import materialize

__all__ = ["materialize"]
