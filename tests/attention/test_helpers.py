"""Merging, appending, RoPE, slopes and index vectors."""

import math

import numpy as np
import pytest
import torch

import ferrule
from ferrule import attention

from . import helpers, reference
from .cases import E4M3, indptr

BOTH = pytest.mark.parametrize("backend", ["torch", "triton"])


@BOTH
def test_merging(backend):
    helpers.merging("cpu", backend)


def test_merging_under_autocast():
    v, s = torch.ones(1, 1, 2).half(), torch.zeros(1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = attention.merge_state(v, s, 3 * v, s)
    assert (out.tolist(), out.dtype, lse.tolist()) == ([[[2, 2]]], torch.half, [[1]])


@BOTH
@pytest.mark.parametrize("changes", helpers.APPENDS)
def test_appending(backend, changes):
    helpers.appending("cpu", backend, **changes)


@BOTH
@pytest.mark.parametrize(("dims", "interleave"), [(None, False), (12, True)])
def test_rope(backend, dims, interleave):
    helpers.rotary("cpu", backend, dims, interleave)


@BOTH
def test_a_position_past_the_table_is_nan(backend):
    x, table = torch.ones(2, 3, 4), torch.tensor([[1.0, 1, 0, 0]])
    q, _ = attention.apply_rope_with_cos_sin_cache(torch.tensor([0, 1]), x, x, 4, table, backend=backend)
    assert torch.equal(q[0], x[0]) and q[1].isnan().all()
    q, _ = attention.apply_rope_with_cos_sin_cache(torch.tensor([0, 1]), x, x, 4, table[:0], backend=backend)
    assert q.isnan().all()


@BOTH
@pytest.mark.parametrize(("request_", "position", "page"), [(0, 4, 1), (0, -1, 1), (1, 0, 1), (0, 0, 2), (0, 0, -1)])
def test_a_token_with_no_page(backend, request_, position, page):
    cache, token = torch.zeros(2, 2, 4, 1, 8), torch.ones(1, 1, 8)
    arguments = (
        token,
        token,
        *torch.tensor([[request_], [position]]),
        cache,
        torch.tensor([page]),
        indptr([1]),
        torch.tensor([4]),
    )
    with pytest.raises(ValueError, match=f"Token 0 has positions = {position} and batch_indices = {request_}"):
        attention.append_paged_kv_cache(*arguments, backend=backend)
    with pytest.raises(ferrule.FerruleError, match="no page"):
        attention.append_paged_kv_cache(*arguments, backend=backend, check=False)
    assert not cache.any()


@BOTH
def test_a_cache_without_pages_takes_only_padding(backend):
    cache, token, zero = torch.zeros(0, 2, 4, 1, 8), torch.ones(1, 1, 8), torch.tensor([0])
    others = zero, cache, zero[:0], indptr([0]), zero
    attention.append_paged_kv_cache(token, token, zero - 1, *others, backend=backend, check=False)
    with pytest.raises(ferrule.FerruleError, match="no page"):
        attention.append_paged_kv_cache(token, token, zero, *others, backend=backend, check=False)


@BOTH
def test_an_fp8_cache_saturates(backend):
    cache, token = torch.zeros(1, 2, 1, 1, 4).to(E4M3), torch.tensor([[[1e4, -math.inf, 3.0, 0.3]]])
    zero = torch.tensor([0])
    attention.append_paged_kv_cache(
        token, token, zero, zero, cache, zero, indptr([1]), zero + 1, v_scale=3, backend=backend
    )
    assert cache.float().view(2, 4).tolist() == [[448, -448, 3, 0.3125], [448, -448, 1, 0.1015625]]


def test_slopes():
    assert attention.get_alibi_slopes(3).tolist() == [1 / 16, 1 / 256, 1 / 4]
    for heads in range(1, 70):
        torch.testing.assert_close(attention.get_alibi_slopes(heads), torch.tensor(reference.slopes(heads)))


@pytest.mark.parametrize("order", ["big", "little"])
def test_packing_is_numpys(order):
    bits, sizes = torch.rand(50, generator=torch.Generator().manual_seed(0)) > 0.5, [9, 0, 8, 1, 32]
    assert attention.packbits(bits, order).tolist() == np.packbits(bits.numpy(), bitorder=order).tolist()
    packed, starts = attention.segment_packbits(bits, indptr(sizes), order)
    assert packed.tolist() == [byte for part in bits.split(sizes) for byte in np.packbits(part.numpy(), bitorder=order)]
    assert (starts.tolist(), starts.dtype) == ([0, 2, 2, 3, 4, 8], torch.int32)


def test_index_vectors():
    lengths = attention.get_seq_lens(indptr([2, 0, 1]), torch.tensor([3, 0, 4], dtype=torch.int32), 4)
    assert lengths.tolist() == [7, 0, 4] and attention.get_indptr(lengths).tolist() == [0, 7, 7, 11]
    requests, positions = attention.get_batch_indices_positions(indptr([2, 0, 1]), lengths, 3)
    assert (requests.tolist(), positions.tolist(), positions.dtype) == ([0, 0, 2], [5, 6, 3], torch.int32)
    given = torch.zeros(2, 3, dtype=torch.int32)
    attention.get_batch_indices_positions(indptr([2, 0, 1]), lengths, torch.tensor(3), *given)
    assert given.tolist() == [[0, 0, 2], [5, 6, 3]]


def test_in_a_batch_of_none_every_token_is_padding():
    starts, x = indptr([]), torch.ones(2, 1, 4)
    assert attention.get_batch_indices_positions(starts, starts[:0], 2)[0].tolist() == [-1, -1]
    assert torch.equal(attention.apply_rope(x, x, starts, starts[:0])[0], x)
