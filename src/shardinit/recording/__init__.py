"""Run ordinary code on meta tensors, and note what it writes as the steps of recipes.

    with Recording().active() as recording:
        weight = torch.randn(4, 4).triu()  # allocates nothing
        recording.assign(weight[0], view)
    recipe = Recipe(recording.view(weight))

Code that runs inside a recording reaches it through `current_recording()`. The other modules of
this package are its parts:

- `dispatch_mode` sees each op, runs it on meta tensors, and notes it as a write to a storage.
  Following storages, not tensors, makes views, ties, `.data =` and `deepcopy` need no special case.
  `decompositions` and `index_writes` rewrite ops as steps that can be replayed on a window.
- `function_mode` makes those tensors look like CPU tensors to the code.
- `histories` holds the writes made to each storage so far. A meta storage *borrows* real memory,
  such as a NumPy array's, that the code may still write to. It is *adopted* if it is older than the
  recording.
- `seeded_draws`, `seeds` and `generators` follow the seeds that the code sets.
"""

from shardinit.recording.autocast import is_cast
from shardinit.recording.decompositions import LIBRARY_DECOMPOSITIONS, Decomposition
from shardinit.recording.dispatch_mode import Recorder
from shardinit.recording.histories import VALUES_ATTRIBUTE
from shardinit.recording.libraries import LIBRARY_PATCHES, patching_libraries
from shardinit.recording.recording import (
    Recording,
    converted,
    current_recording,
    is_recording,
    tensor_of,
    view_of,
)
from shardinit.recording.seeds import NamedView
from shardinit.recording.writes import written_by
