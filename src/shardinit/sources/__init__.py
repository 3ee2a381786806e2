"""Tensors whose values are fetched a window at a time: from files, other ranks or recipes.

A `LazyTensor` has a shape and a dtype, and a `Source` that can give any window of it. To read,
list the windows that you want and hand them over together:

    with Reader() as reader:
        reader.read_many([Read(tensor, out, offsets), ...])

Each source gets its share of the list in one call, so files are read in parallel and in their own
order, and ranks exchange many windows in one collective. A new kind of source subclasses `Source`.
If it gains nothing from seeing many reads at once, `computed` makes one from a function.

A tensor in a file that we wrote has a `checksum`. To verify a job, give its readers one dict,
`Reader(tallies)`, and then call `verify_reads(tallies, ranks)` on every rank.
"""

from shardinit.sources.checksums import Checksum, Tally
from shardinit.sources.functions import computed, in_memory, unreadable
from shardinit.sources.lazy_tensors import (
    LazyTensor,
    Progress,
    Read,
    Reader,
    Source,
    Tallies,
    TensorWindow,
    no_progress,
)
from shardinit.sources.stacks import stacked
from shardinit.sources.summaries import is_summary, pool_summaries, summary
from shardinit.sources.verifying import verify_reads
