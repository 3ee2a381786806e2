"""Write a model as the folder that its library opens."""

from shardinit.saving.export import export_weights
from shardinit.saving.libraries import LIBRARIES, Folder, Library
from shardinit.saving.saving import save
from shardinit.saving.writer import MAX_FILE_BYTES, write_folder
