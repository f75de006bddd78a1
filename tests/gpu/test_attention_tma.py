"""Hopper's attention over pages that TMA copies. Every slot that no request uses holds NaN."""

import math

import pytest
import torch

import ferrule
from ferrule import attention
from tests.attention import block_tables
from tests.attention.block_tables import Tabled
from tests.attention.cases import BRAIN, HALF, Batch, Case, check

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_config")]

# The keys end before, at and after the edges of a box and of a block. The longest request is split.
LENGTHS = ((300, 300), (0, 9), (1, 0), (130, 50), (64, 64), (9, 127), (128, 128), (70, 129), (5, 192), (70, 9001))
MIXED = Case("paged", LENGTHS, (8, 2), (128, 128), 64, dtype=BRAIN, mask="causal")
CASES = {
    "NHD": [MIXED, MIXED.but(layout="HND"), MIXED.but(heads=(4, 1))],
    "pages of 192": [MIXED.but(page=192, layout="HND"), MIXED.but(page=192)],
    "heads of 64": [MIXED.but(dims=(64, 64), dtype=HALF, mask="none", page=128, layout="HND")],
    "heads of 256": [MIXED.but(dims=(256, 256))],
    "a window": [MIXED.but(window=333)],
}


@pytest.fixture(autouse=True)
def needs_hopper():
    if "hopper" not in attention.backend_choice.choose.supported():
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("name", CASES)
def test_a_wrapper(name):
    for case in CASES[name]:
        check(case, "hopper", "cuda")
        check(case.but(form="joined", split=3), "hopper", "cuda")


@pytest.mark.parametrize("name", ["NHD", "heads of 64", "a window"])
def test_a_block_table(name):
    for case in CASES[name]:
        block_tables.check(case, "hopper", "cuda")


def test_a_shared_prefix():
    block_tables.sharing_a_prefix(MIXED.but(lengths=((300, 300), (1, 0), (70, 3000))), 1024, "hopper", "cuda")


def test_warm_calls_follow_the_cache_to_other_addresses_and_sizes():
    for seed in range(5):
        batch = Tabled(MIXED.but(seed=seed), "cuda", pages=200 + 90 * seed)
        for _ in range(2):
            batch.require(*batch.attend(backend="hopper"))


def _with_strides(x, strides):
    size = sum((length - 1) * stride for length, stride in zip(x.shape, strides, strict=True)) + 1
    return x.new_full((size,), math.nan).as_strided(x.shape, strides).copy_(x)


def test_a_requests_bits_depend_on_neither_the_batch_nor_the_producer():
    batch = Tabled(MIXED.but(lengths=LENGTHS[::-1]), "cuda")
    q, k, v, table, kv_lens, q_indptr = batch.tensors
    gathered = [_with_strides(x, (x.stride(0) + 8, *x.stride()[1:])) for x in (k, v)]  # No page starts a row.
    with ferrule.settings(batch_invariant=True):
        together = attention.paged(*batch.tensors, backend="hopper")
        alone = attention.paged(q[:70], k, v, table[:1], kv_lens[:1], q_indptr[:2], backend="hopper")
        assert torch.equal(together[:70], alone)
        assert torch.equal(together, attention.paged(q, *gathered, table, kv_lens, q_indptr, backend="hopper"))


def test_pages_beyond_32_bit_offsets():
    batch = Batch(MIXED.but(lengths=((300, 300), (70, 129))), "cuda", pages=10)
    q, caches = batch.operands()
    far = torch.empty(10, 2**28, dtype=BRAIN, device="cuda")[:, : 2 * caches[0][0].numel()]
    cache = far.unflatten(1, (2, *caches[0].shape[1:])).copy_(torch.stack(caches, 1))
    batch.require(*batch.plan(batch.wrapper(backend="hopper")).run(q, cache, return_lse=True))
