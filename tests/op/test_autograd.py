import gc
import weakref

import numpy as np
import pytest
import torch

import ferrule
from ferrule import FerruleError, attention, ops, quant

from .cases import ints


def test_a_cache_keeps_no_earlier_steps_alive_and_still_refuses_a_backward():
    cache, weight, steps = torch.zeros(1, 2, 4, 1, 16), torch.ones(16, requires_grad=True), []
    for position in range(3):
        steps.append(weakref.ref(x := torch.randn(1, 1, 16)))
        attention.append_paged_kv_cache(x * weight, x, ints(0), ints(position), cache, ints(0), ints(0, 1), ints(4))
    del x
    gc.collect()
    assert [step() is None for step in steps] == [True, True, False]
    with pytest.raises(FerruleError, match="append has no backward"):
        torch.autograd.grad(cache.sum() + weight.sum(), weight)


def test_a_compiled_result_that_the_loss_does_not_use_needs_no_backward():
    x = torch.randn(2, 8, requires_grad=True)
    total, _ = torch.compile(lambda x: (x.sum(), quant.fp8_quantize(x)[1]), backend="aot_eager")(x)
    assert torch.autograd.grad(total, x)[0].eq(1).all()


def test_gradients_that_have_no_dense_memory():
    x = torch.ones(3, 2, requires_grad=True)
    rows = torch.nn.functional.embedding(torch.tensor([1]), ops.mul(x, 2.0), sparse=True)
    assert torch.autograd.grad(rows.sum(), x)[0].tolist() == [[0, 0], [2, 2], [0, 0]]
    assert not torch.autograd.grad(torch.sgn(ops.relu(x)).sum(), x)[0].any()
    with pytest.raises(FerruleError, match="no batched gradients"):
        torch.autograd.functional.jacobian(ops.exp, x, vectorize=True)


def test_grad_mode_inside_inference_mode_records_nothing():
    weight = torch.ones(2, 2, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        assert ferrule.matmul(weight, weight).tolist() == [[2, 2], [2, 2]]


def test_attentions_scales_are_numbers():
    q, k = torch.randn(2, 1, 16, requires_grad=True), torch.randn(3, 1, 16)
    expected = attention.single_prefill_with_kv_cache(q.detach(), k, k, sm_scale=0.5, window_left=1)
    for scale in (np.float64(0.5), torch.tensor(0.5)):
        assert attention.single_prefill_with_kv_cache(q, k, k, sm_scale=scale, window_left=np.int64(1)).equal(expected)
    with pytest.raises(FerruleError, match="sm_scale requires grad"):
        attention.single_prefill_with_kv_cache(k, k, k, sm_scale=torch.tensor(0.5, requires_grad=True))
