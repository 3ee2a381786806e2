"""The models of the stored folders. They must not change, and use only the first release's API."""

import hashlib

import torch
from torch import nn

SEED = 7


class Net(nn.Module):
    """Has a tie, three kinds of draw, three dtypes, and buffers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4, padding_idx=0)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        nn.init.trunc_normal_(self.layers[1].weight, std=0.5)
        self.register_buffer("scale", torch.empty(4, dtype=torch.bfloat16).uniform_(1, 2))
        self.register_buffer("order", torch.tensor([2, 0, 3, 1]))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden).tanh()[..., self.order] * self.scale
        return self.head(hidden)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 8}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes))


def training_state(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    return {"optimizer": optimizer, "schedule": schedule}


def train(model, state, steps):
    """Return the losses. All ranks have one batch, so that their number does not matter."""
    losses, tokens = [], torch.arange(6)
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(tokens), tokens + 1)
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()
        losses.append(loss.item())
    return losses


def digest(tensors):
    """Return a hash of the names, dtypes, shapes and bytes, which owes nothing to shardinit."""
    found = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        whole = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()
        found.update(f"{name} {whole.dtype} {list(whole.shape)}".encode())
        found.update(whole.reshape(-1).view(torch.uint8).numpy().tobytes())
    return found.hexdigest()


def moments(model, optimizer):
    return {
        f"{name}.{key}": value
        for name, weight in model.named_parameters()
        for key, value in optimizer.state[weight].items()
    }
