"""`defer(from_pretrained)` on two ranks, against `from_pretrained`, for each transformers type.

Each line of `not_opened.txt` has a type that is not compared, and why.
"""

import functools
import shutil

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from tests.support.ranks import run_ranks
from tests.zoo.models import TYPES, class_of, constructor, small_config, table
from tests.zoo.one_process import assert_as_in_one_process, assert_none_failed, failures, on_rank_0

NOT_OPENED = table("not_opened.txt")
OPENED = [model_type for model_type in TYPES if model_type not in NOT_OPENED]
BATCH = 32
# Between them: fused experts, renamed towers, weight norm, batch norm, and tables never saved.
SAMPLE = ["deepseek_v3", "gemma3", "mamba2", "marian", "qwen3_vl_moe", "wav2vec2"]


@functools.cache
def noise():
    return torch.randn(2**20, generator=torch.Generator().manual_seed(0))


def filled_with_noise(build):
    """Fill each tensor with its own stretch of noise, which costs less than initialising it."""
    with torch.device("meta"):
        model = build()
    model.to_empty(device="cpu")
    if isinstance(model, transformers.PreTrainedModel):
        model.tie_weights()
    for number, tensor in enumerate(model.state_dict().values()):
        for part in tensor.view(-1).split(2**19 - 1):
            part.copy_(noise()[number * 97 % 2**19 :][: len(part)])
    return model


def save(model_type, folder):
    model = filled_with_noise(constructor(model_type))
    try:
        model.save_pretrained(folder)
    except StrictDataclassError:  # the shrunk sizes do not fit each other: write them unchecked
        model.config.to_json_file(folder / "config.json")
        state = revert_weight_conversion(model, model.state_dict())
        copies = {key: tensor.contiguous().clone() for key, tensor in state.items()}
        save_file(copies, folder / "model.safetensors", {"format": "pt"})


def check(model_type, root):
    transformers.logging.disable_progress_bar()
    # The config is passed, as not every shrunk one reads back as it was written.
    folder, config = root / model_type, small_config(model_type)
    on_rank_0(save, model_type, folder)
    try:
        assert_as_in_one_process(
            lambda: class_of(model_type).from_pretrained(folder, config=config)
        )
    finally:
        on_rank_0(shutil.rmtree, folder)


def test_a_varied_sample_opens_alike(tmp_path):
    assert_none_failed(run_ranks(2, failures, check, SAMPLE, tmp_path))


@pytest.mark.sweep
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("start", range(0, len(OPENED), BATCH), ids=OPENED[::BATCH])
def test_every_type_opens_alike(start, tmp_path):
    types = OPENED[start : start + BATCH]
    assert_none_failed(run_ranks(2, failures, check, types, tmp_path, timeout=1800))
