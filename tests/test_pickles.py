"""What the first release pickled into users' checkpoints still opens."""

import json
import pickle
from pathlib import Path

import pytest

import shardinit
from tests.support.needs import ON_TORCHRECS_TORCH, needs

STORED = json.loads(Path(__file__).with_name("first_release_pickles.json").read_text())


@pytest.mark.parametrize("text", STORED["init_fns"])
def test_an_initialiser(text):
    assert pickle.loads(STORED["init_fns"][text].encode()) == shardinit.create_init_fn(text)


@pytest.mark.integration
@ON_TORCHRECS_TORCH
@pytest.mark.parametrize("text", STORED["filters"])
def test_an_admission_filter(text):
    needs("torchrec")
    expected = shardinit.integrations.torchrec.create_threshold_filter(text)
    assert pickle.loads(STORED["filters"][text].encode()) == expected
