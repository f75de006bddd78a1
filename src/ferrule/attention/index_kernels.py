"""Index vectors for an export. Python makes them on the host or with PyTorch, and C++ has neither."""

import torch
import triton.language as tl
from torch import Tensor

from ferrule.kernel.decorators import jit
from ferrule.triton_api.host_math import cdiv

_BLOCK = 256


@jit(do_not_specialize=["queries", "keys"])
def describe_request(
    pages: tl.tensor, kv_lens: tl.tensor, q_indptr: tl.tensor, queries: tl.int64, keys: tl.int64, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pages + at, at, at < keys)
    tl.store(kv_lens + at, keys, at < 1)
    tl.store(q_indptr + at, at * queries, at < 2)


def one_request(q: Tensor, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """The block table, `kv_lens` and `q_indptr` of one request whose keys are pages of one slot."""
    pages, kv_lens, q_indptr = (q.new_empty(shape, dtype=torch.int32) for shape in ((1, keys), (1,), (2,)))
    describe_request[(keys // _BLOCK + 1,)](pages, kv_lens, q_indptr, q.shape[0], keys, _BLOCK)
    return pages, kv_lens, q_indptr


@jit(do_not_specialize=["requests", "tokens"])
def find_positions(
    out: tl.tensor, indptr: tl.tensor, offsets: tl.tensor, requests: tl.int64, tokens: tl.int64, BLOCK: tl.constexpr
) -> None:
    """A binary search for the last request that starts at or before each token."""
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    request, span = tl.zeros_like(token), requests
    while span > 1:
        middle = request + span // 2
        request = tl.where(tl.load(indptr + middle) <= token, middle, request)
        span -= span // 2
    start = tl.load(indptr + request)
    inside = (token >= start) & (token < tl.load(indptr + requests))
    tl.store(out + token, tl.where(inside, tl.load(offsets + request, inside) + token - start, 0), token < tokens)


def token_positions(indptr: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """Each token's position from its request's offset, or 0 outside every request."""
    out = indptr.new_empty(tokens, dtype=torch.promote_types(indptr.dtype, offsets.dtype))
    find_positions[(cdiv(tokens, _BLOCK),)](out, indptr, offsets, offsets.shape[0], tokens, _BLOCK)
    return out
