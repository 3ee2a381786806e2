"""peft's answers to the questions of `shardinit.adapters`."""

from collections.abc import Sequence

from torch import nn

from shardinit.adapters import Adapter, Folder
from shardinit.checkpoint import Saved
from shardinit.integrations.peft.saving import pretrained_folders


class PeftAdapter(Adapter):
    def to_pretrained(self, model: nn.Module, tied: Sequence[Sequence[Saved]]) -> Sequence[Folder]:
        return pretrained_folders(model, tied)
