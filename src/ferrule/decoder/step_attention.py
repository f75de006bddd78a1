"""A decode step's attention in one kernel: per-head norms, RoPE, the append, attention and the merge of its KV splits.

A program takes one split of one KV head. It reads its first keys and values before it waits for the projection, since
earlier steps wrote them. The new token and the sink start the first split's softmax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.attention.online_softmax import finite_shift, padded
from ferrule.attention.positions import rotate_heads
from ferrule.attention.variants import LOG2_E
from ferrule.decoder.overlapping import is_last_to_arrive, launch_options, release_next, wait_for_previous
from ferrule.decoder.paged_cache import PAGE, KVCache
from ferrule.decoder.parts import Attention, Norm
from ferrule.decoder.stream_kernels import norm_in_torch, widened
from ferrule.hardware import properties
from ferrule.kernel.decorators import jit
from ferrule.quant.reference import serves
from ferrule.settings import current
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_MOST_SPLITS, _INVARIANT_SPLITS, _INTERPRETED_PROCESSORS = 64, 16, 6
# What a program holds in registers: of keys or of values, and of the splits that it merges.
_TILE_BYTES, _MERGED_FLOATS = 16 << 10, 8192
_NO_WINDOW = 2**31 - 1


@triton.jit
def _load_factors(weight: tl.tensor, dims: tl.tensor, partners: tl.tensor, inside: tl.tensor) -> tl.tuple:
    if weight is None:
        return ()
    else:
        return tl.load(weight + dims, inside, 0), tl.load(weight + partners, inside, 0)


@triton.jit
def _norm_and_rotate(
    x: tl.tensor, partner: tl.tensor, factors: tl.tuple, eps: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    SHIFT: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`partner` has the other member of each dim's pair, and `sin` has its sign."""
    wide, partner = x.to(tl.float32), partner.to(tl.float32)
    if len(factors):
        rstd = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / D + eps)
        wide *= rstd * (factors[0].to(tl.float32) + SHIFT)
        partner *= rstd * (factors[1].to(tl.float32) + SHIFT)
    return (wide * cos + partner * sin).to(x.dtype)


@triton.jit
def _load_tile(
    pages: tl.tensor, page: tl.tensor, start: tl.tensor, low: tl.tensor, end: tl.tensor,
    STRIDE: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """KEYS keys or values from `start`, all in one page. Those outside [low, end) read as zero."""
    keys, dims = tl.arange(0, KEYS)[:, None], tl.arange(0, padded(D))[None, :]
    first = pages + (page.to(tl.int64) * PAGE + start % PAGE) * STRIDE
    live = (start + keys >= low) & (start + keys < end) & (dims < D)
    return tl.load(first + keys * STRIDE + dims, live, 0.0, eviction_policy="evict_first")


@triton.jit
def _merge(
    out: tl.tensor, parts: tl.tensor, logs: tl.tensor, count: tl.tensor,
    GROUP: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` are the splits' outputs, [count, GROUP, padded(D)], and `logs` their base-2 log-sum-exps."""
    DIMS: tl.constexpr = padded(D)
    heads, flat = tl.arange(0, HEADS)[None, :], tl.arange(0, HEADS * DIMS)[None, :]
    most = tl.full([HEADS], float("-inf"), tl.float32)
    total, acc = tl.zeros([HEADS], tl.float32), tl.zeros([HEADS, DIMS], tl.float32)
    for first in range(0, count, BLOCK):
        splits = first + tl.arange(0, BLOCK)[:, None]
        live = splits < count
        log = tl.load(logs + splits * GROUP + heads, live & (heads < GROUP), float("-inf"), cache_modifier=".cg")
        part = tl.load(parts + splits * GROUP * DIMS + flat, live & (flat < GROUP * DIMS), 0.0, cache_modifier=".cg")
        new_most = tl.maximum(most, tl.max(log, 0))
        shift = finite_shift(new_most)
        weights, rescale = tl.exp2(log - shift[None, :]), tl.exp2(most - shift)
        most, total = new_most, total * rescale + tl.sum(weights, 0)
        acc = acc * rescale[:, None] + tl.sum(part.reshape(BLOCK, HEADS, DIMS) * weights[:, :, None], 0)
    rows, dims = tl.arange(0, HEADS)[:, None], tl.arange(0, DIMS)[None, :]
    tl.store(out + rows * D + dims, acc / total[:, None], (rows < GROUP) & (dims < D))


@jit(do_not_specialize=["layer", "window"])
def attend_step(
    out: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, q_stride: tl.tensor, kv_stride: tl.tensor,
    cos_sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor, SHIFT: tl.constexpr, sinks: tl.tensor,
    directory: tl.tensor, lengths: tl.tensor, partials: tl.tensor, logs: tl.tensor, counters: tl.tensor,
    layer: tl.int32, window: tl.int32, scale: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    PAGE: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, MERGED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is requests and their KV heads by splits. `lengths` already counts the new token."""
    STRIDE: tl.constexpr = KV_HEADS * D
    dtype: tl.constexpr = q.dtype.element_ty
    if layer == 0:  # The step's first kernel writes `lengths`. Later layers start only after this wait.
        wait_for_previous(PDL)
    release_next(PDL)
    pair, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    request, head = (pair // KV_HEADS).to(tl.int64), pair % KV_HEADS
    entry, position = directory + 4 * layer, tl.load(lengths + request) - 1
    keys = tl.multiple_of(tl.load(entry).to(tl.pointer_type(dtype)), 16) + head * D
    values = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(dtype)), 16) + head * D
    width = tl.load(entry + 3)
    table = tl.load(entry + 2).to(tl.pointer_type(tl.int32)) + request * width
    in_table = (position >= 0) & (position < width * PAGE)
    position = tl.where(in_table, position, 0)

    low = tl.maximum(position - (window - 1), 0)
    tiles = tl.maximum(tl.cdiv(position, KEYS) - low // KEYS, 1)
    each = tl.cdiv(tiles, splits)
    count = tl.cdiv(tiles, each)
    if split >= count:
        return
    begin = (low // KEYS + split * each) * KEYS
    new_page = tl.load(table + position // PAGE, in_table, -1)
    end = tl.minimum(begin + each * KEYS, position)
    page = tl.load(table + begin // PAGE, begin < end, 0)
    next_page = tl.load(table + (begin + KEYS) // PAGE, begin + KEYS < end, 0)
    end = tl.where(new_page >= 0, end, 0)  # A request without room reads and writes no page.
    key_tile = _load_tile(keys, page, begin, low, end, STRIDE, D, PAGE, KEYS)
    value_tile = _load_tile(values, page, begin, low, end, STRIDE, D, PAGE, KEYS)

    # Every row loads the new key and value, which is quicker than a broadcast through shared memory.
    rows = tl.arange(0, padded(GROUP))
    dims = tl.arange(0, padded(D))[None, :] + tl.zeros([padded(GROUP), 1], tl.int32)
    partners, inside = (dims + D // 2) % D, (rows < GROUP)[:, None] & (dims < D)
    q_factors = _load_factors(q_weight, dims, partners, inside)
    k_factors = _load_factors(k_weight, dims, partners, inside)
    if sinks is not None:
        sink = tl.load(sinks + head * GROUP + rows, rows < GROUP, 0).to(tl.float32) * LOG2_E
    wait_for_previous(PDL)

    q += request * q_stride + (head * GROUP + rows[:, None]) * D
    k += request * kv_stride + head * D
    is_new = inside & (split == 0)
    query, query_partner = tl.load(q + dims, inside, 0), tl.load(q + partners, inside, 0)
    key, key_partner = tl.load(k + dims, is_new, 0), tl.load(k + partners, is_new, 0)
    value = tl.load(v + request * kv_stride + head * D + dims, is_new, 0)
    angles = cos_sin + request * D + dims % (D // 2)
    cos, sin = tl.load(angles, inside, 0), tl.load(angles + D // 2, inside, 0)
    sin = tl.where(dims < D // 2, -sin, sin)
    query = _norm_and_rotate(query, query_partner, q_factors, eps, cos, sin, SHIFT, D)
    key = _norm_and_rotate(key, key_partner, k_factors, eps, cos, sin, SHIFT, D)
    slot = (new_page.to(tl.int64) * PAGE + position % PAGE) * STRIDE + dims
    tl.store(keys + slot, key, is_new & (rows == 0)[:, None] & (new_page >= 0))
    tl.store(values + slot, value, is_new & (rows == 0)[:, None] & (new_page >= 0))

    scale *= LOG2_E
    most = tl.where(split == 0, tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale, float("-inf"))
    total, acc = tl.where(split == 0, 1.0, 0.0) + tl.zeros_like(most), value.to(tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, sink, float("-inf"))
        shift = finite_shift(tl.maximum(most, sink))
        weight = tl.exp2(most - shift)
        most, total, acc = tl.maximum(most, sink), weight + tl.exp2(sink - shift), acc * weight[:, None]
    for start in range(begin, end, KEYS):
        # Each tile is loaded as soon as its registers are free.
        page, next_page = next_page, tl.load(table + (start + 2 * KEYS) // PAGE, start + 2 * KEYS < end, 0)
        scores = tl.dot(query, key_tile.T, input_precision="ieee") * scale
        key_tile = _load_tile(keys, page, start + KEYS, low, end, STRIDE, D, PAGE, KEYS)
        places = start + tl.arange(0, KEYS)[None, :]
        scores = tl.where((places >= low) & (places < end), scores, float("-inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        shift = finite_shift(new_most)
        probs, rescale = tl.exp2(scores - shift[:, None]), tl.exp2(most - shift)
        most, total = new_most, total * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(dtype), value_tile, acc * rescale[:, None], input_precision="ieee")
        value_tile = _load_tile(values, page, start + KEYS, low, end, STRIDE, D, PAGE, KEYS)

    acc *= tl.where(new_page >= 0, 1 / total, float("nan"))[:, None]
    out += pair.to(tl.int64) * GROUP * D
    if count == 1:
        tl.store(out + rows[:, None] * D + dims, acc, inside)
    else:
        first = pair.to(tl.int64) * splits * GROUP
        tl.store(partials + (first + split * GROUP + rows[:, None]) * padded(D) + dims, acc, (rows < GROUP)[:, None])
        tl.store(logs + first + split * GROUP + rows, most + tl.log2(total), rows < GROUP)
        if is_last_to_arrive(counters + pair, count):
            _merge(out, partials + first * padded(D), logs + first, count, GROUP, D, HEADS, MERGED)


def splits_for(pairs: int, device: properties.Properties) -> int:
    """The most splits of a request's KV head, so that each processor has about two programs."""
    if current().batch_invariant:
        return _INVARIANT_SPLITS
    return min(max(2 * (device.multiprocessors or _INTERPRETED_PROCESSORS) // pairs, 1), _MOST_SPLITS)


def _rotated(x: Tensor, norm: Norm | None, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, -1)
    return rotate_heads(x if norm is None else norm_in_torch(widened(x), norm), cos, sin, False).to(x.dtype)


def _in_torch(cache: KVCache, part: Attention, layer: int, qkv: list[Tensor], cos_sin: Tensor) -> Tensor:
    """Each request by itself, so that its batch changes nothing."""
    (keys, values, table), (_, kv_heads, dim) = cache.layer(layer), cache.page_shape
    q, k, v = (each.unflatten(1, (-1, dim)) for each in qkv)
    q, k = _rotated(q, part.q_norm, cos_sin), _rotated(k, part.k_norm, cos_sin)
    for request, length in enumerate(cache.lengths.tolist()):
        low = max(length - (part.window or length), 0)
        pages = table[request, low // PAGE : cdiv(length, PAGE)]
        newest, seen = (int(pages[-1]), (length - 1) % PAGE), slice(low % PAGE, low % PAGE + length - low)
        keys[newest], values[newest] = k[request], v[request]
        held = [each.index_select(0, pages).flatten(0, 1)[seen].transpose(0, 1).float() for each in (keys, values)]
        scores = (q[request].view(kv_heads, -1, dim).float() * part.scale) @ held[0].mT
        if part.sinks is not None:
            scores = torch.cat([scores, part.sinks.view(kv_heads, -1, 1)], 2)
        q[request] = (scores.softmax(2)[..., : length - low] @ held[1]).flatten(0, 1)
    return q.flatten(1)


def attend(cache: KVCache, part: Attention, layer: int, qkv: list[Tensor], cos_sin: Tensor) -> Tensor:
    """Takes the projections' results, [requests, heads * D], and gives the same shape as the queries."""
    if serves(cos_sin):
        return _in_torch(cache, part, layer, qkv, cos_sin)
    (q, k, v), (_, kv_heads, dim) = qkv, cache.page_shape
    pairs, group = len(q) * kv_heads, q.shape[1] // (kv_heads * dim)
    splits, heads, dims = splits_for(pairs, properties.device(q.device)), next_power_of_2(group), padded(dim)
    out = q.new_empty(q.shape)
    partials, logs = (q.new_empty(pairs * splits * group * size, dtype=torch.float32) for size in (dims, 1))
    norms = (part.q_norm.weight, *part.k_norm) if part.q_norm and part.k_norm else (None, None, None, 0.0)
    attend_step[pairs, splits](
        *(out, q, k, v, q.stride(0), k.stride(0), cos_sin, *norms, part.sinks),
        *(cache.directory, cache.lengths, partials, logs, cache.counters),
        *(layer, min(part.window or _NO_WINDOW, _NO_WINDOW), part.scale, kv_heads, group, dim, PAGE),
        min(_TILE_BYTES // (dims * q.itemsize), PAGE),
        heads,
        min(max(_MERGED_FLOATS // (heads * dims), 1), 16),
        num_stages=1,
        **launch_options(q.device),
    )
    return out
