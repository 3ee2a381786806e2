"""Run ordinary code on meta tensors, and note what it writes as the steps of recipes.

- The *dispatch mode* sees each op, runs it on meta tensors, and notes it as a write to a storage.
  Following storages, not tensors, makes views, ties, `.data =` and `deepcopy` need no special case.
- The *function mode* makes those tensors look like CPU tensors to the code.
- A storage's *history* is the writes made to it so far.
- A *decomposition* rewrites an op as steps that can be replayed on a window.
- A meta storage *borrows* real memory, such as a NumPy array's, that the code may still write to.
  It is *adopted* if an earlier recording made it.
"""

from shardinit.recording.autocast import is_cast
from shardinit.recording.context import (
    current_recording,
    fill_escaped_constants,
    is_recording,
    recording,
)
from shardinit.recording.dispatch_mode import Recorder
from shardinit.recording.histories import StorageHistories
from shardinit.recording.libraries import LIBRARY_PATCHES, patching_libraries
from shardinit.recording.saved import converted, saved_tensor, view_of
from shardinit.recording.seeds import Held
from shardinit.recording.writes import written_by
