"""Each kind of peft adapter on a saved base, new and opened again, on two ranks."""

import warnings

import pytest
import torch
import transformers

import shardinit
from shardinit.integrations.loaders import files
from tests.support.needs import needs
from tests.support.ranks import run_ranks
from tests.zoo.one_process import (
    assert_as_in_one_process,
    assert_none_failed,
    failures,
    on_rank_0,
    perturbed,
)

pytestmark = pytest.mark.integration
peft = needs("peft")

from tests.zoo.adapters import LORA_VARIANTS, TYPES, adapted, base, save_base  # noqa: E402

TOLERANCE = 1e-5  # a norm that is summed in blocks may round otherwise
SAMPLE = ["FOURIERFT", "IA3", "PROMPT_TUNING", "LORA:dora", "LORA:modules_to_save", "LORA:pissa"]
TOKENS = torch.tensor([[1, 17, 42, 5, 9, 33, 2]])


def save_trained(case, folder):
    torch.manual_seed(5)
    perturbed(adapted(case, folder)).save_pretrained(folder / case)


def logits(model, case):
    extra = {
        "CPT": {"input_type_mask": torch.ones_like(TOKENS)},
        "MULTITASK_PROMPT_TUNING": {"task_ids": torch.tensor([0])},
        "POLY": {"task_ids": torch.tensor([0])},
    }
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **extra.get(case, {})).logits


def check(case, folder):
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    files.SMALL_FILE_BYTES = 0  # in this rank alone: a real adapter is not read at once
    assert_as_in_one_process(lambda: adapted(case, folder), TOLERANCE)

    def opened():
        return peft.PeftModel.from_pretrained(base(folder), folder / case)

    on_rank_0(save_trained, case, folder)
    assert_as_in_one_process(opened, TOLERANCE)
    if "pissa_niter" in case:  # peft changes the base by a new random SVD each time it opens
        return
    # The logits also depend on tables that are in no state dict.
    shardinit.materialize(model := shardinit.defer(opened), seed=0)
    torch.testing.assert_close(logits(model, case), logits(opened(), case), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(SAMPLE, id="sample"),
        pytest.param(TYPES, id="types", marks=pytest.mark.sweep),
        pytest.param(LORA_VARIANTS, id="lora", marks=pytest.mark.sweep),
    ],
)
def test_an_adapter_is_as_in_one_process_when_new_and_when_opened_again(cases, tmp_path):
    save_base(tmp_path)
    assert_none_failed(run_ranks(2, failures, check, cases, tmp_path, timeout=600))
