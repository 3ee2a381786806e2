"""diffusers' `from_pretrained` and folders. Importing this does not import diffusers.

Users call nothing here: `defer`, `load` and `save` reach it through the lists in
`shardinit.integrations`.
"""

from shardinit.integrations.diffusers.hooks import from_saved
from shardinit.integrations.diffusers.pretrained import GATES
from shardinit.integrations.diffusers.saving import CLASHES, float32_names, make_folders
