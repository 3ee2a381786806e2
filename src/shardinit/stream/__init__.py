"""The definition of every random value, without torch."""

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
