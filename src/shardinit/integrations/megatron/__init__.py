"""megatron-core, whose shards are plain tensors. Importing this does not import Megatron.

Users call nothing here: each job reaches it through the lists in `shardinit.integrations`.
"""

from shardinit.integrations.megatron.constructors import GATES
from shardinit.integrations.megatron.loading import without_other_ranks_keys
from shardinit.integrations.megatron.shards import describe_shards, is_wrapper_of_model
