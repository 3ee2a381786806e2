"""peft's answers to the questions of `shardinit.adapters`."""

from collections.abc import Sequence

from torch import nn

from shardinit.adapters import AdaptedExperts, Adapter, Folder
from shardinit.integrations.peft.experts import adapted_experts
from shardinit.integrations.peft.saving import pretrained_folders
from shardinit.sources import LazyTensor


class PeftAdapter(Adapter):
    def adapted_experts(self, module: nn.Module, ranks: int) -> AdaptedExperts | None:
        return adapted_experts(module, ranks)

    def to_pretrained(
        self, model: nn.Module, tied: Sequence[Sequence[LazyTensor]]
    ) -> Sequence[Folder]:
        return pretrained_folders(model, tied)
