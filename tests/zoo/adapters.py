"""A config for each kind of peft adapter, on a small saved Llama."""

import peft
import torch
import transformers

from tests.zoo.one_process import perturbed

WIDTH = 32
_TARGETS = {"target_modules": ["q_proj", "down_proj"]}
_PROMPT = {"num_virtual_tokens": 4, "task_type": "CAUSAL_LM"}

# Options by type, where more is needed than the modules to adapt.
_OPTIONS = {
    "ADALORA": _TARGETS | {"total_step": 10},
    "ADAMSS": _TARGETS | {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 1, "task_type": "CAUSAL_LM"},
    "C3A": _TARGETS | {"block_size": 8},
    "CARTRIDGE": _PROMPT,
    "CPT": {
        "cpt_token_ids": [3, 4, 5, 6],
        "cpt_mask": [1, 1, 1, 1],
        "cpt_tokens_type_mask": [1, 2, 3, 4],
        "task_type": "CAUSAL_LM",
    },
    "FOURIERFT": _TARGETS | {"n_frequency": 64},
    "FROD": _TARGETS | {"progressbar": False},
    "IA3": _TARGETS | {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": _TARGETS | {"r": 8},
    "MULTITASK_PROMPT_TUNING": _PROMPT | {"num_tasks": 2},
    "OFT": _TARGETS | {"oft_block_size": 8},
    "POLY": _TARGETS | {"task_type": "CAUSAL_LM"},
    "PREFIX_TUNING": _PROMPT,
    "PROMPT_TUNING": _PROMPT,
    "P_TUNING": _PROMPT | {"encoder_hidden_size": 16},
    "RANDLORA": _TARGETS | {"r": 8},
    "ROAD": _TARGETS | {"group_size": 8},
    "SHADOW": {"task_type": "CAUSAL_LM"},
    "SHIRA": _TARGETS | {"r": 2, "random_seed": 1},
    "TRAINABLE_TOKENS": {"token_indices": [3, 5]},
    "VBLORA": _TARGETS | {"vector_length": 8, "num_vectors": 16},
    "WAVEFT": _TARGETS | {"n_frequency": 64},
}
_LORA = {
    "dora": {"use_dora": True},
    "dora_embedding": {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "replication": {"layer_replication": [(0, 1), (0, 1)]},
    "tokens": {"trainable_token_indices": [3, 5]},
    **{
        init: {"init_lora_weights": init}
        for init in ("gaussian", "mica", "nora", "olora", "orthogonal", "pissa", "pissa_niter_4")
    },
}
TYPES = [kind.value for kind in peft.PeftType]
LORA_VARIANTS = [f"LORA:{variant}" for variant in _LORA]


def save_base(folder):
    config = transformers.LlamaConfig(
        vocab_size=67,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        use_cache=False,
    )
    torch.manual_seed(0)
    perturbed(transformers.LlamaForCausalLM(config)).save_pretrained(folder / "base")
    perturbed(adapted("LORA", folder)).save_pretrained(folder / "expert")


def base(folder):
    return transformers.LlamaForCausalLM.from_pretrained(folder / "base")


def adapted(case, folder):
    kind, _, variant = case.partition(":")
    options = _OPTIONS.get(kind, _TARGETS) | _LORA.get(variant, {})
    if kind == "XLORA":
        experts = dict.fromkeys("01", str(folder / "expert"))
        options = {"adapters": experts, "hidden_size": WIDTH, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(base(folder), peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**options))
