"""`Checkpoints`: stop a run, and resume it in any layout. docs/reference/steps.md has the format.

- A *step* is a folder: the model as `save` writes it, and a *state folder* with all the rest.
- A `State` stands for one thing that a run keeps, such as an optimiser. It lists its *entries*:
  plain data under a path. An entry that is equal on all ranks is stored once, any other by rank.
- A *snapshot* is a copy in host memory, which a thread writes while training goes on.

To support another kind of optimiser, subclass `State` and add a maker to `STATE_KINDS`. For a
library that shards parts of a model itself, add a finder of `ShardedParts` to `PART_FINDERS`.

A state folder also stands alone, for trainers that keep the weights themselves:

    save_state(folder, model, {"optimizer": optimizer})
    load_state(folder, model, {"optimizer": optimizer})  # in any layout

`save_model_step` and `load_model_step` do the same for a step that has only the model.
"""

from shardinit.training.checkpoints import Checkpoints
from shardinit.training.encoding import SavedTensor
from shardinit.training.optimizers import OptimizerState
from shardinit.training.sharded_parts import PART_FINDERS, ShardedParts
from shardinit.training.state_folders import has_state, load_state, save_state
from shardinit.training.states import (
    STATE_KINDS,
    Entry,
    NestedState,
    ObjectState,
    SavedEntries,
    Sharing,
    State,
    in_new_memory,
)
from shardinit.training.steps import is_step, load_model_step, save_model_step
