"""The kernel that rotates queries and keys."""

import triton
import triton.language as tl

from ferrule.attention.rotary import cached_cos_sin, cos_sin, load_pairs, rotate_by, store_pairs
from ferrule.kernel.decorators import jit


@triton.jit
def _frequencies(
    FIRST_LOG: tl.constexpr, LOG_STEP: tl.constexpr, SCALE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`positions.frequencies` in 2^-32 turns. Unscaled, pair d makes 2 ** (FIRST_LOG - d * LOG_STEP) turns a step."""
    one = tl.full([PAIRS], 1, tl.float64)  # so that the constants stay in float64
    turns = tl.exp2(one * FIRST_LOG - tl.arange(0, PAIRS) * (one * LOG_STEP))
    factor = one * (1 / SCALE)
    if LOW is not None:
        factor += (1 - factor) * tl.minimum(tl.maximum((turns - LOW) * (1 / (HIGH - LOW)), 0), 1)
    return (turns * factor * 4294967296.0 + 0.5).to(tl.int64)


@triton.jit
def _copy_rest(
    sources: tl.tensor,
    targets: tl.tensor,
    inside: tl.tensor,
    DIMS: tl.constexpr,
    REST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for start in tl.static_range(DIMS, DIMS + REST, BLOCK):
        dims = start + tl.arange(0, BLOCK)[None, :]
        mask = inside & (dims < DIMS + REST)
        tl.store(targets + dims, tl.load(sources + dims, mask), mask)


@jit(do_not_specialize=["cached"])
def rotate_tokens(
    q_out: tl.tensor, k_out: tl.tensor, q: tl.tensor, k: tl.tensor, places: tl.tensor, cache: tl.tensor,
    q_out_token: tl.tensor, q_out_head: tl.tensor, k_out_token: tl.tensor, k_out_head: tl.tensor,
    q_token: tl.tensor, q_head: tl.tensor, k_token: tl.tensor, k_head: tl.tensor, cached: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, DIMS: tl.constexpr, REST: tl.constexpr, INTERLEAVE: tl.constexpr,
    FIRST_LOG: tl.constexpr, LOG_STEP: tl.constexpr, SCALE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, REST_BLOCK: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    """The grid is tokens by blocks of heads. DIMS dims of each head are rotated, and the next REST are copied."""
    if PDL:
        tl.extra.cuda.gdc_wait()
    token, head = tl.program_id(0).to(tl.int64), (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    q, q_out = q + token * q_token + head * q_head, q_out + token * q_out_token + head * q_out_head
    k, k_out = k + token * k_token + head * k_head, k_out + token * k_out_token + head * k_out_head
    # Both loads come before any store, which the compiler could not move them past.
    qx, qy = load_pairs(q, head < Q_HEADS, DIMS, INTERLEAVE, PAIRS)
    kx, ky = load_pairs(k, head < K_HEADS, DIMS, INTERLEAVE, PAIRS)
    if cache is None:
        place = tl.load(places + token + tl.arange(0, 1))
        cos, sin = cos_sin(place, _frequencies(FIRST_LOG, LOG_STEP, SCALE, LOW, HIGH, PAIRS))
    else:
        cos, sin = cached_cos_sin(cache, cached, tl.load(places + token), DIMS, PAIRS)
    qx, qy = rotate_by(qx, qy, cos, sin)
    kx, ky = rotate_by(kx, ky, cos, sin)
    store_pairs(q_out, head < Q_HEADS, qx, qy, DIMS, INTERLEAVE)
    store_pairs(k_out, head < K_HEADS, kx, ky, DIMS, INTERLEAVE)
    _copy_rest(q, q_out, head < Q_HEADS, DIMS, REST, REST_BLOCK)
    _copy_rest(k, k_out, head < K_HEADS, DIMS, REST, REST_BLOCK)
