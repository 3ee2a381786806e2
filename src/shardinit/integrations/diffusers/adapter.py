"""diffusers' answers to the questions of `shardinit.adapters`."""

from contextlib import AbstractContextManager

from shardinit.adapters import Adapter
from shardinit.integrations.diffusers import pretrained
from shardinit.integrations.loaders import once_imported


class DiffusersAdapter(Adapter):
    def while_recording(self) -> AbstractContextManager[object]:
        return once_imported(pretrained.MODULE, pretrained.deferring_loads)
