"""peft's adapter folders. Importing this does not import peft.

Users call nothing here: `save` and `shard` reach it through the lists in `shardinit.integrations`.
"""

from shardinit.integrations.peft.bases import changes_base_unrepeatably, trained_names
from shardinit.integrations.peft.experts import adapted_experts
from shardinit.integrations.peft.internals import ADD_ADAPTER, GATES, GET_PEFT_MODEL
from shardinit.integrations.peft.saving import adapter_tensors, make_folders, not_held
