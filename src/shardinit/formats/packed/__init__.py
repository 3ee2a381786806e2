"""Present the packed weights of a checkpoint as plain lazy tensors.

    result = unpacked(checkpoint.tensors, names, stated_in(config))
    weight = result.tensors["up_proj.weight"].read()

A packed weight is stored as *codes*, such as float8 or pairs of 4-bit numbers, and a *scale* for
each block of them. A window of it reads only the codes and scales that it needs.

- `numbers` reads a stored tensor as float32, whatever is packed into its elements.
- `weights` describes a packed weight, and decodes its windows.
- `stored` finds the tensors beside a weight's codes, and the size of its blocks.
- `layouts` has the table of formats. Each entry recognises one way to store a weight.
- `configs` reads a `quantization_config`.
- `unpacking` applies the table to a checkpoint, and refuses what is left.
"""

from shardinit.formats.packed.configs import (
    CONFIG_FILES,
    Quantisation,
    is_quantisation_entry,
    stated_in,
    without_quantisation,
)
from shardinit.formats.packed.unpacking import Unpacked, may_be_packed, unpacked
