"""The default units are stacks of blocks, and nothing that ranks may call differently."""

import ast
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import FSDPModule

import shardinit
from shardinit import ShardConfig
from shardinit.parallel import select
from tests.parallel.models import Block
from tests.support.ranks import fake_rank


def two():
    return nn.ModuleList([Block(), Block()])


def keyed(*keys, entry=Block):
    return nn.ModuleDict({key: entry() for key in keys})


def tower():
    return nn.Sequential(Block(), Block())


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


class Picking(Holder):
    def forward(self, x, task):
        return self.finish(x, task)

    def finish(self, x, task):
        return self.parts[task](x)


class Counting(Holder):
    def forward(self, x):
        for index in range(len(self.parts)):
            x = self.step(x, index)
        return x

    def step(self, x, index):
        return self.parts[index](x)


class Branching(Holder):
    def forward(self, x, image=None):
        if image is not None:
            x = x + self.image_tower(image)
        return self.text_tower(x)


class Returning(Holder):
    def forward(self, x, task):
        x = x.to(self.tower_b.device)
        if task == "a":
            return self.tower_a(x)
        return self.tower_b(x)


def default_units(model):
    return list(select(model, ShardConfig()).blocks)


CASES = {
    "heads by name": (lambda: Holder(body=two(), out=keyed("a", "b")), ["body.0", "body.1"]),
    "towers by name": (lambda: Holder(parts=keyed("a", "b", entry=tower)), []),
    "lists by name": (lambda: Holder(parts=keyed("a", "b", entry=two)), []),
    "a list of heads": (lambda: Holder(task_heads=two()), []),
    "numbered towers": (lambda: Holder(towers=keyed("0", "1", entry=tower)), []),
    "picked by index": (lambda: Picking(parts=two()), []),
    "picked from a sequence": (lambda: Picking(parts=tower()), []),
    "indexed in a loop": (lambda: Counting(parts=two()), ["parts.0", "parts.1"]),
    "numbered layers": (lambda: Holder(layers=keyed("4", "5")), ["layers.4", "layers.5"]),
    "named layers": (lambda: keyed("layer_0", "layer_1"), ["layer_0", "layer_1"]),
    "nanoGPT": (
        lambda: nn.ModuleDict({"wte": nn.Embedding(2, 2), "h": two(), "ln": nn.LayerNorm(2)}),
        ["h.0", "h.1"],
    ),
    "after a return": (lambda: Returning(tower_a=tower(), tower_b=tower()), []),
    "under a condition": (
        lambda: Branching(image_tower=tower(), text_tower=tower()),
        ["text_tower.0", "text_tower.1"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_default_units(name):
    build, expected = CASES[name]
    assert default_units(build()) == expected


def test_a_vision_tower_is_sharded_by_block_only_where_every_batch_calls_it():
    one = {"num_hidden_layers": 1}
    with torch.device("meta"):
        clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=one, vision_config=one))
        config = transformers.LlavaConfig(text_config=dict(one), vision_config=dict(one))
        llava = transformers.LlavaForConditionalGeneration(config)
    assert default_units(clip) == ["text_model.encoder.layers.0", "vision_model.encoder.layers.0"]
    assert default_units(llava) == ["model.language_model.layers.0"]


def test_a_large_tower_in_the_root_warns_and_the_advice_shards_it():
    def build(width):
        wide = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        return Branching(image_tower=wide, text_tower=tower())

    with fake_rank(0, 2), warnings.catch_warnings(action="error", category=UserWarning):
        shardinit.shard(shardinit.defer(build, 8))
        with pytest.warns(UserWarning, match="536,903,680 parameters at once") as caught:
            shardinit.shard(shardinit.defer(build, 2**14))
        assert caught[0].filename == __file__
        advice = ast.literal_eval(str(caught[0].message).partition("sub_modules_to_wrap: ")[2][:-1])
        model = shardinit.shard(shardinit.defer(build, 2**14), {"sub_modules_to_wrap": advice})
    units = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
    assert units == ["", "image_tower.0", "image_tower.2", "text_tower.0", "text_tower.1"]
