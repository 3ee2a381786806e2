"""What the fork server imports once, so that each rank starts at once."""

import gc

import hypothesis.strategies  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.debug
import torch.distributed.tensor.parallel  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import shardinit  # noqa: F401

gc.freeze()  # or a rank's first full collection would copy all these pages
