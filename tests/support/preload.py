"""What the fork server imports once, so that each rank starts at once."""

import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
