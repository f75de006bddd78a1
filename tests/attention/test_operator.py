"""Attention's operators where memory is shared, autograd is watching, or FlashInfer takes a looser form."""

import pytest
import torch

from ferrule import FerruleError, attention


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def workspace():
    return torch.empty(1 << 20, dtype=torch.uint8)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_an_output_inside_the_cache_is_refused_also_after_a_warm_call(backend):
    wrapper = attention.BatchDecodeWithPagedKVCacheWrapper(workspace(), backend=backend)
    wrapper.plan(ints(0, 1), ints(0), ints(4), 1, 1, 16, 4, q_data_type=torch.float32)
    memory, q = torch.randn(2, 2, 4, 1, 16), torch.randn(1, 1, 16)
    cache, before = memory[:1], memory[:1].clone()
    expected = wrapper.run(q, cache)
    assert wrapper.run(q, cache, out=memory[1, 1, :1]).equal(expected)
    for inside in ({"out": cache[0, 1, :1]}, {"lse": cache[0, 0, :1, :, 0], "return_lse": True}):
        with pytest.raises(FerruleError, match=r"'the cache.*' refer to a single memory location"):
            wrapper.run(q, cache, **inside)
    assert cache.equal(before)
    assert wrapper.run(q, cache, out=q).equal(expected)


def test_a_compiled_append_refuses_tokens_with_no_page():
    cache = torch.zeros(2, 2, 4, 1, 16)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def append(new, requests, positions):
        attention.append_paged_kv_cache(new, new, requests, positions, cache, ints(0), ints(0, 1), ints(4))

    with pytest.raises(FerruleError, match="Token 4 has positions = 4"):
        append(torch.ones(6, 1, 16), ints(*[0] * 6), ints(*range(6)))
    assert not cache.any()


def test_rope_in_place_writes_nothing_if_autograd_refuses_one_tensor():
    leaf = torch.ones(1, 1, 16, requires_grad=True)
    q = leaf * 1
    with pytest.raises(FerruleError, match=r"leaf.*no_grad"):
        attention.apply_rope_pos_ids_inplace(q, leaf, ints(3))
    assert q.eq(1).all() and leaf.eq(1).all()


def test_rope_has_a_second_derivative_and_none_for_its_cache():
    q, table = torch.randn(2, 1, 8, requires_grad=True), torch.randn(3, 8, requires_grad=True)
    rotated, _ = attention.apply_rope_pos_ids(q, q, ints(1, 7))
    [first] = torch.autograd.grad(rotated.square().sum(), q, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.square().sum(), q)[0], 8 * q)
    rotated, _ = attention.apply_rope_with_cos_sin_cache(ints(0, 2), q, q, 8, table)
    with pytest.raises(FerruleError, match="no backward for cos_sin_cache"):
        rotated.sum().backward()


def test_mla_ignores_spare_entries_of_kv_indptr():
    inputs = [torch.randn(shape).half() for shape in [(1, 2, 64), (1, 2, 16), (1, 4, 64), (1, 4, 16)]]

    def run(kv_indptr):
        wrapper = attention.BatchMLAPagedAttentionWrapper(workspace())
        wrapper.plan(ints(0, 1), kv_indptr, ints(0), ints(3), 2, 64, 16, 4, False, 0.1, torch.float16, torch.float16)
        return wrapper.run(*inputs)

    assert run(ints(0, 1, 0, 9)).equal(run(ints(0, 1)))
    with pytest.raises(FerruleError, match="kv_indptr has 1 entries"):
        run(ints(0))


def test_one_requests_prefix_length_needs_no_axis():
    inputs = torch.randn(3, 5, 1, 16)

    def run(prefix):
        wrapper = attention.BatchPrefillWithRaggedKVCacheWrapper(workspace())
        items = {"token_pos_in_items_ptr": ints(0, 1, 0, 1), "token_pos_in_items_len": 4}
        wrapper.plan(
            ints(0, 5), ints(0, 5), 1, 1, 16, causal=True, q_data_type=inputs.dtype, prefix_len_ptr=prefix, **items
        )
        return wrapper.run(*inputs)

    assert run(torch.tensor(1)).equal(run(ints(1)))
