"""Each kind of peft adapter on a saved base, new and opened again, on two ranks."""

import warnings

import pytest
import torch
import transformers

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


def save_trained(case, folder):
    torch.manual_seed(5)
    perturbed(adapted(case, folder)).save_pretrained(folder / case)


def check(case, folder):
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    files.SMALL_FILE_BYTES = 0  # in this rank alone: a real adapter is not read at once
    case, is_saved = case
    if not is_saved:
        assert_as_in_one_process(lambda: adapted(case, folder), TOLERANCE)
        return
    on_rank_0(save_trained, case, folder)
    assert_as_in_one_process(
        lambda: peft.PeftModel.from_pretrained(base(folder), folder / case), TOLERANCE
    )


def test_every_adapter_is_as_in_one_process_when_new_and_when_opened_again(tmp_path):
    save_base(tmp_path)
    cases = [(case, is_saved) for case in TYPES + LORA_VARIANTS for is_saved in (False, True)]
    assert_none_failed(run_ranks(2, failures, check, cases, tmp_path, timeout=600))
