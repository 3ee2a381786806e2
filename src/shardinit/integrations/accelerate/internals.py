"""The names of accelerate that we patch. This file does not import accelerate."""

from shardinit.integrations.loaders import Gates, alone_inside
from shardinit.internals import Table

TABLE = Table("accelerate", known="1.16")

INIT_ON_DEVICE = TABLE.add(
    "big_modeling:init_on_device", "Behind init_empty_weights, it changes the whole process."
)

GATES = Gates({INIT_ON_DEVICE: alone_inside})
