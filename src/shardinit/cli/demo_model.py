"""The small transformer that `shardinit verify` builds by default. It needs only torch."""

import torch
from torch import Tensor, nn

# No common world size divides these, so the shards are uneven.
_VOCABULARY, _WIDTH, _HEADS, _LAYERS, _CONTEXT = 8191, 260, 5, 4, 127


class Transformer(nn.Module):
    """A model with the hard cases of sharded initialisation: a tie, a padding row, a buffer."""

    positions: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        nn.init.trunc_normal_(self.embedding.weight, std=0.02)
        nn.init.zeros_(self.embedding.weight[_VOCABULARY // 2])
        angles = torch.outer(torch.arange(_CONTEXT), torch.logspace(0, -4, _WIDTH // 2))
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], dim=1))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, _HEADS, 4 * _WIDTH, batch_first=True)
            for _ in range(_LAYERS)
        )
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        hidden = self.embedding(tokens) + self.positions[:length]
        for layer in self.layers:
            hidden = layer(hidden, src_mask=mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits
