"""One kernel between a layer's QKV projection and its attention: per-head RMS norm, RoPE and the append."""

from typing import Any

import torch
import triton
import triton.language as tl

from ferrule.attention import appending, tensor_checks
from ferrule.attention.appending import Tensors, as_stored, copy_heads
from ferrule.attention.backend_choice import by_device
from ferrule.attention.online_softmax import FP_FUSION
from ferrule.attention.positions import cached_rows, rotate_heads
from ferrule.attention.problem import positive, read_layout, whole_number
from ferrule.attention.rope import cached_dims, can_defer_checks
from ferrule.attention.rotary import cached_cos_sin, load_pairs, rotate_by, store_pairs
from ferrule.backends.dispatcher import dispatch
from ferrule.codegen import pdl
from ferrule.codegen.dtypes import fp8_as_bytes, short_name
from ferrule.errors import OperandError
from ferrule.kernel.decorators import jit
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_MAX_HEAD_DIM = 1024
_TILE, _WARPS = 1024, 2  # a thread loads one 16-byte vector of each half of a head
_Options = tuple[bool, float, float, float]  # whether pairs are interleaved, eps, and the scales of keys and values


@triton.jit
def _norm_and_rotate(
    sources: tl.tensor, targets: tl.tensor, inside: tl.tensor, weight: tl.tensor, place: tl.tensor, cache: tl.tensor,
    cached: tl.tensor, eps: tl.tensor, scale: tl.tensor, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
    INTERLEAVE: tl.constexpr, FP8: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """`sources` and `targets` are columns of pointers to heads. A block of REST dims holds those that do not rotate."""
    x, y = load_pairs(sources, inside, DIMS, INTERLEAVE, PAIRS)
    x, y = x.to(tl.float32), y.to(tl.float32)
    squares = tl.sum(x * x + y * y, 1, keep_dims=True)
    if REST:
        dims = DIMS + tl.arange(0, REST)[None, :]
        rest = tl.load(sources + dims, inside & (dims < HEAD_DIM), 0).to(tl.float32)
        squares += tl.sum(rest * rest, 1, keep_dims=True)
    # Every head loads its own copy from L1, which is quicker than a broadcast through shared memory.
    each = tl.zeros(sources.shape, tl.int32)
    cos, sin = cached_cos_sin(cache, cached, place + each, DIMS, PAIRS)
    if weight is not None:
        x_weight, y_weight = load_pairs(weight + each, inside, DIMS, INTERLEAVE, PAIRS)
        rstd = tl.rsqrt(squares / HEAD_DIM + eps)
        x, y = x * rstd * x_weight.to(tl.float32), y * rstd * y_weight.to(tl.float32)
        if REST:
            rest *= rstd * tl.load(weight + each + dims, dims < HEAD_DIM, 0).to(tl.float32)
    x, y = rotate_by(x, y, cos, sin)
    store_pairs(targets, inside, as_stored(x, scale, FP8), as_stored(y, scale, FP8), DIMS, INTERLEAVE)
    if REST:
        tl.store(targets + dims, as_stored(rest, scale, FP8), inside & (dims < HEAD_DIM))


@jit(do_not_specialize=["cached", "pages"], debug=True)  # Without `debug`, Triton drops assertions.
def rotate_and_append(
    out: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, places: tl.tensor, cache: tl.tensor, slots: tl.tensor,
    k_page: tl.tensor, k_slot: tl.tensor, k_head: tl.tensor, v_page: tl.tensor, v_slot: tl.tensor, v_head: tl.tensor,
    out_token: tl.tensor, out_head: tl.tensor, q_token: tl.tensor, q_head: tl.tensor,
    new_k_token: tl.tensor, new_k_head: tl.tensor, new_v_token: tl.tensor, new_v_head: tl.tensor,
    eps: tl.tensor, k_scale: tl.tensor, v_scale: tl.tensor, cached: tl.tensor, pages: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, HEAD_DIM: tl.constexpr, V_DIM: tl.constexpr,
    DIMS: tl.constexpr, INTERLEAVE: tl.constexpr, FP8: tl.constexpr,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    """The grid is tokens by blocks: of query heads, then of key heads, then of the values' elements."""
    if PDL:
        tl.extra.cuda.gdc_wait()
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    q_blocks, k_blocks = tl.cdiv(Q_HEADS, HEADS), tl.cdiv(KV_HEADS, HEADS)
    place, slot = tl.load(places + token), tl.load(slots + token).to(tl.int64)
    head = (tl.where(block < q_blocks, block, block - q_blocks) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    if block < q_blocks:
        _norm_and_rotate(
            q + token * q_token + head * q_head, out + token * out_token + head * out_head, head < Q_HEADS, q_weight,
            place, cache, cached, eps, 1.0, HEAD_DIM, DIMS, INTERLEAVE, "", PAIRS, REST,
        )  # fmt: skip
    else:
        page, offset = slot // PAGE, slot % PAGE
        tl.device_assert((slot < 0) | (page < pages), "a slot is past the end of the cache")
        if (slot >= 0) & (page < pages):
            if block < q_blocks + k_blocks:
                targets = k_cache + page * k_page + offset * k_slot + head * k_head
                _norm_and_rotate(
                    k + token * new_k_token + head * new_k_head, targets, head < KV_HEADS, k_weight,
                    place, cache, cached, eps, k_scale, HEAD_DIM, DIMS, INTERLEAVE, FP8, PAIRS, REST,
                )  # fmt: skip
            else:
                copy_heads(
                    v + token * new_v_token, v_cache + page * v_page + offset * v_slot, new_v_head, v_head, v_scale,
                    block - q_blocks - k_blocks, KV_HEADS, V_DIM, FP8, BLOCK,
                )  # fmt: skip


@dispatch(rank=by_device)
def _prepare(
    out: torch.Tensor, caches: Tensors, new: Tensors, weights: Tensors, lookups: Tensors, options: _Options
) -> None:
    """`lookups` are the positions, the cos and sin cache and the slots."""


@_prepare.register("triton")
def _by_kernel(
    out: torch.Tensor, caches: Tensors, new: Tensors, weights: Tensors, lookups: Tensors, options: _Options
) -> None:
    (q, k, v), (k_cache, v_cache), cos_sin = map(appending.with_dense_heads, new), caches, lookups[1]
    (tokens, q_heads, _), (pages, page_size, kv_heads, v_dim) = q.shape, v_cache.shape
    head_dim, dims = pinned("the head dim", q.shape[2]), pinned("the rotary dim", cos_sin.shape[1])
    heads = _TILE // next_power_of_2(head_dim)
    rotate_and_append[tokens, cdiv(q_heads, heads) + cdiv(kv_heads, heads) + cdiv(kv_heads * v_dim, _TILE)](
        *(out, fp8_as_bytes(k_cache), fp8_as_bytes(v_cache), q, k, v, *weights, *lookups),
        *(*k_cache.stride()[:3], *v_cache.stride()[:3], *(step for x in (out, q, k, v) for step in x.stride()[:2])),
        *(*options[1:], cos_sin.shape[0], pages, q_heads, kv_heads, page_size, head_dim, v_dim, dims, options[0]),
        "" if k.dtype == k_cache.dtype else short_name(k_cache.dtype),
        *(heads, next_power_of_2(dims // 2), head_dim - dims and next_power_of_2(head_dim - dims), _TILE),
        num_warps=_WARPS,
        sanitize_overflow=False,
        **FP_FUSION,
        **pdl.options(out.device),
    )


@_prepare.register("torch")
def _in_torch(
    out: torch.Tensor, caches: Tensors, new: Tensors, weights: Tensors, lookups: Tensors, options: _Options
) -> None:
    (places, cos_sin, slots), (interleave, eps, *scales) = lookups, options
    pages, page_size = caches[0].shape[:2]
    if (past := slots >= pages * page_size).any():
        token = int(past.nonzero()[0])
        raise OperandError(f"slots[{token}] is {int(slots[token])}, but the cache has {pages * page_size} slots.")
    cos, sin = cached_rows(cos_sin, places)[:, None].chunk(2, -1)

    def prepared(x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        normed = x if weight is None else torch.nn.functional.rms_norm(x.float(), x.shape[2:], weight.float(), eps)
        return rotate_heads(normed, cos, sin, interleave)

    for cache, values, scale in zip(caches, (prepared(new[1], weights[1]), new[2]), scales, strict=True):
        appending.put_tokens(cache, slots // page_size, slots % page_size, values, scale)
    out.copy_(prepared(new[0], weights[0]))


def _read_weight(name: str, weight: Any, q: torch.Tensor) -> torch.Tensor | None:
    if weight is None:
        return None
    tensor_checks.expect(name, tensor_checks.floats(name, weight), q.shape[2:], None, q.device)
    return weight.contiguous()  # type: ignore[no-any-return]


def _read(out: Any, k_cache: Any, v_cache: Any, q: Any, k: Any, v: Any, *others: Any) -> tuple[Any, ...]:
    """Checks the arguments of `_launch`, and gives those of `_prepare` that follow `out`."""
    q_weight, k_weight, positions, cos_sin, slots, (is_neox, kv_layout, eps, k_scale, v_scale) = others
    tokens, head_dim = tensor_checks.floats("q", q, 3).shape[0], pinned("the head dim", q.shape[2])
    new = {"k": tensor_checks.floats("k", k, 3), "v": tensor_checks.floats("v", v, 3)}
    tensor_checks.expect("k", k, (tokens, k.shape[1], head_dim), None, q.device)
    given = tensor_checks.tensor("k_cache", k_cache, 3, 4), tensor_checks.tensor("v_cache", v_cache, 3, 4)
    caches = tensor_checks.paged_views(*given, read_layout(kv_layout))
    scales = appending.checked_scales(new, caches, {"k_scale": k_scale, "v_scale": v_scale})
    cached_dims(cos_sin, whole_number("The head dim", head_dim, 2, _MAX_HEAD_DIM), q.device)
    if out is not None:
        tensor_checks.expect("out", out, q.shape, q.dtype, q.device)
        tensor_checks.require_dense_heads("out", out)
    weights = _read_weight("q_weight", q_weight, q), _read_weight("k_weight", k_weight, q)
    places = tensor_checks.integers("positions", positions, tokens, q.device)
    lookups = places, cos_sin.contiguous(), tensor_checks.integers("slots", slots, tokens, q.device)
    return caches, (q, k, v), weights, lookups, (not is_neox, eps, *scales)


def _launch(out: Any, k_cache: Any, v_cache: Any, q: Any, k: Any, v: Any, *others: Any) -> None:
    _prepare(out, *_read(out, k_cache, v_cache, q, k, v, *others[:-1]), backend=others[-1])


_PREPARE = Handwritten("attention.rope_and_append", _launch, aliasable=lambda output: () if output else (0,))


def rope_and_append(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    q_weight: torch.Tensor | None = None,
    k_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    is_neox: bool = True,
    kv_layout: str = "NHD",
    k_scale: float | None = None,
    v_scale: float | None = None,
    out: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Returns the rotated q, and writes the rotated k and v into the caches. The three are [tokens, heads, dims].

    With a weight, each head first gets an RMS norm. Token i goes to `slots[i]`, which is its page times the page size
    plus its place in the page. A negative slot is padding. `out` may be `q`.
    """
    scales = positive("k_scale", k_scale, 1.0), positive("v_scale", v_scale, 1.0)
    options = bool(is_neox), kv_layout, positive("eps", eps), *scales
    arguments = q, k, v, q_weight, k_weight, positions, cos_sin_cache, slots, options
    optional = [each for each in (q_weight, k_weight, out) if each is not None]
    if not can_defer_checks((q, k, v, positions, cos_sin_cache, k_cache, v_cache, slots, *optional)):
        _read(out, k_cache, v_cache, *arguments)
        appending.forget_history((k_cache, v_cache))
    return _PREPARE((New(q.shape, q.dtype) if out is None else out, k_cache, v_cache), *arguments, backend)[0]
