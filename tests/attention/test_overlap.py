"""The operations that write in place refuse tensors that share memory, and take those that only interleave."""

from unittest import mock

import pytest
import torch

from ferrule import FerruleError, attention
from ferrule.op.plan_cache import PlanCache

from .cases import indptr


def rope(q, k, backend="triton"):
    attention.apply_rope_pos_ids_inplace(q, k, torch.arange(len(q)) + 3, backend=backend)


def append(k, v, cache, backend):
    places = torch.zeros(len(k), dtype=torch.int32), torch.arange(len(k), dtype=torch.int32)
    pages = torch.tensor([0]), indptr([1]), torch.tensor([len(k)])
    attention.append_paged_kv_cache(k, v, *places, cache, *pages, backend=backend)


def merge(v, other, backend):
    attention.merge_state_in_place(v, torch.zeros(v.shape[:2]), other, torch.ones(v.shape[:2]), backend=backend)


NEW = torch.ones(3, 2, 16)
# Each takes two tensors of NEW's shape, and writes the first.
CALLS = {
    "q and k": rope,
    "a cache and its new keys": lambda x, y, backend: append(y, NEW, (x[None], NEW[None].clone()), backend),
    "the caches of keys and values": lambda x, y, backend: append(NEW, NEW, (x[None], y[None]), backend),
    "two states": merge,
}


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", CALLS)
def test_overlap_is_refused_before_anything_is_written(name, backend):
    memory = torch.randn(8, 2, 16)
    for _ in range(3):  # so that plans exist for these shapes
        CALLS[name](memory[:3], memory[3:6], backend)
    before = memory.clone()
    for first, second in [(0, 1), (2, 0)]:
        with pytest.raises(FerruleError, match="single memory location"):
            CALLS[name](memory[first : first + 3], memory[second : second + 3], backend)
    assert torch.equal(memory, before)


def test_q_cannot_be_k_but_a_state_merges_with_itself():
    x = torch.randn(3, 2, 16)
    with pytest.raises(FerruleError, match="'k' and 'q'"):
        rope(x, x)
    before, lse = x.clone(), torch.zeros(3, 2)
    attention.merge_state_in_place(x, lse, x, lse, backend="triton")
    torch.testing.assert_close((x, lse), (before, torch.ones(3, 2)))


def test_slices_of_a_fused_qkv_share_a_general_plan():
    def step(tokens, start_of_k=4):
        qkv = torch.randn(tokens, 8, 16)
        q, k = qkv[:, :4], qkv[:, start_of_k : start_of_k + 2]
        expected = attention.apply_rope_pos_ids(q, k, torch.arange(tokens) + 3, backend="torch")
        with mock.patch.object(PlanCache, "miss", autospec=True, side_effect=PlanCache.miss) as missing:
            rope(q, k)
        torch.testing.assert_close((q, k), expected)
        return missing.call_count

    assert [step(tokens) for tokens in (2, 3, 4, 5)][-2:] == [0, 0]
    with pytest.raises(FerruleError, match="single memory location"):
        step(6, start_of_k=3)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_pages_without_slots(backend):
    with pytest.raises(FerruleError, match="no slots"):
        append(NEW, NEW, torch.zeros(1, 2, 0, 2, 16), backend)
