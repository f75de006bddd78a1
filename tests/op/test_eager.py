"""Warm calls of RoPE and sampling, which replay their allocations and launches."""

from unittest import mock

import pytest
import torch

import ferrule
from ferrule import attention, sampling
from ferrule.op.handwritten import Handwritten


def rotate(rows, seed, backend):
    noise = torch.Generator().manual_seed(seed)
    q, k = (torch.randn(rows, heads, 16, generator=noise) for heads in (4, 2))
    return attention.apply_rope_pos_ids(q, k, torch.arange(rows) * seed, backend=backend)


def draw(rows, seed, backend):
    logits = torch.randn(rows, 70, generator=torch.Generator().manual_seed(seed))
    return sampling.sample(logits, 1.0 + seed, 1, 1 - seed / 20, backend=backend)


@pytest.mark.parametrize("call", [rotate, draw])
def test_a_warm_call_skips_the_operator_and_follows_its_arguments(call):
    expected = call(5, 9, "torch"), call(3, 8, "torch")
    for seed in range(3):
        call(3, seed, "triton")
    with mock.patch.object(Handwritten, "run", None):
        torch.testing.assert_close((call(5, 9, "triton"), call(3, 8, "triton")), expected, atol=1e-4, rtol=1e-4)


def test_gradients_and_checks_survive_warm_calls():
    q, k, places = torch.ones(3, 4, 16), torch.ones(3, 2, 16), torch.arange(3)
    for _ in range(3):
        attention.apply_rope_pos_ids(q, k, places, backend="triton")
    with pytest.raises(ferrule.FerruleError, match="pos_ids must have the shape"):
        attention.apply_rope_pos_ids(q, k, places[:2], backend="triton")
    assert attention.apply_rope_pos_ids(q.requires_grad_(), k, places, backend="triton")[0].requires_grad
