"""A small model of each transformers type, built from its default config with no download.

Each line of `types.txt` has a type, and which of its sizes must stay for it to build.
Each line of `left_out.txt` has a type that is not compared, and why.
"""

import copy
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto


def table(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return dict(line.split(maxsplit=1) for line in lines)


TYPES = table("types.txt")
LEFT_OUT = table("left_out.txt")

PATIENCE = 8  # builds of a model that has a tiny random tensor: more would take too long

_LIMITS = {
    "depth": {
        2: "depth n_layer n_layers num_layers num_hidden_layers encoder_layers decoder_layers "
        "num_encoder_layers num_decoder_layers"
    },
    "count": {
        1: "first_k_dense_replace n_group topk_group",
        2: "moe_k moe_topk num_experts_per_tok top_k_experts",
        4: "moe_num_experts n_routed_experts num_experts num_local_experts",
        512: "encoder_hash_byte_group_vocab entity_vocab_size max_position_embeddings n_positions "
        "src_vocab_size text_vocab_size tgt_vocab_size vocab_size vocab_size_per_layer_input",
    },
    "width": {
        4: "attention_heads decoder_attention_heads encoder_attention_heads n_head n_heads "
        "num_attention_heads num_heads num_key_value_heads",
        16: "d_kv head_dim",
        32: "expert_ffn_hidden_size kv_lora_rank moe_intermediate_size q_lora_rank "
        "shared_expert_intermediate_size shared_intermediate_size",
        64: "attention_hidden_size d_model dim emb_dim embed_dim embedding_dim embedding_size "
        "hidden_size lru_width n_embd out_hidden_size projection_dim word_embed_proj_dim",
        128: "d_ff d_inner decoder_ffn_dim dim_feedforward encoder_ffn_dim ffn_dim ffn_hidden_size "
        "hidden_dim intermediate_size intermediate_size_mlp mlp_dim n_inner",
    },
}
_TASKS = (
    "IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM OBJECT_DETECTION"
)


def constructor(model_type):
    """A function that builds the type's model, with a head if it has one."""
    model_class, config = class_of(model_type), small_config(model_type)
    return lambda: model_class(copy.deepcopy(config))


def small_config(model_type):
    limits = {
        field: limit
        for group, fields_by_limit in _LIMITS.items()
        if TYPES[model_type] != f"keep{group}"
        for limit, fields in fields_by_limit.items()
        for field in fields.split()
    }
    config = transformers.CONFIG_MAPPING[model_type]()
    _limit(config, limits)
    expected = class_of(model_type).config_class or object
    if not isinstance(config, expected) and isinstance(config.get_text_config(), expected):
        config = config.get_text_config()
    return config


def class_of(model_type):
    """The class that an `AutoModel` has for the type, or None."""
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS.split()]
    tables.append("MODEL_MAPPING_NAMES")
    tables += [n for n in dir(modeling_auto) if n.startswith("MODEL_") and n.endswith("ING_NAMES")]
    for table in tables:
        if found := getattr(modeling_auto, table).get(model_type):
            return getattr(transformers, found if isinstance(found, str) else found[0], None)
    return None


def _limit(config, limits):
    values = vars(config)
    depths = [values.get(f) for f in _LIMITS["depth"][2].split() if f in limits]
    for field, value in dict(values).items():
        if isinstance(value, transformers.PreTrainedConfig):
            _limit(value, limits)
        elif type(value) is int:
            is_token = field.endswith(("_token_id", "_token_index"))
            values[field] = 1 if is_token and value >= 512 else min(value, limits.get(field, value))
        elif _is_per_layer(field, value, depths):  # keep two kinds of layer, if there are two
            second = next((kind for kind in value if kind != value[0]), value[0])
            values[field] = type(value)([value[0], second])
    has_mamba = "mamba" in config.model_type or "mamba_n_heads" in values
    if has_mamba and "hidden_size" in limits and "expand" in values and "num_heads" in values:
        values["head_dim"] = config.hidden_size * config.expand // config.num_heads


def _is_per_layer(field, value, depths):
    is_long = isinstance(value, list | tuple) and len(value) > 2 and len(value) in depths
    return is_long and ("layer" in field or "block" in field)
