"""Rotary position embedding, applied to queries and keys before attention."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.attention import positions, tensor_checks
from ferrule.attention.appending import with_dense_heads
from ferrule.attention.backend_choice import by_device
from ferrule.attention.index_kernels import token_positions
from ferrule.attention.index_vectors import place_tokens, read_starts
from ferrule.attention.online_softmax import FP_FUSION
from ferrule.attention.problem import positive, whole_number
from ferrule.attention.rope_kernel import rotate_tokens
from ferrule.backends.dispatcher import dispatch
from ferrule.codegen import pdl
from ferrule.errors import ArgumentError, OperandError
from ferrule.op.backward_rules import Backward, is_tracked, overwrite
from ferrule.op.handwritten import Eager, Handwritten
from ferrule.op.inference import New
from ferrule.op.recording import is_exporting
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api.host_math import cdiv, next_power_of_2

Pair = tuple[torch.Tensor, torch.Tensor]
_MAX_DIMS = 4096
_PLAIN_OPTIONS = frozenset({bool, int, float, tuple, type(None)})
_TILE_PAIRS = 1024  # with four warps, a thread loads one 16-byte vector of each half


class _Rotary(NamedTuple):
    dims: int
    interleave: bool
    scale: float = 1.0
    theta: float = 1e4
    band: positions.Band | None = None


@dispatch(rank=by_device)
def _rotate(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair | None, places: torch.Tensor, cache: Any, how: _Rotary
) -> None:
    """With no `inputs`, it works in place."""


@_rotate.register("triton")
def _by_kernel(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair | None, places: torch.Tensor, cache: Any, how: _Rotary
) -> None:
    q, k = map(with_dense_heads, inputs) if inputs else (out, k_out)
    pairs, heads = next_power_of_2(how.dims // 2), max(out.shape[1], k_out.shape[1], 1)
    tile = _TILE_PAIRS * (2 if cache is None else 1)  # so that more heads share the cost of the angles
    block = min(max(tile // pairs, 1), next_power_of_2(heads))
    rest = pinned("the head dim", out.shape[2]) - how.dims if inputs else 0
    strides = [stride for each in (out, k_out, q, k) for stride in each.stride()[:2]]
    rotate_tokens[out.shape[0], cdiv(heads, block)](
        *(out, k_out, q, k, places, cache, *strides, 0 if cache is None else cache.shape[0]),
        *(out.shape[1], k_out.shape[1], how.dims, rest, how.interleave),
        *(-math.log2(math.tau), 2 * math.log2(how.theta) / how.dims, how.scale, *(how.band or (None, None))),
        *(block, pairs, min(next_power_of_2(max(rest, 1)), max(pairs, 64))),
        **FP_FUSION,
        **pdl.options(out.device),
    )


@_rotate.register("torch")
def _in_torch(
    out: torch.Tensor, k_out: torch.Tensor, inputs: Pair | None, places: torch.Tensor, cache: Any, how: _Rotary
) -> None:
    if cache is None:
        cos, sin = positions.cos_sin(places[:, None, None], how.dims, how.scale, how.theta, how.band)
    else:
        cos, sin = positions.cached_rows(cache, places)[:, None].chunk(2, -1)
    for source, target in zip(inputs or (out, k_out), (out, k_out), strict=True):
        target.copy_(positions.rotate_heads(source, cos, sin, how.interleave))


def read_rotary_dim(name: str, dims: Any, head_dim: int) -> int:
    count = whole_number(name, dims, 2, min(head_dim, _MAX_DIMS))
    if count % 2:
        raise ArgumentError(f"RoPE rotates pairs, so the number of rotary dims must be even, not {count}.")
    return count


def cached_dims(cache: Any, head_dim: int, device: torch.device) -> int:
    """Checks a cos and sin cache, and gives the number of dims that it rotates."""
    shape = tensor_checks.tensor("cos_sin_cache", cache, 2).shape
    tensor_checks.expect("cos_sin_cache", cache, shape, torch.float32, device)
    return read_rotary_dim("The width of cos_sin_cache", pinned("the rotary dim", shape[1]), head_dim)


def can_defer_checks(tensors: Sequence[Any]) -> bool:
    """Whether the launch is sure to run now. Checks inside it are recorded with it, and cost a warm call nothing."""
    if is_dynamo_compiling() or not set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}:
        return False
    return not (any(each.is_meta for each in tensors) or is_tracked(tensors))


def _read(q: Any, k: Any, places: Any, options: Sequence[Any], in_place: bool) -> tuple[torch.Tensor, _Rotary]:
    """The options are `rotary_dim`, `interleave`, `rope_scale`, `rope_theta` and perhaps a band."""
    rotary_dim, interleave, scale, theta, *band = options
    head_dim = pinned("the head dim", tensor_checks.floats("q", q, 3).shape[2])
    dims = read_rotary_dim("rotary_dim", head_dim if rotary_dim is None else rotary_dim, head_dim)
    how = _Rotary(dims, bool(interleave), positive("rope_scale", scale), positive("rope_theta", theta), *band)
    tensor_checks.expect("k", tensor_checks.floats("k", k, 3), (q.shape[0], k.shape[1], head_dim), None, q.device)
    for name, each in (("q", q), ("k", k)) if in_place else ():
        tensor_checks.require_dense_heads(name, each)
        tensor_checks.require_writable(name, each)
    return tensor_checks.integers("pos_ids", places, q.shape[0], q.device), how


def _launch(q_out: Any, k_out: Any, q: Any, k: Any, places: Any, cache: Any, options: Any, backend: str) -> None:
    places, how = _read(q, k, places, options, in_place=False)
    _rotate(q_out, k_out, (q, k), places, cache, how, backend=backend)


def _launch_in_place(q: Any, k: Any, places: Any, cache: Any, options: Any, backend: str) -> None:
    places, how = _read(q, k, places, options, in_place=True)
    _rotate(q, k, None, places, cache, how, backend=backend)


def _backward(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
    """The transpose of a rotation: the same cosines, and the opposite sines."""
    _, _, places, cache, how, backend = saved
    if wanted[-1] > 1:
        raise OperandError("RoPE has no backward for cos_sin_cache, which requires grad. Detach it.")
    if cache is None:
        places = -places
    else:  # only the rows that are used
        cos, sin = positions.cached_rows(cache, places).chunk(2, -1)
        places, cache = torch.arange(len(places), device=places.device), torch.cat([cos, -sin], -1)
    found = _ROPE([New(each.shape, each.dtype) for each in grads], *grads, places, cache, how, backend)
    return [found[position] for position in wanted]


_ROPE = Handwritten("attention.rope", _launch, Backward(_backward, lambda wanted: (2, 3)))
_ROPE_IN_PLACE = Handwritten("attention.rope_in_place", _launch_in_place)


def _rotated(q: Any, k: Any, places: Any, cache: Any, options: Any, backend: str) -> Pair:
    places, how = _read(q, k, places, options, in_place=False)
    q_out, k_out = _ROPE([New(q.shape, q.dtype), New(k.shape, k.dtype)], q, k, places, cache, tuple(how), backend)
    return q_out, k_out


_ROTATED = Eager(_ROPE.name, _rotated, 6)


def apply(q: Any, k: Any, places: Any, cache: Any, options: Sequence[Any], in_place: bool, backend: str) -> Pair:
    tensors = (places, q, k) if cache is None else (places, q, k, cache)
    is_plain = _PLAIN_OPTIONS.issuperset(map(type, options))
    if not in_place:
        arguments = q, k, places, cache, tuple(options), backend
        return _ROTATED(tensors, *arguments) if is_plain else _rotated(*arguments)
    if not (is_plain and can_defer_checks(tensors)):
        places, options = _read(q, k, places, options, in_place)
    if is_tracked((q, k, cache)):
        overwrite(_ROPE.name, (q, k), _rotated(q, k, places, cache, options, backend))
    else:
        _ROPE_IN_PLACE((q, k), places, cache, tuple(options), backend)
    return q, k


def positions_in_requests(q: Any, indptr: Any, offsets: Any) -> torch.Tensor:
    """Tokens outside every request get position 0, and so are not rotated."""
    starts = read_starts("indptr", indptr, tensor_checks.floats("q", q, 3).device)
    firsts = tensor_checks.integers("offsets", offsets, starts.shape[0] - 1, q.device)
    if is_exporting():
        return token_positions(starts, firsts, q.shape[0])
    requests, places = place_tokens(starts, firsts, q.shape[0])
    return places * (requests >= 0)


def _read_cached(
    places: Any, query: Any, key: Any, head_size: int, cache: Any, is_neox: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, _Rotary]:
    """The leading arguments of `apply`."""
    size, heads = whole_number("head_size", head_size), []
    for name, each in (("query", query), ("key", key)):
        width = tensor_checks.floats(name, each, 2, 3).shape[-1]
        if width % size or (each.ndim == 3 and width != size):
            raise OperandError(f"The last axis of {name} has {width} elements, which does not suit head_size = {size}.")
        heads.append(each if each.ndim == 3 else each.unflatten(1, (width // size, size)))
    how = _Rotary(cached_dims(cache, size, query.device), not is_neox)
    places = tensor_checks.integers("positions", places, query.shape[0], query.device)
    return heads[0], heads[1], places, cache.contiguous(), how


def _check_and_launch(
    query: Any, key: Any, places: Any, cache: Any, head_size: int, is_neox: bool, backend: str
) -> None:
    _launch_in_place(*_read_cached(places, query, key, head_size, cache, is_neox), backend)


_CACHED_IN_PLACE = Handwritten("attention.rope_from_cache_in_place", _check_and_launch)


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
    options = rotary_dim, interleave, rope_scale, rope_theta
    return apply(q, k, positions_in_requests(q, indptr, offsets), None, options, False, backend)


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
    options = rotary_dim, interleave, rope_scale, rope_theta
    apply(q, k, positions_in_requests(q, indptr, offsets), None, options, True, backend)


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
    return apply(q, k, pos_ids, None, (rotary_dim, interleave, rope_scale, rope_theta), False, backend)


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
    apply(q, k, pos_ids, None, (rotary_dim, interleave, rope_scale, rope_theta), True, backend)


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
    q, k = apply(*_read_cached(positions, query, key, head_size, cos_sin_cache, is_neox), False, backend)
    return q.reshape(query.shape), k.reshape(key.shape)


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
    if can_defer_checks((positions, query, key, cos_sin_cache)):  # Engines make this call in every layer.
        _CACHED_IN_PLACE((query, key), positions, cos_sin_cache, head_size, bool(is_neox), backend)
    else:
        apply(*_read_cached(positions, query, key, head_size, cos_sin_cache, is_neox), True, backend)
