"""transformers' checkpoint layouts and configs. Importing this does not import transformers."""

from shardinit.integrations.transformers.adapter import TransformersAdapter
from shardinit.integrations.transformers.configs import builder_from_config
