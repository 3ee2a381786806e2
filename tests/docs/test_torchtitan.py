"""The fragment of the guide to torchtitan, put into that guide's script where the page says."""

import re

import pytest

import shardinit
from tests.docs.blocks import ROOT, run_script, scripts_and_files
from tests.support.needs import needs

PAGE = "docs/guides/torchtitan.md"
ON_META = 'with torch.device("meta"):\n    model = spec.model.build()\n'
PREAMBLE = """\
from pathlib import Path
import safetensors.torch
from torchtitan.distributed import parallel_dims
parallel_dims.device_type, folder = "cpu", "llama"
"""


@pytest.mark.integration
def test_a_hugging_face_folder_gives_the_weights_that_it_gives_in_one_process(tmp_path):
    needs("torchtitan")
    from tests.integrations.torchtitan.jobs import Job, pretrained, spec_of, write_folder

    write_folder("llama3", 6, tmp_path / "llama")
    eager = pretrained(spec_of(Job("llama3", "folder"), 6), tmp_path / "llama")

    (script,), _ = scripts_and_files(PAGE)
    text = (ROOT / PAGE).read_text()
    (fragment,) = re.findall(r"<!-- fragment -->\n```python\n(.*?)```", text, re.DOTALL)
    assert ON_META in script
    printed = run_script(PREAMBLE + script.replace(ON_META, fragment), tmp_path, world_size=2)
    assert printed.count(shardinit.fingerprint(eager)) == 2
