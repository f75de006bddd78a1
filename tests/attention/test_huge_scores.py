"""Huge scores. The interpreter rounds an FMA once, as a GPU does."""

import pytest

from . import huge
from .cases import BRAIN, SINGLE, Case

BOTH = pytest.mark.parametrize("backend", ["torch", "triton"])
DECODE = Case("decode", ((1, 81),), heads=(2, 1), page=16)
CASES = {
    "whole": DECODE,
    "unequal splits": DECODE.but(split=5, dtype=SINGLE),
    "a window": DECODE.but(kind="paged", lengths=((5, 40),), mask="causal", window=20, split=1, dtype=BRAIN),
    "a cap": DECODE.but(cap=0.7, split=5),
    "MLA": DECODE.but(kind="mla", dims=(32, 16), split=5),
}


@BOTH
@pytest.mark.parametrize("name", CASES)
def test_equal_scores_give_the_mean(name, backend):
    for score in huge.SCORES:
        huge.equal_scores(CASES[name], score, backend)


@BOTH
@pytest.mark.parametrize("score", [1e9, -1e9])
def test_alibis_biases_vanish_in_a_huge_score(score, backend):
    huge.equal_scores(DECODE.but(positions="ALIBI", split=5), score, backend)


@BOTH
@pytest.mark.parametrize("split", [None, 1])
def test_huge_scores_among_ordinary_ones(split, backend):
    huge.mixed_scores(DECODE.but(lengths=((1, 280 if split is None else 70),), split=split or 99), backend)


@BOTH
def test_large_scores_keep_their_differences(backend):
    huge.neighbouring_scores(DECODE.but(split=5), backend)


@BOTH
def test_the_merge_operations(backend):
    for score in huge.SCORES:
        huge.merging(score, backend)
