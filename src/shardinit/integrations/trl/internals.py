"""The names of TRL that we replace while a trainer is built."""

from shardinit.internals import Table

TABLE = Table("trl", known="1.0 to 1.20")

CREATE_MODEL = TABLE.add(
    "trainer.utils:create_model_from_path", "It would load a whole model on each rank."
)
CLONE_TEMPLATE = TABLE.add(":clone_chat_template", "It draws new rows of the embeddings.")
PREPARE_FSDP = TABLE.add(
    "models.utils:prepare_fsdp", "It needs values, and makes the whole model one FSDP2 unit."
)
PREPARE_DEEPSPEED = TABLE.add("models.utils:prepare_deepspeed", "It needs values.")
HASH_MODULE = TABLE.add("trainer.utils:hash_module", "It needs every weight whole.", since="1.0")
