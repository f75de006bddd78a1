"""A decode step's attention: one kernel for the per-head norms, RoPE, the append and attention, and one that merges.

A program takes one KV split of one KV head. It reads its first keys and values before it waits for the projection,
since earlier steps wrote them. The new token and the sink start the first split's softmax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.attention.online_softmax import finite_shift, padded
from ferrule.attention.positions import rotate_heads
from ferrule.attention.variants import LOG2_E
from ferrule.decoder.cpu_attention import attend_request
from ferrule.decoder.overlapping import launch_options, release_next, wait_for_previous
from ferrule.decoder.paged_cache import PAGE, KVCache
from ferrule.decoder.parts import Attention, Norm
from ferrule.decoder.stream_kernels import norm_on_cpu, widened
from ferrule.gemm.mainloop import prefetch
from ferrule.hardware import properties
from ferrule.kernel.decorators import jit
from ferrule.quant.reference import runs_on_torch
from ferrule.settings import current
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_MOST_SPLITS, _INVARIANT_SPLITS, _INTERPRETED_PROCESSORS = 32, 16, 6
_TILE_BYTES = 16 << 10  # of the keys that a program holds in registers, and of the values
_WARPS, _MERGED_DIMS = 4, 32
_LINE_BYTES = tl.constexpr(128)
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
    """KEYS keys or values from `start`, all in one page. Those outside [low, end) read as zero.

    They stay in 32-bit words. A loop would unpack the 16-bit values that it carries, and so wait for them at once.
    """
    PACKED: tl.constexpr = 32 // pages.dtype.element_ty.primitive_bitwidth
    keys, words = tl.arange(0, KEYS)[:, None], tl.arange(0, padded(D) // PACKED)[None, :]
    first = (pages + (page.to(tl.int64) * PAGE + start % PAGE) * STRIDE).to(tl.pointer_type(tl.int32))
    live = (start + keys >= low) & (start + keys < end) & (words < D // PACKED)
    return tl.load(first + keys * (STRIDE // PACKED) + words, live, 0, eviction_policy="evict_first")


@triton.jit
def _prefetch_tiles(
    keys: tl.tensor, values: tl.tensor, page: tl.tensor, start: tl.tensor, end: tl.tensor,
    STRIDE: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Brings a later tile into L2. The one tile that registers hold is too little in flight to keep memory busy."""
    ELEMENTS: tl.constexpr = 8 * _LINE_BYTES // keys.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = (padded(D) + ELEMENTS - 1) // ELEMENTS
    if start < end:
        lines = tl.arange(0, KEYS * LINES)
        slots = page.to(tl.int64) * PAGE + tl.minimum(start + lines // LINES, end - 1) % PAGE
        offsets = slots * STRIDE + tl.minimum(lines % LINES * ELEMENTS, D - 1)
        prefetch(keys + offsets)
        prefetch(values + offsets)


@triton.jit
def _unpacked(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float32:
        return words.to(dtype, bitcast=True)
    else:
        return tl.interleave(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _repeated(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A matrix's rows over and over, until there are enough for the tensor cores."""
    return tl.broadcast_to(x[None], ROWS // x.shape[0], x.shape[0], x.shape[1]).reshape(ROWS, x.shape[1])


@triton.jit
def _split_keys(position: tl.tensor, window: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """The first key that the token sees, the tiles of keys in each KV split, and the number of splits with work."""
    low = tl.maximum(position - (window - 1), 0)
    tiles = tl.maximum(tl.cdiv(position, KEYS) - low // KEYS, 1)
    each = tl.cdiv(tiles, splits)
    return low, each, tl.cdiv(tiles, each)


@jit(do_not_specialize=["layer", "window"])
def attend_step(
    out: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, q_stride: tl.tensor, kv_stride: tl.tensor,
    cos_sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor, SHIFT: tl.constexpr, sinks: tl.tensor,
    directory: tl.tensor, lengths: tl.tensor, partials: tl.tensor, logs: tl.tensor,
    layer: tl.int32, window: tl.int32, scale: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    PAGE: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is requests and their KV heads by splits. `lengths` already counts the new token.

    With one split it writes `out`. With more, each writes its output and its base-2 log-sum-exp for `merge_step`.
    """
    ROWS: tl.constexpr = padded(GROUP)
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
    low, each, count = _split_keys(position, window, splits, KEYS)
    if split >= count:
        return
    begin = (low // KEYS + split * each) * KEYS
    new_page = tl.load(table + position // PAGE, in_table, -1)
    end = tl.minimum(begin + each * KEYS, position)
    page = tl.load(table + begin // PAGE, in_table & (begin < end), 0)
    next_page = tl.load(table + (begin + KEYS) // PAGE, in_table & (begin + KEYS < end), 0)
    end = tl.where(new_page >= 0, end, 0)  # A request without room reads and writes no page.
    key_tile = _load_tile(keys, page, begin, low, end, STRIDE, D, PAGE, KEYS)
    value_tile = _load_tile(values, page, begin, low, end, STRIDE, D, PAGE, KEYS)
    if PREFETCH:
        later = begin + KEYS
        later_page = tl.load(table + later // PAGE, later < end, 0)
        _prefetch_tiles(keys, values, later_page, later, end, STRIDE, D, PAGE, KEYS)
        later_page = tl.load(table + (later + KEYS) // PAGE, later + KEYS < end, 0)

    # Every row loads the new key and value, which is quicker than a broadcast through shared memory.
    rows = tl.arange(0, HEADS)
    dims = tl.arange(0, padded(D))[None, :] + tl.zeros([HEADS, 1], tl.int32)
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
    row_max = tl.where(split == 0, tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale, float("-inf"))
    row_sum, acc = tl.where(split == 0, 1.0, 0.0) + tl.zeros_like(row_max), value.to(tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, sink, float("-inf"))
        base = finite_shift(tl.maximum(row_max, sink))
        weight = tl.exp2(row_max - base)
        row_max, row_sum, acc = tl.maximum(row_max, sink), weight + tl.exp2(sink - base), acc * weight[:, None]
    query, acc = _repeated(query, ROWS), _repeated(acc, ROWS)
    row_max, row_sum = _repeated(row_max[:, None], ROWS).reshape(ROWS), _repeated(row_sum[:, None], ROWS).reshape(ROWS)
    for start in range(begin, end, KEYS):
        # Both tiles are loaded together, since waiting for one also waits for the other.
        held_keys, held_values = _unpacked(key_tile, dtype), _unpacked(value_tile, dtype)
        key_tile = _load_tile(keys, next_page, start + KEYS, low, end, STRIDE, D, PAGE, KEYS)
        value_tile = _load_tile(values, next_page, start + KEYS, low, end, STRIDE, D, PAGE, KEYS)
        next_page = tl.load(table + (start + 2 * KEYS) // PAGE, start + 2 * KEYS < end, 0)
        if PREFETCH:
            later = start + 2 * KEYS
            _prefetch_tiles(keys, values, later_page, later, end, STRIDE, D, PAGE, KEYS)
            later_page = tl.load(table + (later + KEYS) // PAGE, later + KEYS < end, 0)
        scores = tl.dot(query, held_keys.T, input_precision="ieee") * scale
        places = start + tl.arange(0, KEYS)[None, :]
        scores = tl.where((places >= low) & (places < end), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        shift = finite_shift(new_max)
        probs, rescale = tl.exp2(scores - shift[:, None]), tl.exp2(row_max - shift)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(dtype), held_values, acc * rescale[:, None], input_precision="ieee")

    acc *= tl.where(new_page >= 0, 1 / row_sum, float("nan"))[:, None]
    rows, dims = tl.arange(0, ROWS), tl.arange(0, padded(D))[None, :]
    heads, inside = pair.to(tl.int64) * GROUP + rows, (rows < GROUP)[:, None] & (dims < D)
    if splits == 1:
        tl.store(out + heads[:, None] * D + dims, acc, inside)
    else:
        tl.store(partials + (heads[:, None] * splits + split) * D + dims, acc, inside)
        tl.store(logs + heads * splits + split, row_max + tl.log2(row_sum), rows < GROUP)


@jit(do_not_specialize=["splits", "window"])
def merge_step(
    out: tl.tensor, partials: tl.tensor, logs: tl.tensor, lengths: tl.tensor, splits: tl.int32, window: tl.int32,
    Q_HEADS: tl.constexpr, D: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is requests and their heads by blocks of dims. A merge by the last split to finish is slower."""
    release_next(PDL)
    head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * DIMS + tl.arange(0, DIMS)[None, :]
    _, _, count = _split_keys(tl.load(lengths + head // Q_HEADS) - 1, window, splits, KEYS)
    parts = tl.arange(0, SPLITS)[:, None]
    wait_for_previous(PDL)
    log = tl.load(logs + head * splits + parts, parts < count, float("-inf"))
    part = tl.load(partials + (head * splits + parts) * D + dims, (parts < count) & (dims < D), 0.0)
    weights = tl.exp2(log - tl.max(log))
    tl.store(out + head * D + dims, tl.sum(part * weights, 0, keep_dims=True) / tl.sum(weights), dims < D)


def splits_for(pairs: int, device: properties.Properties) -> int:
    """The most splits of a request's KV head, so that each processor has about two programs."""
    if current().batch_invariant:
        return _INVARIANT_SPLITS
    return min(max(2 * (device.multiprocessors or _INTERPRETED_PROCESSORS) // pairs, 1), _MOST_SPLITS)


def _rotated(x: Tensor, norm: Norm | None, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, -1)
    return rotate_heads(x if norm is None else norm_on_cpu(widened(x), norm), cos, sin, False).to(x.dtype)


def _in_torch(cache: KVCache, part: Attention, layer: int, qkv: list[Tensor], cos_sin: Tensor) -> Tensor:
    """Each request by itself, so that its batch changes nothing."""
    (keys, values, table), dim = cache.layer(layer), cache.page_shape[2]
    q, k, v = (each.unflatten(1, (-1, dim)) for each in qkv)
    q, k = _rotated(q, part.q_norm, cos_sin), _rotated(k, part.k_norm, cos_sin)
    for request, length in enumerate(cache.lengths.tolist()):
        newest = int(table[request, (length - 1) // PAGE]), (length - 1) % PAGE
        keys[newest], values[newest] = k[request], v[request]
        q[request] = attend_request(part, q[request, None], keys, values, table[request], length)[0]
    return q.flatten(1)


def attend(cache: KVCache, part: Attention, layer: int, qkv: list[Tensor], cos_sin: Tensor) -> Tensor:
    """Takes the projections' results, [requests, heads * D], and gives the same shape as the queries."""
    if runs_on_torch(cos_sin):
        return _in_torch(cache, part, layer, qkv, cos_sin)
    (q, k, v), (_, kv_heads, dim) = qkv, cache.page_shape
    pairs, group = len(q) * kv_heads, q.shape[1] // (kv_heads * dim)
    splits, keys = splits_for(pairs, properties.device(q.device)), min(_TILE_BYTES // (padded(dim) * q.itemsize), PAGE)
    out, window, options = q.new_empty(q.shape), min(part.window or _NO_WINDOW, _NO_WINDOW), launch_options(q.device)
    partials, logs = (q.new_empty(pairs * group * splits * size, dtype=torch.float32) for size in (dim, 1))
    norms = (part.q_norm.weight, *part.k_norm) if part.q_norm and part.k_norm else (None, None, None, 0.0)
    attend_step[pairs, splits](
        *(out, q, k, v, q.stride(0), k.stride(0), cos_sin, *norms, part.sinks, cache.directory, cache.lengths),
        *(partials, logs, layer, window, part.scale, kv_heads, group, dim, PAGE, keys),
        max(next_power_of_2(group), _WARPS),  # so that a head's norm stays within a warp
        options["PDL"] and splits == 1 and dim * q.itemsize >= 256,  # Small batches and heads lose by a prefetch.
        num_warps=_WARPS,
        num_stages=1,
        **options,
    )
    if splits > 1:
        merge_step[pairs * group, cdiv(dim, _MERGED_DIMS)](
            *(out, partials, logs, cache.lengths, splits, window, kv_heads * group, dim, keys, _MOST_SPLITS),
            _MERGED_DIMS,
            num_warps=1,
            **options,
        )
    return out
