"""diffusers' answers to the questions of `shardinit.adapters`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import nn

from shardinit.adapters import Adapter, Folder
from shardinit.checkpoint import Saved
from shardinit.integrations.diffusers import pretrained
from shardinit.integrations.diffusers.saving import pretrained_folders
from shardinit.integrations.loaders import once_imported


class DiffusersAdapter(Adapter):
    def while_recording(self) -> AbstractContextManager[object]:
        return once_imported(pretrained.MODULE, pretrained.deferring_loads)

    def to_pretrained(self, model: nn.Module, tied: Sequence[Sequence[Saved]]) -> Sequence[Folder]:
        return pretrained_folders(model, tied)
