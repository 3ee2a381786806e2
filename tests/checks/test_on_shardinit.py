"""The checks, turned on shardinit itself."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, zeros

import shardinit
from shardinit import Key, SyncError, Window, audit, deterministic, fingerprint, forbid_syncs, init
from tests.checks.dtypes import OPAQUE
from tests.support.ranks import run_ranks

KEY = Key(0, "weight")
DRAWS = {
    "uniform_": (),
    "normal_": (),
    "trunc_normal_": (),
    "xavier_uniform_": (),
    "xavier_normal_": (),
    "kaiming_uniform_": (),
    "kaiming_normal_": (),
    "orthogonal_": (),
    "sparse_": (0.5,),
}
CONSTANTS = {"constant_": (3.0,), "ones_": (), "zeros_": (), "eye_": (), "dirac_": ()}


def fill_in_every_way(make, window=None):
    """The syncs of each initialiser and row update, on tensors from `make(shape)`."""
    table, kernel = make((8, 6)), make((8, 6, 3))
    rows, values = torch.tensor([5, 0, 7]), torch.ones(3, 6)
    kernel_window = window and Window((*window.global_shape, 3), (*window.offsets, 0))
    calls = {
        "init_rows_": lambda: shardinit.init_rows_(
            table, rows, init.normal_, key=KEY, window=window
        ),
        "index_put_": lambda: shardinit.index_put_(table, rows, values, window=window),
        "accumulate": lambda: shardinit.index_put_(
            table, rows, values, accumulate=True, window=window
        ),
    }
    for name, args in (DRAWS | CONSTANTS).items():
        tensor, place = (kernel, kernel_window) if name == "dirac_" else (table, window)
        for key in (KEY, None):
            calls[name, key] = functools.partial(
                getattr(init, name), tensor, *args, key=key, window=place
            )
    found = {}
    for name, call in calls.items():
        with shardinit.detect_syncs(device="cpu") as syncs:
            call()
        if syncs:
            found[name] = syncs
    return found


@pytest.mark.parametrize("window", [None, Window((20, 6), (4, 0))])
def test_fills_and_row_updates_make_no_sync(window):
    assert fill_in_every_way(torch.zeros, window) == {}
    with forbid_syncs(device="cpu"):
        init.bits_(torch.zeros(9, dtype=torch.int32), key=KEY)


def test_only_the_read_of_the_generator_is_exempt():
    tensor = torch.ones(4)
    with forbid_syncs(device="cpu"):
        init.normal_(tensor)
    with pytest.raises(SyncError, match=r"test_on_shardinit.py"), forbid_syncs(device="cpu"):
        fingerprint(tensor)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 7)
        self.embedding = nn.Embedding(9, 4, padding_idx=2)
        self.rotation = nn.Parameter(nn.init.orthogonal_(torch.empty(6, 6)))
        self.shifted = nn.Parameter(torch.randn(5, 3).mul(2).add(1).bfloat16())
        self.register_buffer("ramp", torch.arange(5.0).cumsum(0))
        self.packed = nn.Module()
        for index, dtype in enumerate(OPAQUE):
            self.packed.register_buffer(
                f"view{index}", torch.arange(8, dtype=torch.uint8).view(dtype)
            )
        for index, dtype in enumerate([torch.bits8, torch.bits16, torch.float4_e2m1fn_x2]):
            self.packed.register_buffer(f"zeros{index}", torch.zeros(3, 2, dtype=dtype))


def test_bits_and_packed_buffers_defer_materialise_and_fingerprint():
    model = shardinit.defer(Packed)
    shardinit.materialize(model, seed=0)
    assert fingerprint(model.packed) == fingerprint(Packed().packed)
    assert audit(model) == []


def fills_of_materialize(mesh=None):
    """The bytes that our mode filled, the fills of torch's own mode, and both fingerprints."""
    models = [shardinit.defer(Packed) for _ in range(2)]
    for model in models if mesh else ():
        fully_shard(model, mesh=mesh)
    with deterministic() as mode:
        shardinit.materialize(models[0], seed=0)
    torch.use_deterministic_algorithms(True)
    try:
        shardinit.materialize(models[1], seed=0)
    finally:
        torch.use_deterministic_algorithms(False)
    return mode.filled_bytes, *map(fingerprint, models)


def test_materialize_pays_no_deterministic_fill():
    model = shardinit.defer(Packed)
    shardinit.materialize(model, seed=0)
    assert fills_of_materialize() == (0, fingerprint(model), fingerprint(model))


def test_materialize_pays_no_fill_of_torchs_own_mode():
    model = shardinit.defer(nn.Linear, 300, 200)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.profiler.profile(record_shapes=True) as profile:
            shardinit.materialize(model, seed=0)
            torch.empty(77, 7)
    finally:
        torch.use_deterministic_algorithms(False)
    filled = [event.input_shapes[0] for event in profile.events() if event.name == "aten::fill_"]
    assert [shape for shape in filled if math.prod(shape) >= 200] == [[77, 7]]


def test_a_model_is_deferred_in_deterministic_mode():
    with deterministic():
        model = shardinit.defer(Packed)
        half_empty = shardinit.defer(lambda: nn.ParameterList([shardinit.empty(3)]))
    shardinit.materialize(model, seed=0)
    assert audit(model) == []
    with pytest.raises(shardinit.UninitializedError):
        shardinit.materialize(half_empty, seed=0)


SMALL = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 1}
ATTENTION = SMALL | {"intermediate_size": 48, "num_attention_heads": 4}
MODELS = {
    "LlamaForCausalLM": ATTENTION,
    "BertForMaskedLM": ATTENTION,
    "MixtralForCausalLM": ATTENTION | {"num_key_value_heads": 2, "num_local_experts": 4},
    "MambaForCausalLM": SMALL,  # Its A_log is one row, repeated.
    "ViTModel": ATTENTION | {"image_size": 32},
}


def audit_sharded_models():
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(dist.get_rank())
    findings = []
    for name, sizes in MODELS.items():
        model_class = getattr(transformers, name)
        for mesh, dtype in ((line, torch.float32), (grid, torch.bfloat16)):
            model = shardinit.defer(model_class, model_class.config_class(**sizes)).to(dtype)
            shardinit.materialize(fully_shard(model, mesh=mesh), seed=0)
            findings += audit(model)
    syncs = fill_in_every_way(lambda shape: zeros(shape, device_mesh=line, placements=[Shard(0)]))
    return findings, syncs, fills_of_materialize(line)


@pytest.fixture(scope="module")
def results():
    return run_ranks(4, audit_sharded_models)


def test_correctly_materialised_models_have_no_findings(results):
    assert [findings for findings, _, _ in results] == [[]] * 4


def test_sharded_fills_and_row_updates_make_no_sync(results):
    assert [syncs for _, syncs, _ in results] == [{}] * 4


def test_sharded_materialize_pays_no_deterministic_fill(results):
    assert [fills for _, _, fills in results] == [fills_of_materialize()] * 4
