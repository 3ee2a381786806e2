"""Things that constructors do. Each function returns a tensor, a dict of them, or a module."""

import copy
import io
import math
import random

import numpy as np
import torch
from torch import distributions as dists
from torch import nn
from torch.nn import init
from torch.nn.utils import parametrizations, parametrize

import shardinit

N = (48, 40)
CONSTRUCTORS = {}


def holding(result):
    """A module with the result as its buffers."""
    if isinstance(result, nn.Module):
        return result
    module = nn.Module()
    for name, tensor in (result if isinstance(result, dict) else {"w": result}).items():
        module.register_buffer(name, tensor.detach())
    return module


def case(function):
    CONSTRUCTORS[function.__name__] = lambda: holding(function())


def _add(**functions):
    for name, function in functions.items():
        function.__name__ = name
        case(function)


def empty(dtype=None):
    return torch.empty(N, dtype=dtype)


_add(
    randn=lambda: torch.randn(N),
    python_loop=lambda: torch.arange(3.0).apply_(math.exp).map_(torch.ones(3), max),
    split_at_a_tensor=lambda: torch.arange(6).tensor_split(torch.tensor([2]))[1],
    rand=lambda: torch.rand(N),
    like=lambda: torch.randn_like(empty()) + torch.rand_like(empty()),
    randint=lambda: torch.randint(3, 1000, N),
    randint_like=lambda: torch.randint_like(empty(), 1000),
    randperm=lambda: torch.randperm(500),
    random=lambda: empty(torch.int32).random_(5, 900),
    bernoulli=lambda: empty().bernoulli_(0.3) * torch.rand(N),
    bernoulli_of_tensor=lambda: torch.bernoulli(torch.full(N, 0.2)) * torch.rand(N),
    exponential=lambda: empty().exponential_(3.0),
    cauchy=lambda: empty().cauchy_(1.0, 0.5),
    geometric=lambda: empty().geometric_(0.2),
    log_normal=lambda: empty().log_normal_(0.5, 0.3),
    normal_of_tensors=lambda: torch.normal(torch.full(N, 3.0), torch.full(N, 0.1)),
    normal_of_size=lambda: torch.normal(2.0, 0.5, N),
    randn_out=lambda: torch.randn(N, out=torch.empty(0)),
    poisson=lambda: torch.poisson(torch.full(N, 40.0)),
    multinomial=lambda: torch.multinomial(torch.ones(300), 200),
    dropout=lambda: nn.functional.dropout(torch.rand(N), 0.5),
    complex_normal=lambda: torch.randn(N, dtype=torch.complex64),
    with_generator=lambda: nn.ParameterList(
        [torch.randn(N, generator=torch.Generator().manual_seed(torch.initial_seed()))]
    ),
    uniform_distribution=lambda: dists.Uniform(-2.0, 3.0).sample(N),
    normal_distribution=lambda: dists.Normal(torch.rand(40) / 99, torch.rand(40) / 99 + 1).sample(
        [48]
    ),
    beta_distribution=lambda: dists.Beta(2.0, 5.0).sample(N),
    gamma_distribution=lambda: dists.Gamma(2.0, 3.0).sample(N),
    laplace_distribution=lambda: dists.Laplace(0.0, 2.0).sample(N),
    categorical_distribution=lambda: dists.Categorical(torch.arange(1.0, 200)).sample(N),
    multivariate_distribution=lambda: dists.MultivariateNormal(torch.zeros(9), torch.eye(9)).sample(
        [99]
    ),
    trunc_normal=lambda: init.trunc_normal_(empty(), 0.5, 1.0, -0.2, 2.0),
    orthogonal=lambda: init.orthogonal_(empty(), gain=2),
    sparse=lambda: init.sparse_(empty(), 0.25),
    dirac=lambda: init.dirac_(torch.empty(6, 4, 3, 3), groups=2),
    eye=lambda: init.eye_(empty()),
    our_orthogonal=lambda: shardinit.init.orthogonal_(empty()),
    our_sparse=lambda: shardinit.init.sparse_(empty(), 0.25),
    our_eye=lambda: shardinit.init.eye_(empty()),
    our_xavier=lambda: shardinit.init.xavier_normal_(empty()),
    by_hand=lambda: empty().uniform_(-0.9, 0.9).erfinv_().mul_(0.3).add_(1).clamp_(0.7, 1.2),
    broadcast=lambda: torch.randn(N) * torch.linspace(1, 2, 40) + torch.arange(48)[:, None],
    reduction=lambda: (w := torch.randn(N)) / w.norm(dim=1, keepdim=True),
    product=lambda: torch.randn(48, 300) @ torch.randn(300, 40),
    several_results=lambda: dict(zip("ab", torch.rand(N).sort(), strict=True)),
    cat=lambda: torch.cat(
        [torch.zeros(48, 3), torch.empty(0), torch.randn(N), torch.arange(48)[:, None]], -1
    ),
    stack=lambda: torch.stack([torch.ones(N), torch.rand(N)], -1),
    repeat=lambda: torch.arange(12.0).view(3, 4).repeat(2, 3, 2),
    triangles=lambda: {"a": torch.rand(2, *N).tril(-3), "b": torch.ones(N, dtype=bool).triu_(2)},
    diagonal=lambda: torch.randn(N).fill_diagonal_(7),
    expanded=lambda: torch.arange(7).expand(5, 7),
    rotary=lambda: 1.0 / 500000.0 ** (torch.arange(0, 54, 2).float() / 54),
    table_in_bf16=lambda: (torch.arange(999, dtype=torch.bfloat16) * 0.37).sin() + 1,
    item=lambda: torch.full((3,), torch.linspace(0, 0.1, 4)[2].item()),
    tolist=lambda: torch.tensor([x * 2 for x in torch.linspace(0, 1, 5).tolist()]),
    iteration=lambda: torch.tensor([x for x in torch.linspace(0, 1, 5) if x > 0.3]),
    tensor_as_size=lambda: torch.ones(torch.tensor([2, 3]).sum()),
    formatted=lambda: torch.tensor(float(f"{torch.ones(3).sum() / 7:.3f}")),
    constant_part=lambda: torch.full((2,), torch.cat([torch.rand(3), torch.ones(1)])[3].item()),
    nonzero=lambda: (torch.arange(30) % 3 == 0).nonzero(),
    mask_read=lambda: (x := torch.arange(30))[x > 11].unique(),
    repeat_interleave=lambda: torch.arange(3).repeat_interleave(torch.tensor([1, 4, 2])),
    list_index=lambda: torch.arange(60).view(6, 10)[[4, 1], 2:][:, np.array([0, 3])],
    literals=lambda: {
        "a": torch.Tensor([1.5, 2]),
        "b": torch.LongTensor([[3]]),
        "c": torch.ones(1).new_tensor([4, 5]),
        "d": torch.ones(1).new([6, 7]),
        "e": torch.as_tensor(np.arange(4.0)),
        "f": torch.tensor([8.0], device=torch.ones(1).device),
        "g": torch.Tensor(2, 3).fill_(2),
        "h": torch.frombuffer(bytearray(b"abcd"), dtype=torch.uint8) + 1,
    },
    python_generator=lambda: torch.full((3,), random.random()),
    numpy_generator=lambda: torch.from_numpy(np.random.randn(*N)).float(),
    numpy_of_tensor=lambda: torch.tensor(
        np.cumsum(torch.arange(5).numpy()) + np.asarray(torch.ones(5))
    ),
    drawn_over_numpy=lambda: torch.from_numpy(np.zeros(N)).normal_(),
    reinterpreted=lambda: torch.arange(16, dtype=torch.uint8).view(torch.int32) + 1,
    complex_views=lambda: torch.view_as_real(
        torch.polar(torch.ones(9), torch.arange(9.0)).conj() * 2
    ),
    negative_zero=lambda: torch.full((3,), -0.0),
    scalars=lambda: {"a": torch.tensor(2.0).log(), "b": torch.rand(()) * 3, "c": torch.ones(())},
    no_elements=lambda: torch.randn(0, 4) * 2,
    scalar_of_wider_dtype=lambda: torch.rand(N) * torch.tensor(3.0, dtype=torch.float64),
    sparse_tensor=lambda: torch.eye(4).to_sparse().to_dense(),
    weight_norm=lambda: nn.utils.weight_norm(nn.Linear(40, 48)),
    spectral_norm=lambda: nn.utils.spectral_norm(nn.Linear(40, 48)),
    parametrized_weight_norm=lambda: parametrizations.weight_norm(nn.Conv1d(9, 48, 3), dim=2),
    parametrized_spectral_norm=lambda: parametrizations.spectral_norm(nn.Linear(40, 48)),
    parametrized_orthogonal=lambda: parametrizations.orthogonal(nn.Linear(40, 48)),
    cast_module=lambda: nn.Sequential(nn.Linear(40, 48), nn.BatchNorm1d(48)).to(
        "cpu", torch.float16
    ),
    skipped_init=lambda: nn.utils.skip_init(nn.Linear, 40, 48).apply(nn.Linear.reset_parameters),
    transformer=lambda: nn.Transformer(16, 2, 2, 2, 32, batch_first=True),
)


@case
def slices():
    w = torch.randn(N)
    w[3] = 0
    w[10:20, 5:9] = 1
    w[::5, 1::2] = 2
    w.t()[7, 30:] = torch.arange(18)
    w.view(-1)[100:333] = 3
    return w


@case
def fused_qkv():
    w = empty()
    for part, std in zip(w.split([20, 14, 14]), (1, 0.1, 10), strict=True):
        part.normal_(0, std)
    return dict(zip("qkv", w.split([20, 14, 14]), strict=True))


@case
def scaled_before_it_is_complete():
    w = empty()
    w[:5].normal_()
    w.mul_(2)
    w[5:] = 1
    return w


@case
def index_writes():
    w = torch.randn(N)
    w[[1, 5, -1]] = 0
    w[:, torch.tensor([8, 6, 7])] = torch.arange(3.0)
    w[torch.arange(4), torch.arange(4) * 2] = 9
    w.index_fill_(0, torch.tensor([20, 22]), 4)
    w.index_copy_(1, torch.tensor([30]), torch.ones(48, 1))
    w[torch.arange(48) > 44] = 5
    w.scatter_(1, torch.tensor([[39], [38]]), 6.0)
    return w


@case
def filled_by_index():
    w = empty()
    w[:, torch.arange(0, 40, 2)] = torch.rand(48, 20)
    w[:, torch.arange(1, 40, 2)] = 1
    return w


@case
def filled_by_scattered_indices():
    w, order = torch.empty(2000), torch.tensor(random.sample(range(2000), 2000))
    w[order[:1200]] = torch.rand(1200)
    w.scatter_(0, order[1200:], 1.0)
    return w


@case
def filled_by_masks():
    w, mask = empty(), torch.arange(48 * 40).view(N) % 7 < 3
    w[mask] = 1
    return w.masked_fill_(~mask, 2)


@case
def random_mask():
    w = torch.randn(N)
    w[w > 1] = 1
    return w


@case
def data_assignment():
    layer = nn.Linear(40, 48)
    layer.weight.data = torch.rand(N) + 4
    layer.bias.data.copy_(torch.randn(48, dtype=torch.float64)).mul_(3)
    return layer


@case
def through_a_move():
    w = torch.ones(4)
    w.to("cpu").cpu().to(torch.float32).type(torch.FloatTensor).to(torch.ones(1)).mul_(2)
    return w


@case
def numpy_array_changes():
    array = np.ones(4, np.float32)
    alias = torch.from_numpy(array)
    early = alias * 2
    array[:2] = 5
    alias[3] = 7
    shared = torch.zeros(3)
    shared.numpy()[1] = array[3]
    return {"alias": alias, "early": early, "shared": shared}


@case
def grown():
    w = torch.ones(3).resize_(5)
    w[3:] = 2
    return w


@case
def attributes():
    module = nn.Linear(40, 48)
    module.scale = torch.rand(N)
    module.table = torch.arange(4.0).cos()
    return module


@case
def own_parametrization():
    class Positive(nn.Module):
        def forward(self, x):
            return x.exp()

        def right_inverse(self, x):
            return x.abs().log()

    return parametrize.register_parametrization(nn.Linear(40, 48), "weight", Positive())


@case
def loaded_state():
    file = io.BytesIO()
    torch.save(_SAVED, file)
    layer = nn.Linear(3, 2)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return layer


_SAVED = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)}
_GIVEN = nn.BatchNorm1d(3)


@case
def copy_of_a_real_module():
    return nn.Sequential(copy.deepcopy(_GIVEN), nn.Embedding.from_pretrained(_SAVED["weight"] * 2))


@case
def probed_with_a_forward_pass():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.Conv2d(2, 4, 3), nn.Flatten(), nn.LazyLinear(40))
    model(torch.arange(200.0).view(4, 2, 5, 5))
    return model


@case
def other_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return {"a": torch.arange(9) / 7, "b": torch.linspace(0, math.pi, 9), "c": torch.randn(N)}
    finally:
        torch.set_default_dtype(torch.float32)


@case
def in_inference_mode():
    with torch.inference_mode():
        w = torch.rand(N).reshape(-1).to(torch.float32).contiguous().square()
    return w.clone()
