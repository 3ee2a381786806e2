"""peft's adapter folders. Importing this does not import peft."""

from shardinit.integrations.peft.adapter import PeftAdapter
from shardinit.integrations.peft.saving import adapter_tensors
