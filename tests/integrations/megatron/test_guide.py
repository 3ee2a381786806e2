"""docs/guides/megatron.md runs, and its Llama computes what transformers' does."""

import contextlib
import io
import re

import torch
import torch.distributed as dist
import transformers

from tests.docs.blocks import scripts_and_files
from tests.integrations.megatron.models import fingerprint

TOKENS = torch.arange(0, 128, 16)[None]


def _logits(model):
    """With no dropout and a given mask, only Megatron's tracker and RoPE cache need CUDA."""
    from megatron.core.tensor_parallel.random import initialize_rng_tracker

    rope = model.rotary_pos_emb
    rope.forward = lambda length, **options: rope.get_emb(length)
    initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)
    if model.post_process:
        dist.recv(hidden := torch.empty(8, 1, 64), dist.get_rank() - 2)
        model.set_input_tensor(hidden)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        output = model.eval()(TOKENS, None, torch.ones(1, 1, 8, 8).triu(1).bool())
    initialize_rng_tracker(force_reset=True)
    if not model.post_process:
        dist.send(output.contiguous(), dist.get_rank() + 2)
    return output


def _run_guide(folder, want):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    (script,), _ = scripts_and_files("docs/guides/megatron.md")
    script = re.sub(r"\ndist\.init_process_group.*", "", script)  # these ranks have met
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(script, names := {})
        output = _logits(model := names["model"])
        if model.post_process:
            torch.testing.assert_close(output, want.chunk(2, -1)[dist.get_rank() - 2])
        again = names["shardinit"].load(model, "gpt")
    assert fingerprint(again) in printed.getvalue()


def test_the_llama_has_the_logits_of_transformers(on_ranks, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, **heads, rms_norm_eps=1e-5)
    llama = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in llama.parameters():
        parameter.normal_(mean=parameter.ndim == 1, std=0.2)
    llama.save_pretrained(tmp_path / "llama")
    on_ranks(_run_guide, tmp_path, llama(TOKENS).logits)
