"""Each edit of the guide to surgery gives the model that it gives eagerly."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.docs.blocks import scripts_and_files
from tests.formats.hub import need_from_hub
from tests.support.bits import model_bytes
from tests.support.needs import needs

(EDITS, ADAPTER_MERGE), _ = scripts_and_files("docs/guides/surgery.md")
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_merging_pruning_and_upcycling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EDITS, guide := {})
    reopened = AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(reopened("merged").state_dict(), guide["merge"]().state_dict())
    assert model_bytes(reopened("pruned")) == model_bytes(guide["prune"]())
    tokens = torch.arange(16)[None]  # equal experts compute what their one MLP did
    torch.testing.assert_close(reopened("upcycled")(tokens).logits, reopened("chat")(tokens).logits)


@pytest.mark.integration
def test_a_merged_adapter_generates_the_text_of_pefts_merge(tmp_path, monkeypatch):
    peft = needs("peft")
    need_from_hub(BASE)
    monkeypatch.chdir(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    prompt = tokenizer("The capital of France is", return_tensors="pt")

    def text_of(model):
        tokens = model.float().eval().generate(**prompt, max_new_tokens=6, do_sample=False)
        return tokenizer.decode(tokens[0])

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    lesson = tokenizer("The capital of France is a small blue teapot.", return_tensors="pt")
    for _ in range(6):
        model(**lesson, labels=lesson.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("my-adapter")

    exec(ADAPTER_MERGE, guide := {})
    ours = AutoModelForCausalLM.from_pretrained("smollm-merged")
    pefts = guide["merge_adapter"]("my-adapter")
    torch.testing.assert_close(ours.state_dict(), pefts.state_dict())
    assert text_of(ours) == text_of(pefts) == text_of(model)
    assert "teapot" in text_of(ours)
