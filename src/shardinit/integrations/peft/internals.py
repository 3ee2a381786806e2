"""The names of peft that we patch, or use although they are private."""

from shardinit.integrations.loaders import Gates, alone_inside
from shardinit.internals import Table

TABLE = Table("peft", known="0.22")

EMPTY_WEIGHTS = TABLE.add(
    "utils.integrations:init_empty_weights",
    "It changes the whole process while it runs.",
    since="0.14",
)
PARAM_WRAPPER = TABLE.add(
    "tuners.lora.layer:ParamWrapper", "It is LoRA on stacked experts.", since="0.17"
)

GATES = Gates({EMPTY_WEIGHTS: alone_inside})
