"""Rotary position embedding, applied to queries and keys before attention."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ferrule.attention import positions, tensor_checks
from ferrule.attention.backend_choice import by_device
from ferrule.attention.indexing import place_tokens, read_starts
from ferrule.attention.online_softmax import FP_FUSION
from ferrule.attention.problem import positive, whole_number
from ferrule.attention.rotary import cos_sin, rotate_by
from ferrule.backends.dispatcher import dispatch
from ferrule.errors import ArgumentError, OperandError
from ferrule.kernel.decorators import jit
from ferrule.op.autograd import Backward, is_tracked, overwrite
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api.host_math import cdiv, next_power_of_2

Pair = tuple[torch.Tensor, torch.Tensor]
_MAX_DIMS = 4096


class _Rotary(NamedTuple):
    dims: int
    interleave: bool
    scale: float = 1.0
    theta: float = 1e4


@triton.jit
def _rotate_heads(
    source: tl.tensor, target: tl.tensor, source_head: tl.tensor, target_head: tl.tensor, heads: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, DIMS: tl.constexpr, INTERLEAVE: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    pairs = tl.arange(0, cos.shape[1])[None, :]
    sources, targets = source + head * source_head, target + head * target_head
    inside = (head < heads) & (pairs < DIMS // 2)
    first = 2 * pairs if INTERLEAVE else pairs
    second = first + (1 if INTERLEAVE else DIMS // 2)
    x, y = rotate_by(tl.load(sources + first, inside), tl.load(sources + second, inside), cos, sin)
    tl.store(targets + first, x, inside)
    tl.store(targets + second, y, inside)


@jit(do_not_specialize=["cached"])
def rotate_tokens(
    q_out: tl.tensor, k_out: tl.tensor, q: tl.tensor, k: tl.tensor, places: tl.tensor, cache: tl.tensor,
    q_out_token: tl.tensor, q_out_head: tl.tensor, k_out_token: tl.tensor, k_out_head: tl.tensor,
    q_token: tl.tensor, q_head: tl.tensor, k_token: tl.tensor, k_head: tl.tensor, cached: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, DIMS: tl.constexpr, INTERLEAVE: tl.constexpr,
    FIRST_LOG: tl.constexpr, LOG_STEP: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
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
    _rotate_heads(
        q + token * q_token, q_out + token * q_out_token, q_head, q_out_head, Q_HEADS, cos, sin, DIMS, INTERLEAVE, HEADS
    )
    _rotate_heads(
        k + token * k_token, k_out + token * k_out_token, k_head, k_out_head, K_HEADS, cos, sin, DIMS, INTERLEAVE, HEADS
    )


@dispatch(rank=by_device)
def _rotate(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair, places: torch.Tensor, cache: Any, how: _Rotary
) -> None: ...


@_rotate.register("triton")
def _by_kernel(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair, places: torch.Tensor, cache: Any, how: _Rotary
) -> None:
    pairs, heads = next_power_of_2(how.dims // 2), max(out.shape[1], k_out.shape[1], 1)
    block = min(max(2048 // pairs, 1), next_power_of_2(heads))
    strides = [stride for each in (out, k_out, *inputs) for stride in each.stride()[:2]]
    rotate_tokens[out.shape[0], cdiv(heads, block)](
        *(out, k_out, *inputs, places, cache, *strides, 0 if cache is None else cache.shape[0]),
        *(out.shape[1], k_out.shape[1], how.dims, how.interleave),
        *(-math.log2(2 * math.pi * how.scale), 2 * math.log2(how.theta) / how.dims, block, pairs),
        **FP_FUSION,
    )


def _rows(cache: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """NaN for a position that the cache lacks."""
    held = (places >= 0) & (places < len(cache))
    rows = cache[places * held] if len(cache) else cache.new_empty(len(places), cache.shape[1])
    return torch.where(held[:, None], rows, math.nan)


@_rotate.register("torch")
def _in_torch(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair, places: torch.Tensor, cache: Any, how: _Rotary
) -> None:
    if cache is None:
        cos, sin = positions.cos_sin(places[:, None, None], how.dims, how.scale, how.theta)
    else:
        cos, sin = _rows(cache, places)[:, None].chunk(2, -1)
    half = how.dims // 2
    first, second = (
        (slice(0, how.dims, 2), slice(1, how.dims, 2)) if how.interleave else (slice(half), slice(half, how.dims))
    )
    for source, target in zip(inputs, (out, k_out), strict=True):
        target[..., first], target[..., second] = positions.rotate(source[..., first], source[..., second], cos, sin)


def _launch(q_out: Any, k_out: Any, q: Any, k: Any, places: torch.Tensor, cache: Any, how: Any, backend: str) -> None:
    how = _Rotary(*how)
    if how.dims < q.shape[2] or q.stride(2) != 1 or k.stride(2) != 1:
        q, k = q_out.copy_(q), k_out.copy_(k)
    _rotate(q_out, k_out, (q, k), places, cache, how, backend=backend)


def _launch_in_place(q: Any, k: Any, places: torch.Tensor, cache: Any, how: Any, backend: str) -> None:
    _rotate(q, k, (q, k), places, cache, _Rotary(*how), backend=backend)


def _backward(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
    """The transpose of a rotation: the same cosines, and the opposite sines."""
    _, _, places, cache, how, backend = saved
    if wanted[-1] > 1:
        raise OperandError("RoPE has no backward for cos_sin_cache, which requires grad. Detach it.")
    if cache is None:
        places = -places
    else:  # only the rows that are used
        cos, sin = _rows(cache, places).chunk(2, -1)
        places, cache = torch.arange(len(places), device=places.device), torch.cat([cos, -sin], -1)
    found = _ROPE([New(each.shape, each.dtype) for each in grads], *grads, places, cache, how, backend)
    return [found[position] for position in wanted]


_ROPE = Handwritten("attention.rope", _launch, Backward(_backward, lambda wanted: (2, 3)))
_ROPE_IN_PLACE = Handwritten("attention.rope_in_place", _launch_in_place)


def _apply(q: Any, k: Any, places: torch.Tensor, cache: Any, how: _Rotary, in_place: bool, backend: str) -> Pair:
    if how.dims % 2:
        raise ArgumentError(f"RoPE rotates pairs, so the number of rotary dims must be even, not {how.dims}.")
    tensor_checks.expect("k", k, (q.shape[0], k.shape[1], q.shape[2]), None, q.device)
    arguments = places, cache, tuple(how), backend
    if in_place:
        for name, each in (("q", q), ("k", k)):
            tensor_checks.require_dense_heads(name, each)
            tensor_checks.require_writable(name, each)
        if not is_tracked((q, k, cache)):
            _ROPE_IN_PLACE((q, k), *arguments)
            return q, k
    q_out, k_out = _ROPE([New(q.shape, q.dtype), New(k.shape, k.dtype)], q, k, *arguments)
    if in_place:
        overwrite(_ROPE.name, (q, k), (q_out, k_out))
    return q_out, k_out


def _at_positions(q: Any, k: Any, pos_ids: Any, options: tuple[Any, ...], in_place: bool, backend: str) -> Pair:
    rotary_dim, interleave, rope_scale, rope_theta = options
    dims = pinned("the head dim", tensor_checks.floats("q", q, 3).shape[2])
    dims = whole_number("rotary_dim", dims if rotary_dim is None else rotary_dim, 2, min(dims, _MAX_DIMS))
    how = _Rotary(dims, bool(interleave), positive("rope_scale", rope_scale), positive("rope_theta", rope_theta))
    places = tensor_checks.integers("pos_ids", pos_ids, q.shape[0], q.device)
    return _apply(q, tensor_checks.floats("k", k, 3), places, None, how, in_place, backend)


def _positions(q: Any, indptr: Any, offsets: Any) -> torch.Tensor:
    """Tokens outside every request get position 0, and so are not rotated."""
    starts = read_starts("indptr", indptr, tensor_checks.floats("q", q, 3).device)
    firsts = tensor_checks.integers("offsets", offsets, len(starts) - 1, q.device)
    requests, places = place_tokens(starts, firsts, q.shape[0])
    return places * (requests >= 0)


def _from_cache(
    places: Any, query: Any, key: Any, head_size: int, cache: Any, is_neox: bool, in_place: bool, backend: str
) -> Pair:
    size, heads = whole_number("head_size", head_size), []
    for name, each in (("query", query), ("key", key)):
        width = tensor_checks.floats(name, each, 2, 3).shape[-1]
        if width % size or (each.ndim == 3 and width != size):
            raise OperandError(f"The last axis of {name} has {width} elements, which does not suit head_size = {size}.")
        heads.append(each if each.ndim == 3 else each.unflatten(1, (width // size, size)))
    tensor_checks.expect(
        "cos_sin_cache", tensor_checks.tensor("cos_sin_cache", cache, 2), cache.shape, torch.float32, query.device
    )
    how = _Rotary(
        whole_number("The width of cos_sin_cache", pinned("the rotary dim", cache.shape[1]), 2, min(size, _MAX_DIMS)),
        not is_neox,
    )
    places = tensor_checks.integers("positions", places, query.shape[0], query.device)
    q, k = _apply(heads[0], heads[1], places, cache.contiguous(), how, in_place, backend)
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
    """Rotates q and k, [tokens, heads, dims]. Request b starts at token `indptr[b]` and position `offsets[b]`."""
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
    """Rotates q and k, [tokens, heads, dims], each token by its own position."""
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
    """Rotates [tokens, heads, head_size], flat or not, by rows of cosines then sines. A missing row gives NaN."""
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
