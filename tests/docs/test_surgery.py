"""Each edit of the guide to surgery gives the model that it gives eagerly."""

import torch
from transformers import AutoModelForCausalLM

from tests.docs.blocks import scripts_and_files
from tests.support.bits import model_bytes

(EDITS,), _ = scripts_and_files("docs/guides/surgery.md")


def test_merging_pruning_and_upcycling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EDITS, guide := {})
    reopened = AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(reopened("merged").state_dict(), guide["merge"]().state_dict())
    assert model_bytes(reopened("pruned")) == model_bytes(guide["prune"]())
    tokens = torch.arange(16)[None]  # equal experts compute what their one MLP did
    torch.testing.assert_close(reopened("upcycled")(tokens).logits, reopened("chat")(tokens).logits)
