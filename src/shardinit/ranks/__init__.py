"""Let ranks compare notes and fail together, and find each rank's device.

`Ranks` is a set of process groups, usually from `layout.ranks_of(tensors)`. Do the work that may
fail on one rank alone in a block, and all ranks leave it with the same outcome:

    with ranks.fail_together():
        ...  # no collectives here
"""

from shardinit.ranks.collectives import Ranks, identify
from shardinit.ranks.devices import backends_of, rank_device
