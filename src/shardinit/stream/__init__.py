"""The definition of every random value, without torch. docs/reference/stream.md specifies it.

An element's value depends only on a key, its global index and a distribution:

    words = words_at(Key(0, "weight").value, global_indices)
    values = elements(formula_of(Normal(0.0, 1.0), "float32"), words)

Every kernel must give these bits, and no release may change them.
"""

from shardinit.stream import coefficients, forms, philox
from shardinit.stream.coefficients import BODY, LOG, TAIL, TAIL_SHIFT, TAIL_START
from shardinit.stream.distributions import Bits, Distribution, Normal, TruncNormal, Uniform
from shardinit.stream.forms import Formula, scalars_of
from shardinit.stream.formula import formula_of
from shardinit.stream.key import Key, check_key, key_value
from shardinit.stream.philox import words_at
from shardinit.stream.reference import elements
from shardinit.stream.vectors import DIGESTS, KEY, PROBES, STREAM_VERSION, Probe, digest
from shardinit.stream.window import INDEX_LIMIT, Window, contiguous_strides
