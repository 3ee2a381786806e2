"""Small models that several test modules share."""

import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

LLAMA_405B = {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def llama(**sizes):
    """By default tiny, tied, with a padding row, and with sizes that split unevenly."""
    tiny = {
        "hidden_size": 32,
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": 101,
        "pad_token_id": 60,
        "tie_word_embeddings": True,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**(sizes or tiny)))


def shard_llama(model, **options):
    for layer in model.model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


class Net(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(layers))
        self.head = nn.Linear(6, 11, bias=False)
        self.register_buffer("steps", torch.arange(4.0) / 3, persistent=False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden)
