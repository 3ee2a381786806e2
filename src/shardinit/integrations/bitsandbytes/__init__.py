"""bitsandbytes' 4-bit layers, for QLoRA. Importing this imports bitsandbytes and transformers.

Users call nothing here: `from_pretrained` inside `defer` takes `DeferredQuantiser` for its own.

A 4-bit weight is cut, as one flat vector, into *blocks* of 64 elements. Each element becomes a
*code* of four bits, and each block has a *scale*, its largest magnitude. *Double quantisation*
subtracts the scales' mean, the *offset*, and packs them into bytes with *nested* scales of their
own. All these tensors are a layer's *parts*.
"""

from shardinit.integrations.bitsandbytes.layers import ShardableLinear4bit
from shardinit.integrations.bitsandbytes.quantiser import DeferredQuantiser
