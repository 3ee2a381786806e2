"""docs/guides/megatron.md runs, and its Llama computes what transformers' does."""

import torch
import transformers

from tests.docs.blocks import run_script, scripts_and_files

ON_THE_CPU = "from tests.integrations.megatron.models import without_cuda\nwithout_cuda()\n"
# With no dropout and a given mask, Megatron's forward needs CUDA only for its tracker.
FORWARD = """
from megatron.core.tensor_parallel.random import initialize_rng_tracker

initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)
tokens, hidden = torch.arange(0, 128, 16)[None], torch.empty(8, 1, 64)
if model.post_process:
    dist.recv(hidden, dist.get_rank() - 2)
    model.set_input_tensor(hidden)
with torch.no_grad(), torch.compiler.set_stance("force_eager"):
    output = model.eval()(tokens, None, torch.ones(1, 1, 8, 8).triu(1).bool())
if model.post_process:
    torch.save(output, f"logits{dist.get_rank()}.pt")
else:
    dist.send(output.contiguous(), dist.get_rank() + 2)
dist.barrier()
"""


def test_the_llama_has_the_logits_of_transformers(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, **heads, rms_norm_eps=1e-5)
    llama = transformers.LlamaForCausalLM(config)
    for parameter in llama.parameters():
        torch.nn.init.normal_(parameter, mean=parameter.ndim == 1, std=0.2)
    llama.save_pretrained(tmp_path / "llama")

    ((script,), _) = scripts_and_files("docs/guides/megatron.md")
    printed = run_script(ON_THE_CPU + script + FORWARD, tmp_path, world_size=4)
    prints = [line for line in printed.splitlines() if line.startswith("v1:")]
    assert prints == prints[:1] * 4
    assert any((tmp_path / "gpt").glob("*.safetensors"))
    logits = torch.cat([torch.load(tmp_path / f"logits{rank}.pt") for rank in (2, 3)], dim=-1)
    want = llama(torch.arange(0, 128, 16)[None]).logits
    torch.testing.assert_close(logits, want, rtol=0, atol=1e-4)
