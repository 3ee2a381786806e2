"""What Triton compiles for real GPUs. Compiling needs no device."""

import re
import sys
from types import SimpleNamespace

import pytest

from benchmarks.gpu_code import TORCH_INSTRUCTIONS, counts_of
from shardinit.stream import Bits, TruncNormal, Uniform
from tests.kernels.cases import Case
from tests.kernels.compiling import TARGETS, compile_for
from tests.support.needs import needs
from tests.support.ranks import run_alone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
triton = needs("triton")

# Triton would specialise on each of these: 1, multiples of 16, and integers of 32 or 64 bits.
VARIED = [
    Case((4096,), (1,), (1,)),
    Case((1,), (1,), (1,), start=1, key=1),
    Case((33, 7), (1, 33), (2**40, 1), start=2**62, key=2**64 - 1, margin=1),
    Case((16, 16), (16, 1), (16, 1), 16, Bits(), "int32", key=16),
    Case((2, 5), (5, 1), (0, 1), 0, Uniform(0, 1), "bfloat16", key=0, row_starts=(5, 2**35)),
    Case((2, 3, 4), (99, 9, 2), (10**6, 10**3, 1), 2**31, TruncNormal(0, 1, 5, 6), "float64"),
]


def _compile(name, cache):
    kernels = compile_for(name, cache, VARIED)
    code = {stage: kernels[0].asm[stage] for stage in kernels[0].asm}
    return SimpleNamespace(code=code, binaries=len(set(map(id, kernels))))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    return {name: run_alone(_compile, name, cache) for name in TARGETS}


def instructions(assembly):
    return set(re.findall(r"^\s+(?:@!?%\w+ )?([a-z][\w.]+)[\s;]", assembly, re.MULTILINE))


@pytest.mark.parametrize(("name", "binary"), [("sm_90", "cubin"), ("gfx942", "hsaco")])
def test_one_binary_serves_every_key_offset_size_and_draw(compiled, name, binary):
    assert compiled[name].code[binary].startswith(b"\x7fELF")
    assert compiled[name].binaries == 1


def test_the_ptx_has_only_exact_arithmetic(compiled):
    used = instructions(compiled["sm_90"].code["ptx"])
    assert "fma.rn.f32" in used
    assert not [name for name in used if re.search(r"\.(approx|ftz|full|sat)\b", name)]
    # Without `.rn`, the assembler may fuse a multiply with an add.
    arithmetic = [name for name in used if re.match(r"(add|sub|mul|mad|fma)\..*f(32|64)", name)]
    assert all(".rn." in name for name in arithmetic)


def test_the_ptx_stores_whole_blocks_and_needs_no_scratch(compiled):
    ptx = compiled["sm_90"].code["ptx"]
    assert "st.global.v4.b32" in instructions(ptx)
    assert ".local" not in ptx


def test_a_contiguous_normal_takes_fewer_instructions_than_torchs(compiled):
    # Philox and the polynomials alone take 35, so a lower count has missed a part.
    counts = counts_of(compiled["sm_90"].code["cubin"])
    assert all(35 < count < TORCH_INSTRUCTIONS for count in counts.values()), counts


def test_the_amd_code_has_only_exact_arithmetic_and_keeps_subnormals(compiled):
    assembly = compiled["gfx942"].code["amdgcn"]
    used = " ".join(instructions(assembly))
    assert re.search(r"v_(pk_)?fmac?_f32", used)
    assert not re.search(r"v_(log|exp|sqrt|rsq|mad|mac)_f|v_fma_mix|pkrtz", used)
    assert re.search(r"float_denorm_mode_32 3\b", assembly)
    assert re.search(r"private_segment_fixed_size 0\b", assembly)
