"""Translate a job file into flat keys, and name what `shard` cannot do."""

import difflib
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from shardinit.integrations.mindspeed.dialect import JobDialect
from shardinit.integrations.mindspeed.schema import PATHS, Job, Keys, Parallel
from shardinit.messages import did_you_mean
from shardinit.parallel.config import Origin, ShardConfig, is_true, refuse, validation_problems

_SEQUENCES = (
    "shard cannot split a sequence over ranks. Write 1, or let MindSpeed-MM's trainer shard the "
    "deferred model."
)
# The error, and then the warning, for each key that does not have its default.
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
    "parallel.fsdp_plan.pregather": _SPEED,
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


def translate(
    values: Mapping[Any, object], origin: Origin, *, strict: bool
) -> tuple[dict[str, object], JobDialect] | None:
    """Return a job file's flat keys and its dialect, or None if `values` are no job file.

    Raises one `ConfigError` for all that is wrong or cannot be done, and warns of the rest.
    """
    if not _is_job_file(values):
        return None
    problems = [text for key, text in origin.repeats if key.partition(".")[0] in Job.model_fields]
    problems += _strays(values, origin)
    unknown = [
        message
        for name, section in _sections(Job).items()
        for message in _unknown(values.get(name), section, name, origin)
    ]
    problems += unknown if strict else []
    try:
        job = Job.model_validate(values)
    except pydantic.ValidationError as error:
        problems += validation_problems(error, origin)
    else:
        problems += _located(_changed(job, _REFUSED) | _expert_problems(job.parallel), origin)
    refuse(problems)
    for message in (*unknown, *_located(_changed(job, _WARNED) | _doubts(job, values), origin)):
        warnings.warn(message, stacklevel=4)
    return _flat_values(job), JobDialect(job.parallel)


def _is_job_file(values: Mapping[Any, object]) -> bool:
    """Return True also for a job file whose `parallel:` is misspelt or left out."""
    if isinstance(values.get("parallel"), Mapping):
        return True
    has_section = any(key in Job.model_fields or _meant_section(key) for key in values)
    has_flat_key = any(key in ShardConfig.model_fields for key in values)
    return "fsdp_plan" in values or (has_section and not has_flat_key)


def _flat_values(job: Job) -> dict[str, object]:
    values = {key: operator.attrgetter(path)(job) for key, path in PATHS.items()}
    if job.parallel.splits_experts:
        values["reshard_local_experts"] = job.parallel.expert_fully_shard_parallel_size != 1
    else:
        values["expert_parallel_size"] = 1
        del values["reshard_local_experts"]
    if not job.features.recompute:
        del values["recompute_modules"], values["use_reentrant"]
    return values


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
    """Return a warning for each key that may not do what its author expects."""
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


def _located(messages: Mapping[str, str], origin: Origin) -> list[str]:
    return [origin.located(key, message) for key, message in messages.items()]


def _strays(values: Mapping[Any, object], origin: Origin) -> list[str]:
    """Return an error for each misspelt section, and for each key outside its section."""
    problems = []
    for key in (key for key in values if key not in Job.model_fields):
        if meant := _meant_section(key):
            problems.append(f"{origin.where(key)}: unknown key {key!r}. Did you mean {meant!r}?")
        elif (hint := _place_of(key)) or key in ShardConfig.model_fields:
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
    """Return a hint of where a job file has this key or its flat namesake, if it has either."""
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
