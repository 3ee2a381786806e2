"""A recipe is the steps that give one tensor its values. Nothing here knows of modules or ranks.

- A *step* makes values: a constant, a literal, a saved tensor, a draw, a copy, or an op. An op is
  elementwise, blockwise, a lookup, or needs full tensors. Some of those last are *streamed*.
- A *write* puts a step's values into a strided region of a storage, on top of the earlier writes.
  So the latest write is the *state* of the storage.
- A *view* is a strided region of one state: a tensor as it was at one moment. Steps read views,
  which makes a graph without cycles. A recipe is a view.
- To *replay* is to compute a window of a view. It goes backwards: a *copy request* is divided among
  the writes that reach it, and translated into requests to their inputs.
- A *read plan* divides a window, before anything is read, into direct reads of lazy tensors and
  steps that must be computed. `replay_many_` makes the direct reads of many tensors in one batch.

Replay is recursive, and a loop in a constructor can make the graph thousands of steps deep, which
would overflow Python's stack. So its functions are generators that `yield` where they would call,
and `trampoline.py` runs them on a stack of its own.
"""

from shardinit.recipe.blocks import step_for
from shardinit.recipe.calls import run_on_full_tensors
from shardinit.recipe.coverage import unwritten_parts
from shardinit.recipe.jobs import (
    ReplayJob,
    copied_from,
    lazy_replay,
    read_by,
    replay_many_,
    replay_rows,
)
from shardinit.recipe.lifting import cut, lift
from shardinit.recipe.naming import Renamer, Reseeder, name_draws
from shardinit.recipe.read_plans import direct_source
from shardinit.recipe.recipe import Recipe, check_scratch, check_seeded_buffers, check_written
from shardinit.recipe.replay import depends_on_device, evaluate
from shardinit.recipe.schedule import MAX_SCRATCH_BYTES
from shardinit.recipe.steps import (
    Call,
    Constant,
    Copy,
    Draw,
    DrawName,
    Elementwise,
    FullTensorOp,
    Literal,
    Load,
    Seeded,
    Step,
    TensorSpec,
    View,
    Wrapped,
    Write,
    blank,
    is_computed,
    reachable,
    saved_in,
)
from shardinit.recipe.trampoline import Task
