"""Work out what a checkpoint gives a model. `load`, `checkpoint=` and TorchRec all ask here.

    loading = plan_loading(model, targets, checkpoint, key_map, allow_missing)
    recipes = loading.recipes(targets)

That reads only headers, and changes no model. `materialize` fills the recipes together with all
others. `load` fills those of live tensors, and leaves the rest on the deferred tensors.

`checkpoint` may be a `Checkpoint` that is open already, whose lazy tensors need not come from
files. In the order in which `planning` uses them:

- `keys` applies `key_map`, and `packed` decodes quantised weights.
- `conversion` makes a state dict in the model's own layout.
- `hooks` records what the model's `load_state_dict` would write.
- `mismatches` words the errors for a checkpoint of another architecture.
- `edits` refuses a load that should have come before an edit.

`other_models` makes such a checkpoint of a live model. `loading` has the public `load`. It builds
on the rest of `materializing`, so it is not imported here.
"""

from shardinit.materializing.loading.conversion import CONVERTERS, Conversion
from shardinit.materializing.loading.keys import KeyMap, clash
from shardinit.materializing.loading.mismatches import dtype_message, rearranged_message
from shardinit.materializing.loading.packed import QUANTISATION_FINDERS
from shardinit.materializing.loading.planning import SETTINGS_READERS, Loading, plan_loading
