"""Let a library's own loading code run while recording, so that its meaning stays its own.

Only its reading of files and its worker threads are redirected, and only for the thread that
records. A *gate* is a patch of one entry point, such as `from_pretrained`. Every recording sets the
gates, so they are few, and each makes its other patches when it is called.

A library's folder maps entries of its table to functions, `Gates({FROM_PRETRAINED: around})`, and
`shardinit.integrations` lists those.
"""

from shardinit.integrations.loaders.files import GATES, deferred_state_dict
from shardinit.integrations.loaders.gates import (
    NO_DEVICE_MAP,
    NO_QUANTISER,
    Gates,
    bound,
    gate,
    refuse,
    refuse_options,
)
from shardinit.integrations.loaders.quantised import decoding
from shardinit.integrations.loaders.threads import alone, alone_inside, without_threads
