"""transformers' checkpoint layouts and configs. Importing this does not import transformers."""

from shardinit.integrations.transformers.conversion import convert
from shardinit.weights.loading import set_converter

set_converter(convert)
