import inspect

import pytest
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from tests.support.eager import assert_like_eager

# A value for each required argument, by its name.
ARGUMENTS = {
    32: "in_features out_features in1_features in2_features in_channels out_channels input_size "
    "hidden_size num_features num_channels normalized_shape num_embeddings embedding_dim "
    "embed_dim d_model num_classes",
    2: "kernel_size output_size num_heads nhead num_groups num_layers padding size threshold value "
    "groups upscale_factor downscale_factor norm_type dim",
}
SPECIAL = {
    "AdaptiveLogSoftmaxWithLoss": lambda: nn.AdaptiveLogSoftmaxWithLoss(64, 90, [10, 40]),
    "DataParallel": lambda: nn.DataParallel(nn.Linear(32, 32)),
    "FractionalMaxPool2d": lambda: nn.FractionalMaxPool2d(2, output_size=3),
    "FractionalMaxPool3d": lambda: nn.FractionalMaxPool3d(2, output_size=3),
    "ParameterDict": lambda: nn.ParameterDict({"a": torch.randn(900)}),
    "ParameterList": lambda: nn.ParameterList([torch.rand(900), torch.ones(3)]),
    "RNNBase": lambda: nn.RNNBase("LSTM", 32, 32),
    "RNNCellBase": lambda: nn.RNNCellBase(32, 32, True, 3),
    "Transformer": lambda: nn.Transformer(32, 2, 1, 1, 64, batch_first=True),
    "TransformerDecoder": lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 2, 64), 2),
    "TransformerEncoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64), 2),
    "Unflatten": lambda: nn.Unflatten(0, (2, 2)),
    "RNN": lambda: nn.RNN(32, 32, 2),
    "GRU": lambda: nn.GRU(32, 32, bidirectional=True),
    "LSTM": lambda: nn.LSTM(32, 32, proj_size=16),
}
OPTIONS = {
    "Embedding with padding": lambda: nn.Embedding(32, 32, padding_idx=-2),
    "EmbeddingBag with padding": lambda: nn.EmbeddingBag(32, 32, padding_idx=3),
    "InstanceNorm2d with state": lambda: nn.InstanceNorm2d(8, 1e-5, 0.1, True, True),
    "MultiheadAttention apart": lambda: nn.MultiheadAttention(32, 2, 0, True, True, kdim=16),
    "CrossEntropyLoss with weights": lambda: nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])),
    "Conv2d in channels last": lambda: nn.Conv2d(9, 9, 3).to(memory_format=torch.channels_last),
    "Linear in complex": lambda: nn.Linear(32, 32, dtype=torch.complex64),
}
LAYERS = [
    name
    for name, layer in vars(nn).items()
    if isinstance(layer, type)
    and issubclass(layer, nn.Module)
    and not issubclass(layer, LazyModuleMixin)
]


def constructor(name):
    layer = getattr(nn, name)
    known = {word: value for value, words in ARGUMENTS.items() for word in words.split()}
    required = [
        known[parameter.name]
        for parameter in inspect.signature(layer).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    return lambda: layer(*required)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", [*LAYERS, *OPTIONS])
def test_every_layer_is_like_eager(name):
    assert_like_eager((SPECIAL | OPTIONS).get(name) or constructor(name))
