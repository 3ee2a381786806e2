"""`save`, and then the library's own loader, gives the same tensors for every type of the zoo.

Each line of `not_saved.txt` has a type that its own library cannot save and reopen, and why.
"""

import shutil
import warnings

import pytest
import torch
import transformers

import shardinit
from tests.support.needs import needs
from tests.zoo.models import TYPES, constructor, table
from tests.zoo.one_process import assert_none_failed, failures, perturbed
from tests.zoo.test_from_pretrained import BATCH, filled_with_noise

NOT_SAVED = table("not_saved.txt")

pytestmark = [pytest.mark.sweep, pytest.mark.timeout(1800)]


def assert_same_tensors(opened, model):
    got, want = opened.state_dict(), model.state_dict()
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    assert got.keys() == want.keys()
    differing = [k for k in want if k not in never_saved and not torch.equal(got[k], want[k])]
    assert not differing, differing[:5]


def round_trip(model, folder, reopen, save=shardinit.save):
    try:
        save(model, folder)
        assert_same_tensors(reopen(folder), model)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def check_transformers(model_type, root, save=shardinit.save):
    transformers.logging.disable_progress_bar()
    model = filled_with_noise(constructor(model_type))
    round_trip(model, root / model_type, type(model).from_pretrained, save)


def check_diffusers(name, root, save=shardinit.save):
    from tests.zoo import diffusion

    model = filled_with_noise(diffusion.constructor(diffusion.classes()[name]))
    round_trip(model, root / name, type(model).from_pretrained, save)


def check_peft(case, root, save=shardinit.save):
    """The logits, since some adapters are saved as what they compute."""
    import peft

    from tests.zoo.adapters import adapted, base
    from tests.zoo.test_peft import logits

    warnings.simplefilter("ignore")
    model = adapted(case, root)
    perturbed(torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    save(model, root / case)
    opened = peft.PeftModel.from_pretrained(base(root), root / case)
    got, want = map(peft.get_peft_model_state_dict, (opened, model))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(logits(opened, case), logits(model, case), rtol=1e-4, atol=1e-4)


def by_its_library(model, folder):
    model.save_pretrained(folder)


def assert_reopen_unless_listed(check, cases, root):
    assert_none_failed([failures(check, [c for c in cases if c not in NOT_SAVED], root)])
    listed = [case for case in cases if case in NOT_SAVED]
    assert list(failures(check, listed, root, by_its_library)) == listed, "the list is out of date"


@pytest.mark.parametrize("start", range(0, len(TYPES), BATCH), ids=list(TYPES)[::BATCH])
def test_every_type_of_transformers_reopens(start, tmp_path):
    assert_reopen_unless_listed(check_transformers, list(TYPES)[start : start + BATCH], tmp_path)


@pytest.mark.integration
def test_every_class_of_diffusers_reopens(tmp_path):
    needs("diffusers")
    from tests.zoo.diffusion import LEFT_OUT, classes

    names = [name for name in classes() if name not in LEFT_OUT]
    assert_reopen_unless_listed(check_diffusers, names, tmp_path)


@pytest.mark.integration
def test_every_adapter_of_peft_reopens(tmp_path):
    needs("peft")
    from tests.zoo import adapters

    adapters.save_base(tmp_path)
    assert_reopen_unless_listed(check_peft, adapters.TYPES + adapters.LORA_VARIANTS, tmp_path)
