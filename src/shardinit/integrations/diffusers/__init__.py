"""diffusers' `from_pretrained` and folders. Importing this does not import diffusers."""

from shardinit.integrations.diffusers.hooks import DiffusersLibrary, from_saved, while_recording
