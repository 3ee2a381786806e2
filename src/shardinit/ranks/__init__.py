"""Let ranks compare notes and fail together, and find each rank's device.

`Ranks` is a set of process groups, usually from `layout.ranks_of(tensors)`. Do the work that may
fail on one rank alone in a block, and all ranks leave it with the same outcome:

    with ranks.fail_together():
        ...  # no collectives here

What a rank holds must not grow with ranks times tensors. So `gather` takes only small values. For
something of each tensor there are `merge`, `differences` and `deliver`.
"""

from shardinit.ranks.collectives import Ranks, identify
from shardinit.ranks.devices import backends_of, rank_device
from shardinit.ranks.groups import (
    as_one_group,
    fresh_serial,
    new_gloo_group,
    new_group,
    through_host,
)
from shardinit.ranks.once import once_per_job
