"""Any optimiser goes on with the bits of one that never stopped, or the resume is refused."""

import pytest
import torch
from torch import nn

import shardinit
from shardinit.training import load_state, save_state
from tests.training.runs import assert_resumes_exactly, batch, job, state_of

CLASSES = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    if kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]
OPTIONS = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}, "Adam": {"fused": True}}


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_each_of_torchs_optimisers_resumes(tmp_path, kind):
    def make(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        return kind(matrices, lr=0.01, **OPTIONS.get(kind.__name__, {}))

    assert assert_resumes_exactly(tmp_path, 2, 3, make=make)["moments"]


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.SGD])
def test_sparse_gradients_resume(tmp_path, kind):
    assert_resumes_exactly(
        tmp_path,
        build=lambda: nn.Embedding(11, 3, sparse=True),
        make=lambda model: kind(model.parameters(), 0.1, **OPTIONS.get(kind.__name__, {})),
        loss=lambda model: model(batch()).sin().sum(),
    )


def test_float32_state_of_a_bfloat16_parameter_is_not_rounded(tmp_path):
    state = assert_resumes_exactly(
        tmp_path,
        build=lambda: nn.Linear(4, 4, dtype=torch.bfloat16),
        make=lambda model: torch.optim.NAdam(model.parameters()),
        loss=lambda model: model.weight.sin().sum(),
    )
    assert state["moments"]["weight"]["mu_product"][0] == torch.float32


def test_a_thaw_an_added_group_an_empty_one_and_a_tensor_lr_resume(tmp_path):
    def make(model):
        model.body.requires_grad_(False)
        groups = [{"params": []}, {"params": [model.embed.weight, model.body[0].weight]}]
        return torch.optim.AdamW(groups, torch.tensor(0.05))

    def before(model, optimizer, step):
        if step == 1:
            model.body.requires_grad_(True)
            optimizer.add_param_group({"params": model.body[1].parameters(), "lr": 0.3})

    state = assert_resumes_exactly(tmp_path, make=make, before=before)
    assert {"body.0.weight", "body.1.bias"} <= state["moments"].keys()


def test_a_parameter_outside_the_model_keeps_its_value(tmp_path):
    scales = []

    def make(model):
        scales.append(nn.Parameter(torch.ones(())))
        return torch.optim.Adam([*model.parameters(), scales[-1]], 0.1)

    assert_resumes_exactly(tmp_path, make=make, loss=lambda model: model(batch()) * scales[-1])
    assert scales[0] == scales[2] != 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: torch.optim.Adam(m.parameters()), "saved from AdamW, and is now Adam"),
        (lambda m: torch.optim.AdamW(m.body.parameters()), "no longer has embed.weight"),
        (lambda m: torch.optim.AdamW([*m.parameters(), torch.ones(1)]), "did not have #0.7"),
    ],
)
def test_another_optimiser_is_refused_with_a_way_on(tmp_path, make, message):
    _, saved = job(tmp_path, 1)
    with pytest.raises(shardinit.CheckpointError, match=rf"{message}.*skip=\['optimizer'\]"):
        job(tmp_path, 1, make=make)
    _, state = job(tmp_path, 1, make=make, resume={"skip": ["optimizer"]})
    assert (state["model"], state["moments"]) == (saved["model"], {})


def test_several_optimisers_go_by_name_through_a_state_folder_alone(tmp_path):
    def build(order):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        groups = [{"params": [model[0].weight], "lr": 0.5}, {"params": [model[0].bias]}]
        second = torch.optim.SGD(list(model[1].parameters())[::order], 0.1, momentum=0.9)
        return model, {"first": torch.optim.Adam(groups[::order]), "second": second}

    model, optimizers = build(1)
    model(torch.ones(3)).sum().backward()
    for optimizer in optimizers.values():
        optimizer.step()
    save_state(tmp_path, model, optimizers)
    other, restored = build(-1)
    load_state(tmp_path, other, restored)
    for name in optimizers:
        ours, theirs = state_of(other, restored[name]), state_of(model, optimizers[name])
        assert (ours["moments"], ours["options"][::-1]) == (theirs["moments"], theirs["options"])


def test_a_group_that_the_run_added_to_named_parameters_resumes(tmp_path):
    def before(model, optimizer, step):
        if step == 0:
            optimizer.add_param_group({"params": list(model.body.named_parameters("body"))})

    def make(model):
        return torch.optim.AdamW(model.embed.named_parameters("embed"))

    assert_resumes_exactly(tmp_path, 1, 2, make=make, before=before)


def test_another_librarys_class_of_the_same_name_is_refused(tmp_path):
    job(tmp_path, 1)
    other = type("AdamW", (torch.optim.SGD,), {"__module__": "elsewhere.optim"})
    with pytest.raises(shardinit.CheckpointError, match="torch's AdamW, and is now elsewhere's"):
        job(tmp_path, 2, make=lambda model: other(model.parameters()))


def test_groups_may_not_trade_places_under_a_scheduler(tmp_path):
    def make(model, order=1):
        groups = [{"params": model.embed.parameters()}, {"params": model.body.parameters()}]
        return torch.optim.AdamW(groups[::order])

    job(tmp_path, 1, make=make)
    with pytest.raises(shardinit.CheckpointError, match=r"positions \[1, 0\]"):
        job(tmp_path, 2, make=lambda model: make(model, -1))
