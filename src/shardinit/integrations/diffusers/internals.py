"""The names of diffusers that we patch, or use although they are private."""

from shardinit.internals import Table

TABLE = Table("diffusers", known="0.42 to 0.43")
_MODEL = "models.modeling_utils:ModelMixin"

# Patched while recording.
FROM_PRETRAINED = TABLE.add(f"{_MODEL}.from_pretrained", "It changes the whole process as it runs.")

# Patched during `from_pretrained`.
LOAD_WEIGHTS = TABLE.add(
    f"{_MODEL}._load_pretrained_model", "It would cast float8 codes as if they were values."
)
MERGE_QUANTISATION = TABLE.add(
    "quantizers.auto:DiffusersAutoQuantizer.merge_quantization_configs",
    "Quantisers cannot be recorded.",
)
THREAD_POOL = TABLE.add(
    "models.model_loading_utils:ThreadPoolExecutor", "A recording does not see other threads."
)

# Read or called.
RENAME_OLD_KEYS = TABLE.add(
    f"{_MODEL}._fix_state_dict_keys_on_load", "It renames the keys of old attention blocks."
)
MAY_BE_UNEXPECTED = TABLE.add(
    f"{_MODEL}._keys_to_ignore_on_load_unexpected", "It lists the saved keys to pass over."
)
FLOAT32_ALWAYS = TABLE.add(
    f"{_MODEL}._keep_in_fp32_modules", "It lists the modules that stay in float32."
)
CONFIG = TABLE.add(
    "configuration_utils:ConfigMixin._internal_dict",
    "It holds the config, which saving writes to.",
    on_instances=True,
)
