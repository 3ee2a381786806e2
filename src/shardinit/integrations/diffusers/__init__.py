"""diffusers' `from_pretrained` and folders. Importing this does not import diffusers."""

from shardinit.integrations.diffusers.adapter import DiffusersAdapter
