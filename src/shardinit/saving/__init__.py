"""Write a model as the folder that its library opens.

There is one writer, and every job reaches it in the same three steps:

    tied = ...  # the state dict as lazy tensors: from ranks in `save`, from recipes in `export`
    folders = folders_for(model, tied)  # the library's keys, file names and configs
    write(folders, path, ranks=ranks)  # plan the files, stream them, and commit

`write` knows no model. Further weights go into the same commit as a `Folder` with another stem.
Each tensor is read in the dtype that its `LazyTensor` states.
"""

from shardinit.saving.export import export
from shardinit.saving.folders import FOLDER_MAKERS, Folder, TiedTensors
from shardinit.saving.saving import save
from shardinit.saving.writer import MAX_FILE_BYTES, write
