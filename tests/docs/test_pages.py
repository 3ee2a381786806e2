"""The code in the guides and reference pages runs, and does what the page says."""

import re

import pytest
import transformers

import shardinit
from tests.checkpoint.hub import need_from_hub
from tests.docs.blocks import ROOT, run_page
from tests.support.needs import needs

# tests/integrations/torchrec runs the TorchRec guide, where that library is installed.
GUIDES = sorted({path.name for path in (ROOT / "docs/guides").glob("*.md")} - {"torchrec.md"})
LIBRARIES = {
    "accelerate.md": "accelerate",
    "fabric.md": "lightning_fabric",
    "trainer.md": "accelerate",
}


@pytest.fixture(scope="module")
def unsharded_fingerprint():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes)
    model = shardinit.defer(transformers.LlamaForCausalLM, config)
    shardinit.materialize(model, seed=0)
    return shardinit.fingerprint(model)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.integration] if name in LIBRARIES else [])
        for name in GUIDES
    ],
)
def test_a_guides_model_trains(name, tmp_path, unsharded_fingerprint):
    if name in LIBRARIES:
        needs(LIBRARIES[name])
    if name == "transformers.md":
        need_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    training, *others = run_page(f"docs/guides/{name}", tmp_path)
    first, second, third = map(float, re.findall(r"loss (\d+\.\d+)\n", training)[-3:])
    assert first > second > third
    if name != "training-loop.md":
        assert training.count(unsharded_fingerprint) == 2
    assert all("score.weight" in printed for printed in others)


def test_the_checkpoint_pages_code_runs(tmp_path):
    assert "2 loaded" in run_page("docs/checkpoints.md", tmp_path)[0]


@pytest.mark.parametrize("page", ["docs/checks.md", "docs/fingerprint.md"])
def test_a_pages_own_assertions_hold(page, tmp_path):
    assert not any(run_page(page, tmp_path))
