"""Rotary position embedding, applied to queries and keys before attention."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ferrule.attention import operands, positions
from ferrule.attention.choice import by_device
from ferrule.attention.indexing import place_tokens, read_starts
from ferrule.attention.problem import positive, whole_number
from ferrule.attention.turning import cos_sin, turned_by
from ferrule.backends.dispatcher import dispatch
from ferrule.errors import ArgumentError, OperandError
from ferrule.kernel.decorators import jit
from ferrule.triton_api.host_math import cdiv, next_power_of_2

Pair = tuple[torch.Tensor, torch.Tensor]
_MAX_DIMS = 4096


class _Turning(NamedTuple):
    dims: int
    interleave: bool
    scale: float = 1.0
    theta: float = 1e4


@triton.jit
def _turn_heads(
    source: tl.tensor,
    target: tl.tensor,
    source_head: tl.tensor,
    target_head: tl.tensor,
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    DIMS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    head, pairs = (
        (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None],
        tl.arange(0, cos.shape[1])[None, :],
    )
    sources, targets, inside = (
        source + head * source_head,
        target + head * target_head,
        (head < heads) & (pairs < DIMS // 2),
    )
    first = 2 * pairs if INTERLEAVE else pairs
    second = first + (1 if INTERLEAVE else DIMS // 2)
    x, y = turned_by(tl.load(sources + first, inside), tl.load(sources + second, inside), cos, sin)
    tl.store(targets + first, x, inside)
    tl.store(targets + second, y, inside)


@jit(do_not_specialize=["cached"])
def turn_tokens(
    q_out: tl.tensor,
    k_out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    places: tl.tensor,
    cache: tl.tensor,
    q_out_token: tl.tensor,
    q_out_head: tl.tensor,
    k_out_token: tl.tensor,
    k_out_head: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    cached: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    FIRST_LOG: tl.constexpr,
    LOG_STEP: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """The grid is tokens by blocks of heads. Pair d makes 2 ** (FIRST_LOG - d * LOG_STEP) turns for each position."""
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, PAIRS)
    place = tl.load(places + token + tl.arange(0, 1))
    if cache is None:
        turns = tl.exp2(tl.full([PAIRS], FIRST_LOG, tl.float64) - pairs * tl.full([PAIRS], LOG_STEP, tl.float64))
        cos, sin = cos_sin(place, (turns * 4294967296.0 + 0.5).to(tl.int64))
    else:
        row = cache + place.to(tl.int64)[:, None] * DIMS + pairs[None, :]
        held = ((place >= 0) & (place < cached))[:, None] & (pairs < DIMS // 2)[None, :]
        cos, sin = tl.load(row, held, float("nan")), tl.load(row + DIMS // 2, held, float("nan"))
    _turn_heads(
        q + token * q_token, q_out + token * q_out_token, q_head, q_out_head, Q_HEADS, cos, sin, DIMS, INTERLEAVE, HEADS
    )
    _turn_heads(
        k + token * k_token, k_out + token * k_out_token, k_head, k_out_head, K_HEADS, cos, sin, DIMS, INTERLEAVE, HEADS
    )


@dispatch(rank=by_device)
def _turn(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair, places: torch.Tensor, cache: Any, how: _Turning
) -> None: ...


@_turn.register("triton")
def _by_kernel(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair, places: torch.Tensor, cache: Any, how: _Turning
) -> None:
    pairs, heads = next_power_of_2(how.dims // 2), max(out.shape[1], k_out.shape[1], 1)
    block = min(max(2048 // pairs, 1), next_power_of_2(heads))
    strides = [stride for each in (out, k_out, *inputs) for stride in each.stride()[:2]]
    turn_tokens[len(out), cdiv(heads, block)](
        *(out, k_out, *inputs, places, cache, *strides, 0 if cache is None else len(cache)),
        *(out.shape[1], k_out.shape[1], how.dims, how.interleave),
        *(-math.log2(2 * math.pi * how.scale), 2 * math.log2(how.theta) / how.dims, block, pairs),
    )


@_turn.register("torch")
def _plainly(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair, places: torch.Tensor, cache: Any, how: _Turning
) -> None:
    if cache is None:
        cos, sin = positions.cos_sin(places[:, None, None], how.dims, how.scale, how.theta)
    else:
        held = (places >= 0) & (places < len(cache))
        cos, sin = torch.where(held[:, None], cache[places * held], math.nan)[:, None].chunk(2, -1)
    half = how.dims // 2
    first, second = (
        (slice(0, how.dims, 2), slice(1, how.dims, 2)) if how.interleave else (slice(half), slice(half, how.dims))
    )
    for source, target in zip(inputs, (out, k_out), strict=True):
        target[..., first], target[..., second] = positions.turn(source[..., first], source[..., second], cos, sin)


def _apply(q: Any, k: Any, places: torch.Tensor, cache: Any, how: _Turning, in_place: bool, backend: str) -> Pair:
    if how.dims % 2:
        raise ArgumentError(f"RoPE turns pairs, so the number of rotary dims must be even, not {how.dims}.")
    operands.expect("k", k, (len(q), k.shape[1], q.shape[2]), None, q.device)
    q, k = q.detach(), k.detach()
    if in_place:
        for name, each in (("q", q), ("k", k)):
            operands.require_dense_heads(name, each)
            operands.require_writable(name, each)
        outputs = inputs = q, k
    elif how.dims < q.shape[2] or q.stride(2) != 1 or k.stride(2) != 1:
        outputs = inputs = (
            q.clone(memory_format=torch.contiguous_format),
            k.clone(memory_format=torch.contiguous_format),
        )
    else:
        outputs, inputs = (q.new_empty(q.shape), k.new_empty(k.shape)), (q, k)
    _turn(*outputs, inputs, places, cache, how, backend=backend)
    operands.mark_written(*outputs)
    return outputs


def _at_positions(q: Any, k: Any, pos_ids: Any, options: tuple[Any, ...], in_place: bool, backend: str) -> Pair:
    rotary_dim, interleave, rope_scale, rope_theta = options
    dims = operands.floats("q", q, 3).shape[2]
    dims = whole_number("rotary_dim", dims if rotary_dim is None else rotary_dim, 2, min(dims, _MAX_DIMS))
    how = _Turning(dims, bool(interleave), positive("rope_scale", rope_scale), positive("rope_theta", rope_theta))
    places = operands.integers("pos_ids", pos_ids, q.shape[0], q.device)
    return _apply(q, operands.floats("k", k, 3), places, None, how, in_place, backend)


def _positions(q: Any, indptr: Any, offsets: Any) -> torch.Tensor:
    """Tokens outside every request are at 0, and so are not turned."""
    starts = read_starts("indptr", indptr, operands.floats("q", q, 3).device)
    firsts = operands.integers("offsets", offsets, len(starts) - 1, q.device)
    requests, places = place_tokens(starts, firsts, q.shape[0])
    return places * (requests >= 0)


def _from_cache(
    places: Any, query: Any, key: Any, head_size: int, cache: Any, is_neox: bool, in_place: bool, backend: str
) -> Pair:
    size, heads = whole_number("head_size", head_size), []
    for name, each in (("query", query), ("key", key)):
        width = operands.floats(name, each, 2, 3).shape[-1]
        if width % size or (each.ndim == 3 and width != size):
            raise OperandError(f"The last axis of {name} has {width} elements, which does not suit head_size = {size}.")
        heads.append(each if each.ndim == 3 else each.unflatten(1, (width // size, size)))
    operands.expect(
        "cos_sin_cache", operands.tensor("cos_sin_cache", cache, 2), cache.shape, torch.float32, query.device
    )
    how = _Turning(whole_number("The width of cos_sin_cache", cache.shape[1], 2, min(size, _MAX_DIMS)), not is_neox)
    places = operands.integers("positions", places, query.shape[0], query.device)
    q, k = _apply(heads[0], heads[1], places, cache.detach().contiguous(), how, in_place, backend)
    return q.reshape(query.shape), k.reshape(key.shape)


def apply_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor,
    offsets: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
    *,
    backend: str = "auto",
) -> Pair:
    """Turns q and k, [tokens, heads, dims]. Request b has the tokens from `indptr[b]`, and starts at `offsets[b]`."""
    return _at_positions(
        q, k, _positions(q, indptr, offsets), (rotary_dim, interleave, rope_scale, rope_theta), False, backend
    )


def apply_rope_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor,
    offsets: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
    *,
    backend: str = "auto",
) -> None:
    _at_positions(q, k, _positions(q, indptr, offsets), (rotary_dim, interleave, rope_scale, rope_theta), True, backend)


def apply_rope_pos_ids(
    q: torch.Tensor,
    k: torch.Tensor,
    pos_ids: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
    *,
    backend: str = "auto",
) -> Pair:
    """Turns q and k, [tokens, heads, dims], each token by its own position."""
    return _at_positions(q, k, pos_ids, (rotary_dim, interleave, rope_scale, rope_theta), False, backend)


def apply_rope_pos_ids_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    pos_ids: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
    *,
    backend: str = "auto",
) -> None:
    _at_positions(q, k, pos_ids, (rotary_dim, interleave, rope_scale, rope_theta), True, backend)


def apply_rope_with_cos_sin_cache(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
    *,
    backend: str = "auto",
) -> Pair:
    """Turns [tokens, heads, head_size], flat or not, by a table's rows: cosines, then sines. Past it is NaN."""
    return _from_cache(positions, query, key, head_size, cos_sin_cache, is_neox, False, backend)


def apply_rope_with_cos_sin_cache_inplace(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
    *,
    backend: str = "auto",
) -> None:
    _from_cache(positions, query, key, head_size, cos_sin_cache, is_neox, True, backend)
