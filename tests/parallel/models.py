"""Small models with the features that sharding must survive. Each forward returns its loss."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
import transformers
from torch import nn

VOCAB, WIDTH = 31, 8


class Block(nn.Module):
    def __init__(self, experts=None):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 5)  # 5 rows on 4 ranks
        self.down = nn.Linear(5, WIDTH)
        self.gate = nn.Linear(WIDTH, 4 if experts else 2)  # 2 rows on 4 ranks
        self.experts = experts() if experts else None

    def forward(self, x, *, extra=()):
        h = self.norm(x) + sum(extra)
        scores = self.gate(h).softmax(-1)
        x = x + self.down(self.up(h).tanh()) * scores[..., :1]
        if self.experts is None:
            return x
        weights, index = scores.flatten(0, 1).topk(2)
        return x + self.experts(h.flatten(0, 1), self.route(index), weights).view_as(x)

    def route(self, index):
        return index


class Toy(nn.Module):
    def __init__(self, experts=None, block=Block, depth=3):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=17)
        self.side = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.LayerNorm(WIDTH))
        self.layers = nn.ModuleList(block(experts) for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens)
        extra = self.encode(x, tokens)
        for layer in self.layers:
            x = layer(x, extra=extra)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.roll(1, 1).flatten())

    def encode(self, x, tokens):
        return (self.side(x) * self.side[0].bias,)  # reads a parameter without calling its module


class Sometimes(Toy):
    """Only batches with a row that starts with token 0 use `side`, as images use a vision tower."""

    def __init__(self):
        super().__init__()
        self.side.append(nn.Identity())
        self.side[-1].never_used = nn.Parameter(torch.ones(3))

    def encode(self, x, tokens):
        chosen = tokens[:, :1, None] == 0
        return (self.side(x) * chosen,) if chosen.any() else ()


class OddBlock(Block):
    def __init__(self, experts):
        super().__init__(experts)
        self.scale = nn.Parameter(torch.rand(()) + 0.5)
        self.decay = nn.Parameter(torch.rand(WIDTH, dtype=torch.float64))

    def forward(self, x, *, extra=()):
        return super().forward(x, extra=extra) * self.scale * self.decay.to(x.dtype)


def odd():
    """Scalars, and parameters of a second dtype."""
    return Toy(block=OddBlock)


def strided():
    model = Toy()
    model.layers[1].up.weight = nn.Parameter(torch.randn(WIDTH, 5).t())
    return model


def tied():
    model = Toy()
    model.head.weight = model.embed.weight
    model.layers[2].up.weight = model.layers[0].up.weight
    model.layers[1].norm = model.layers[0].norm
    return model


def frozen(*names):
    model = Toy()
    for name in names:
        model.get_submodule(name).requires_grad_(False)
    return model


class Stacked(nn.Module):
    def __init__(self, inner=6, count=4):
        super().__init__()
        self.num_experts = count
        self.up = nn.Parameter(torch.randn(count, inner, WIDTH) * 0.3)
        self.down = nn.Parameter(torch.randn(count, WIDTH, inner) * 0.3)
        self.bias = nn.Parameter(torch.randn(count, inner))

    def forward(self, hidden_states, top_k_index, top_k_weights):
        up = self.up.view(self.num_experts, -1, WIDTH)[top_k_index]
        down = self.down.view(self.num_experts, WIDTH, -1)[top_k_index]
        bias = self.bias.view(self.num_experts, -1)[top_k_index]
        h = (torch.einsum("tkiw,tw->tki", up, hidden_states) + bias).tanh()
        return torch.einsum("tkwi,tki,tk->tw", down, h, top_k_weights.to(h.dtype))


class Flattened(Stacked):
    def __init__(self):
        super().__init__()
        for name in ("up", "down", "bias"):
            setattr(self, name, nn.Parameter(getattr(self, name).detach().flatten(0, 1)))


class Undivided(Stacked):
    """With 6 experts on 2 ranks, neither local dim of `bias` splits evenly in two."""

    def __init__(self):
        super().__init__(inner=3, count=6)


class Normed(Stacked):
    """The experts share a norm and a scalar, and one of their weights is frozen."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.down.requires_grad_(False)

    def forward(self, hidden_states, top_k_index, top_k_weights):
        return super().forward(self.norm(hidden_states), top_k_index, top_k_weights) * self.scale


def _gathering_forward(experts, group, hidden_states, index, weights):
    """Expert parallelism by other collectives than the dispatcher's: every rank sees all tokens."""
    assert type(experts.up) is torch.Tensor
    count, rank, size = len(experts.up), dist.get_rank(group), dist.get_world_size(group)
    assert count * size == experts.num_experts

    def gathered(tensor):
        parts = [tensor if i == rank else tensor * 0 for i in range(size)]
        return collectives.all_reduce(torch.cat(parts), group=group)

    hidden_states, index, weights = map(gathered, (hidden_states, index, weights))
    weights = weights * (index // count == rank)
    index = index % count
    h = (
        torch.einsum("tkiw,tw->tki", experts.up[index], hidden_states) + experts.bias[index]
    ).tanh()
    output = torch.einsum("tkwi,tki,tk->tw", experts.down[index], h, weights)
    return collectives.all_reduce(output, group=group).chunk(size)[rank]


class OwnStatic(Stacked):
    @staticmethod
    def ep_forward(ep_group, self, hidden_states, index, weights):
        self.calls = getattr(self, "calls", 0) + 1
        return _gathering_forward(self, ep_group, hidden_states, index, weights)


class OwnMethod(Stacked):
    def ep_forward(self, hidden_states, index, weights, ep_group=None):
        self.calls = getattr(self, "calls", 0) + 1
        return _gathering_forward(self, ep_group, hidden_states, index, weights)


class OwnGroupFirst(Stacked):
    def ep_forward(self, ep_group, hidden_states, index, weights):
        self.calls = getattr(self, "calls", 0) + 1
        return _gathering_forward(self, ep_group, hidden_states, index, weights)


class Starving(Block):
    def route(self, index):
        return index * 0  # only the first rank receives tokens


class Fixed(Block):
    def route(self, index):  # rounding cannot change these choices
        return index * 0 + torch.tensor([1, 2])


class Choosy(Block):
    """Few tokens go to the experts, and on some ranks none."""

    def forward(self, x, *, extra=()):
        h = (self.norm(x) + sum(extra)).flatten(0, 1)
        chosen = (h[:, 0] > 1.5).nonzero()[:, 0]
        self.sent = [*getattr(self, "sent", []), len(chosen)]
        weights, index = self.gate(h[chosen]).softmax(-1).topk(2)
        h = h.index_add(0, chosen, self.experts(h[chosen], index, weights))
        return x + self.down(self.up(h.view_as(x)).tanh())


class Precise(Toy):
    def encode(self, x, tokens):
        return (self.side(x.float()),)


class Causal(nn.Module):
    """An unedited transformers model, with its key-value cache left on."""

    def __init__(self, model_type, **overrides):
        super().__init__()
        sizes = {
            "vocab_size": VOCAB,
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "initializer_range": 0.2,
        }
        config = transformers.AutoConfig.for_model(model_type, **sizes | overrides)
        self.lm = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, tokens):
        return self.lm(tokens, labels=tokens).loss


def llama():
    return Causal("llama", tie_word_embeddings=True)


def mixtral(**overrides):
    return Causal("mixtral", num_local_experts=8, **overrides)


def starving_mixtral():
    model = mixtral()
    for layer in model.lm.model.layers:  # only the first of 4 ranks holds experts 0 and 1
        layer.mlp.gate.register_forward_hook(lambda _, __, out: (*out[:2], out[2] % 2))
    return model


def qwen3_moe():
    return Causal("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
