"""The names of transformers that we patch, or use although they are private."""

from shardinit.internals import Table

OLDEST = "5.0"  # that can load weights while recording. Older releases still build models.
# For a `DistributedConfig`. The tensor plans of 5.15 leave the weights whole, for its loader to
# cut, and the expert plans of 5.20 do not train as one process does.
OLDEST_PLANS = "5.24"
TABLE = Table("transformers", known=f"{OLDEST} to 5.27")
_MODEL = "modeling_utils:PreTrainedModel"
_ALL_THREADS = "It changes the whole process while it runs."

# Patched while recording.
FROM_PRETRAINED = TABLE.add(f"{_MODEL}.from_pretrained", "It would read every weight on each rank.")
FROM_CONFIG = TABLE.add(f"{_MODEL}._from_config", _ALL_THREADS, since=OLDEST)
LOAD_WEIGHTS = TABLE.add(
    f"{_MODEL}._load_pretrained_model", "It opens the files, also for load_adapter.", since=OLDEST
)
INIT_NEW_ROWS = TABLE.add(
    f"{_MODEL}._init_added_embeddings_weights_with_mean",
    "It would hold a whole embedding table on each rank.",
    since=OLDEST,
)
IS_ZERO3 = TABLE.add(
    "modeling_utils:is_deepspeed_zero3_enabled", "ZeRO-3 would shard modules as they are built."
)
GUARD_INIT = TABLE.add("initialization:guard_torch_init_functions", _ALL_THREADS)
NO_INIT = TABLE.add("initialization:no_init_weights", _ALL_THREADS)
NO_TIES = TABLE.add("initialization:no_tie_weights", _ALL_THREADS, since="5.1")

# Patched during `from_pretrained`.
DEFAULT_DEVICE = TABLE.add(
    "modeling_utils:get_torch_context_manager_or_global_device",
    "It asks a new tensor, which in a recording claims to be on the CPU.",
)
GET_QUANTISER = TABLE.add("modeling_utils:get_hf_quantizer", "Quantisers cannot be recorded.")
IS_FSDP = TABLE.add("modeling_utils:is_fsdp_enabled", "Only rank 0 would get the saved values.")
RANK_FILES = TABLE.add(
    "modeling_utils:_get_resolved_distributed_checkpoint_files",
    "A checkpoint with a file for each rank cannot be recorded.",
    since="5.20",
)
ARE_TIED_EQUAL = TABLE.add(
    "modeling_utils:_tied_params_are_equal", "It would read a tied tensor twice.", since="5.23"
)
THREAD_POOL = TABLE.add(
    "core_model_loading:ThreadPoolExecutor", "A recording does not see other threads."
)

# Overridden by `TrainerMixin`, or patched while it saves or loads a checkpoint.
_TRAINER = "trainer:Trainer"
SAVE_OPTIMIZER = TABLE.add(
    f"{_TRAINER}._save_optimizer_and_scheduler", "It writes what a run resumes from."
)
SAVE_FSDP_MODEL = TABLE.add("trainer:save_fsdp_model", "A step takes the place of its files.")
SAVE_FSDP_OPTIMIZER = TABLE.add(
    "trainer:save_fsdp_optimizer", "Its files do not resume if a parameter is unused."
)
LOAD_CHECKPOINT = TABLE.add(f"{_TRAINER}._load_from_checkpoint", "It passes over renamed keys.")
LOAD_BEST = TABLE.add(f"{_TRAINER}._load_best_model", "It passes over renamed keys.")
LOAD_OPTIMIZER = TABLE.add(
    f"{_TRAINER}._load_optimizer_and_scheduler", "It does not know our state folders."
)

# Read or called.
FLOAT32_ALWAYS = TABLE.add(
    f"{_MODEL}._keep_in_fp32_modules_strict", "It lists the modules that stay in float32."
)
FLOAT32_UNDER_FLOAT16 = TABLE.add(
    f"{_MODEL}._keep_in_fp32_modules", "It lists the modules that float16 would overflow."
)
MAY_BE_MISSING = TABLE.add(
    f"{_MODEL}._keys_to_ignore_on_load_missing", "It lists the keys that a checkpoint may lack."
)
MAY_BE_UNEXPECTED = TABLE.add(
    f"{_MODEL}._keys_to_ignore_on_load_unexpected", "It lists the saved keys to pass over."
)
NEVER_SAVED = TABLE.add(f"{_MODEL}._keys_to_ignore_on_save", "It lists the keys not to save.")
HAS_ADAPTERS = TABLE.add(
    f"{_MODEL}._hf_peft_config_loaded", "It says that only a model's adapters are saved."
)
INIT_CONTEXTS = TABLE.add(
    f"{_MODEL}.get_init_context", "It builds a class as from_pretrained does.", since=OLDEST
)
AUTO_CLASS = TABLE.add(f"{_MODEL}._auto_class", "It says that a model's code is saved with it.")
PREPARE_PLANS = TABLE.add(
    f"{_MODEL}.prepare_distribute_model",
    "It makes a DistributedConfig's meshes.",
    since=OLDEST_PLANS,
)
APPLY_PLANS = TABLE.add(
    f"{_MODEL}.maybe_distribute_model", "It shards by a DistributedConfig.", since=OLDEST_PLANS
)


def why_too_old() -> str | None:
    """Return the message for a release that is older than `OLDEST`."""
    return TABLE.why_too_old(OLDEST, "Loading or saving the weights of a transformers model")


# Set on a model. A release that does not read it takes no harm.
KERNELS_DEVICE = "_kernels_device"
