"""peft's entries in the lists that `shardinit.integrations` fills."""

from collections.abc import Sequence

from torch import nn

from shardinit.integrations.peft.saving import pretrained_folders
from shardinit.saving import Folder, Library
from shardinit.sources import LazyTensor


class PeftLibrary(Library):
    def to_pretrained(
        self, model: nn.Module, tied: Sequence[Sequence[LazyTensor]]
    ) -> Sequence[Folder]:
        return pretrained_folders(model, tied)
