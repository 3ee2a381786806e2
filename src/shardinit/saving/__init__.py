"""Write a model as the folder that its library opens.

There is one writer, and every job reaches it in the same three steps:

    tied = ...  # the state dict as lazy tensors: from the ranks' shards, or from recipes
    folders = folders_for(model, tied)  # the library's keys, file names and configs
    write(folders, path, ranks=ranks)  # plan the files, stream them, and commit

On ranks, `library_folders(stages_of(model), tied, ranks)` is the second step. It raises if the
library would not reopen the folder as this model, and `library_folders_or_state_dict` never does.

`write` knows no model. Further weights go into the same commit as a `Folder` with another stem.
Each tensor is read in the dtype that its `LazyTensor` states.
"""

from shardinit.saving.callers import check_same_arguments, members_of, saving_ranks
from shardinit.saving.configs import Fields, Rebuilt, Shapes, fitted_config, list_lengths, shapes_of
from shardinit.saving.export import export, replayed_state_dict
from shardinit.saving.folders import (
    FLOAT32_KEEPERS,
    FOLDER_MAKERS,
    OR_STATE_DICT,
    Folder,
    TiedTensors,
    folders_for,
    in_dtype,
    state_dict_folder,
    without_lost_state,
)
from shardinit.saving.saving import checked_folder, save
from shardinit.saving.stages import (
    UNWRAPPERS,
    cast,
    library_folders,
    library_folders_or_state_dict,
    stages_of,
)
from shardinit.saving.writer import MAX_FILE_BYTES, write
