"""docs/reference/stream.md is enough to get the stream's bits."""

import re
from dataclasses import astuple

import numpy as np
import pytest

from shardinit.stream import Key
from shardinit.stream.philox import words_at
from tests.stream import page
from tests.stream.cases import DEGENERATE, FLOATS, RANDOM, drawn, hard_words


@pytest.mark.parametrize(("seed", "name"), [(0, ""), (-7, "layers.0.weight#1"), (2**70, "größe")])
def test_the_page_gives_the_words(seed, name):
    indices = [0, 1, 2, 3, 4, 2**31, 2**32 + 1, 2**34 - 1, 2**34, 2**63 - 1]
    words = words_at(Key(seed, name).value, np.array(indices, np.uint64))
    assert words.tolist() == [page.word(page.key_of(seed, name), i) for i in indices]


@pytest.mark.parametrize("distribution", RANDOM + DEGENERATE, ids=str)
def test_the_page_gives_the_elements(distribution):
    draw = page.DRAWS[type(distribution).__name__]
    for dtype in FLOATS:
        words = hard_words(24 if dtype == "float32" else 5)
        expected = [draw(word, dtype, *astuple(distribution)) for word in words.tolist()]
        assert drawn(distribution, dtype, words).tolist() == expected


def test_the_pages_known_answers_hold():
    key = page.key_of(1, "vectors")
    word = page.word(key, 0)
    assert re.findall(r"^(?:key|word) +(0x\w+)$", page.TEXT, re.M) == [hex(key), f"{word:#010x}"]
    answers = re.findall(r"^(\w+)\((.*)\) +([-.\d]+)$", page.TEXT, re.M)
    assert len(answers) == 6
    for name, parameters, answer in answers:
        value = page.DRAWS[name](word, "float32", *map(float, parameters.split(",")))
        assert value == np.float32(answer)
