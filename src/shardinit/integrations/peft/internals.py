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

# Recorded while a trainer is built.
GET_PEFT_MODEL = TABLE.add(":get_peft_model", "It draws an adapter's first values.")
ADD_ADAPTER = TABLE.add("peft_model:PeftModel.add_adapter", "TRL adds a reference adapter with it.")

GATES = Gates({EMPTY_WEIGHTS: alone_inside})
