"""Give a MindSpeed-MM job file its meaning in flat keys, and name what `shard` cannot do."""

import difflib
import operator
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pydantic

from shardinit.errors import ConfigError
from shardinit.messages import did_you_mean, listed
from shardinit.parallel.config.nested_keys import Job, Keys, Parallel
from shardinit.parallel.config.values import invalid, is_true
from shardinit.parallel.config.yaml_files import Origin

_PLAN = "parallel.fsdp_plan"
_EXPERT_SHARDS = "parallel.expert_fully_shard_parallel_size"

# Where a job file has each flat key.
PATHS = {
    "sharding_size": "parallel.fully_shard_parallel_size",
    "sub_modules_to_wrap": f"{_PLAN}.apply_modules",
    "ignored_modules": f"{_PLAN}.ignored_modules",
    "param_dtype": f"{_PLAN}.param_dtype",
    "reduce_dtype": f"{_PLAN}.reduce_dtype",
    "output_dtype": f"{_PLAN}.output_dtype",
    "cast_forward_inputs": f"{_PLAN}.cast_forward_inputs",
    "reshard_after_forward": f"{_PLAN}.reshard_after_forward",
    "num_to_forward_prefetch": f"{_PLAN}.num_to_forward_prefetch",
    "num_to_backward_prefetch": f"{_PLAN}.num_to_backward_prefetch",
    "offload_to_cpu": f"{_PLAN}.cpu_offload",
    "expert_parallel_size": "parallel.expert_parallel_size",
    "moe_modules": "parallel.ep_plan.apply_modules",
    "reshard_local_experts": _EXPERT_SHARDS,
    "recompute_modules": "features.recompute_plan.apply_modules",
    "use_reentrant": "features.recompute_plan.use_reentrant",
}

_SEQUENCES = (
    "shard cannot split a sequence over ranks. Write 1, or let MindSpeed-MM's trainer shard the "
    "deferred model."
)
# What is said of a key that does not have its default.
_REFUSED = {
    "parallel.tensor_parallel_size": (
        "shard applies no tensor parallelism from a job file. Write 1; to use it, call torch's "
        "parallelize_module first and pass mesh=."
    ),
    "parallel.ulysses_parallel_size": _SEQUENCES,
    "parallel.ring_attention_size": _SEQUENCES,
    "parallel.kvallgather_parallel_size": _SEQUENCES,
    "parallel.vocab_parallel_size": "shard cannot split a vocabulary over ranks. Write 1.",
}
_SPEED = "shard leaves this out. It changes only speed and memory."
_WARNED = {
    "parallel.context_parallel_size": "this does nothing, here or in MindSpeed-MM.",
    "parallel.recompute": (
        "this recomputes nothing, here or in MindSpeed-MM. Move it and recompute_plan under "
        "'features:'."
    ),
    "parallel.pregather": _SPEED,
    f"{_PLAN}.pregather": _SPEED,
    "features.recompute_plan.flatten_inputs": _SPEED,
    "features.recompute_plan.op_replay_scopes": _SPEED,
    "features.enable_activation_offload": _SPEED,
    "features.enable_chunk_loss": _SPEED,
    "features.enable_dynamic_chunk_loss": _SPEED,
    "features.enable_chunk_mbs": _SPEED,
    "features.enable_ep_balance": _SPEED,
    "features.enable_grad_norm_overlap": _SPEED,
    "features.skip_moe_pad_tokens": _SPEED,
    "features.vision_pos_embed_chunk": _SPEED,
    "features.fa_varlen_chunk_tokens": _SPEED,
}


def is_nested(values: Mapping[Any, object], flat_keys: Collection[str]) -> bool:
    """Whether this is a job file, if only one whose `parallel:` is misspelt or left out."""
    if isinstance(values.get("parallel"), Mapping):
        return True
    signs = (key in Job.model_fields or _meant_section(key) for key in values)
    return "fsdp_plan" in values or (any(signs) and not any(key in flat_keys for key in values))


def read_job(
    values: Mapping[Any, object], origin: Origin, flat_keys: Collection[str], *, strict: bool
) -> Job:
    """Raise one `ConfigError` for all that is wrong or cannot be done, and warn of the rest."""
    problems = [text for key, text in origin.repeats if key.partition(".")[0] in Job.model_fields]
    problems += _strays(values, origin, flat_keys)
    unknown = [
        message
        for name, section in _sections(Job).items()
        for message in _unknown(values.get(name), section, name, origin)
    ]
    problems += unknown if strict else []
    try:
        job = Job.model_validate(values)
    except pydantic.ValidationError as error:
        problems += [invalid(detail, origin) for detail in error.errors()]
    else:
        problems += _placed(_changed(job, _REFUSED) | _expert_problems(job.parallel), origin)
    if problems:
        raise ConfigError(listed(problems, "\n"))
    for message in (*unknown, *_placed(_changed(job, _WARNED) | _doubts(job, values), origin)):
        warnings.warn(message, stacklevel=4)
    return job


def flat_values(job: Job) -> dict[str, object]:
    """The flat keys that say the same."""
    values = {key: operator.attrgetter(path)(job) for key, path in PATHS.items()}
    if job.parallel.splits_experts:
        values["reshard_local_experts"] = job.parallel.expert_fully_shard_parallel_size != 1
    else:
        values["expert_parallel_size"] = 1
        del values["reshard_local_experts"]
    if not job.features.recompute:
        del values["recompute_modules"], values["use_reentrant"]
    return values


def rank_problems(job: Job, ranks: int) -> dict[str, str]:
    """By key, the sizes that no flat key has, where they do not fit this many ranks."""
    parallel, problems = job.parallel, {}
    if parallel.data_parallel_size not in (None, ranks):
        problems["parallel.data_parallel_size"] = (
            f"{parallel.data_parallel_size} differs from the {ranks} data-parallel ranks. "
            "Remove the key."
        )
    rest, remainder = divmod(ranks, parallel.expert_parallel_size)
    shards = parallel.expert_fully_shard_parallel_size
    if parallel.splits_experts and not remainder and shards not in (None, 1, rest):
        problems[_EXPERT_SHARDS] = (
            f"a rank's experts are sharded over all {rest} ranks that hold them or over none, not "
            f"over {shards}. Remove the key, or write 1."
        )
    return problems


def _expert_problems(parallel: Parallel) -> dict[str, str]:
    plan, problems = parallel.ep_plan, {}
    if not parallel.splits_experts:
        return {}
    if plan.apply_efsdp_modules and set(plan.apply_efsdp_modules) != set(plan.apply_modules):
        problems["parallel.ep_plan.apply_efsdp_modules"] = (
            "shard applies FSDP2 to the very modules that it splits. Remove the key."
        )
    if parallel.expert_data_parallel_size > 1 and parallel.expert_fully_shard_parallel_size != 1:
        problems["parallel.expert_data_parallel_size"] = (
            "a rank's experts are either sharded or replicated. Remove the key, or write "
            "expert_fully_shard_parallel_size: 1."
        )
    return problems


def _doubts(job: Job, values: Mapping[Any, object]) -> dict[str, str]:
    """Keys that may not do what their author expects."""
    parallel, training, doubts = job.parallel, values.get("training"), {}
    if parallel.expert_parallel_size > 1 and not parallel.splits_experts:
        doubts[PATHS["expert_parallel_size"]] = (
            "no experts are split, since ep_plan.apply_modules lists none."
        )
    if job.features.recompute and not job.features.recompute_plan.apply_modules:
        doubts["features.recompute"] = (
            "nothing is recomputed, since recompute_plan.apply_modules lists nothing."
        )
    on_meta = isinstance(training, Mapping) and is_true(training.get("init_model_with_meta_device"))
    if parallel.fully_shard_parallel_size == 1 and parallel.fsdp_plan.param_dtype and not on_meta:
        doubts[PATHS["sharding_size"]] = (
            "with 1, MindSpeed-MM uses DDP and stores the parameters in param_dtype. shard "
            "replicates them too, and computes in param_dtype, but keeps their dtype. To store "
            "them so, cast the model first."
        )
    return doubts


def _changed(job: Job, messages: Mapping[str, str]) -> dict[str, str]:
    default = Job()
    return {
        key: message
        for key, message in messages.items()
        if operator.attrgetter(key)(job) != operator.attrgetter(key)(default)
    }


def _placed(messages: Mapping[str, str], origin: Origin) -> list[str]:
    return [f"{origin.where(key)}: {key}: {message}" for key, message in messages.items()]


def _strays(values: Mapping[Any, object], origin: Origin, flat_keys: Collection[str]) -> list[str]:
    """Keys at the top that are no section of the job's, and would be passed over in silence."""
    problems = []
    for key in (key for key in values if key not in Job.model_fields):
        if meant := _meant_section(key):
            problems.append(f"{origin.where(key)}: unknown key {key!r}. Did you mean {meant!r}?")
        elif (hint := _place_of(key)) or key in flat_keys:
            problems.append(
                f"{origin.where(key)}: {key!r} is outside the sections of this job file."
                f"{hint or ' Remove it.'}"
            )
    return problems


def _meant_section(key: object) -> str | None:
    return next(
        iter(difflib.get_close_matches(str(key)[:50].lower(), Job.model_fields, 1, 0.85)), None
    )


def _unknown(values: object, section: type[Keys], path: str, origin: Origin) -> Iterator[str]:
    if not isinstance(values, Mapping):
        return
    inner = _sections(section)
    for key, value in values.items():
        if key in inner:
            yield from _unknown(value, inner[key], f"{path}.{key}", origin)
        elif key not in section.model_fields:
            shown = str(key)[:100]
            hint = _place_of(key) or did_you_mean(shown.lower(), section.model_fields)
            yield f"{origin.where(f'{path}.{key}')}: unknown key {shown!r} under {path}.{hint}"


def _place_of(key: object) -> str:
    """A sentence that says where a job file has this key, or its flat namesake; or nothing."""
    # `features` comes first, since its keys for recomputation are the live ones.
    paths = sorted(_paths(Job, ""), key=lambda path: not path.startswith("features"))
    found = [path for path in paths if path.rpartition(".")[2] == key]
    if key == "apply_modules":
        found = [PATHS["sub_modules_to_wrap"]]
    path = next(iter(found), PATHS.get(str(key)))
    return f" Did you mean {path}?" if path else ""


def _paths(section: type[Keys], prefix: str) -> Iterator[str]:
    yield from (prefix + name for name in section.model_fields)
    for name, inner in _sections(section).items():
        yield from _paths(inner, f"{prefix}{name}.")


def _sections(section: type[Keys]) -> dict[str, type[Keys]]:
    fields = section.model_fields.items()
    return {name: type(field.default) for name, field in fields if isinstance(field.default, Keys)}
