"""Writing new tokens into a paged cache."""

from typing import Any

import torch
import triton
import triton.language as tl

from ferrule import math
from ferrule.attention import tensor_checks
from ferrule.attention.backend_choice import by_device
from ferrule.attention.index_vectors import read_starts
from ferrule.attention.online_softmax import FP_FUSION
from ferrule.attention.problem import FP8_DTYPES, positive, read_layout
from ferrule.backends.dispatcher import dispatch
from ferrule.codegen.dtypes import fp8_as_bytes, short_name
from ferrule.errors import OperandError
from ferrule.kernel.decorators import jit
from ferrule.op.backward_rules import forget_earlier_writes, is_tracked
from ferrule.op.handwritten import Handwritten
from ferrule.quant.checks import FLOATS
from ferrule.triton_api.host_math import cdiv, next_power_of_2

Tensors = tuple[torch.Tensor, ...]
_BLOCK = 1024


@triton.jit
def as_stored(values: tl.tensor, scale: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """FP8 names the cache's format where wider values go into it, and is otherwise empty."""
    if FP8 != "":
        values = math.float_to_fp8(tl.div_rn(values.to(tl.float32), tl.cast(scale, tl.float32)), FP8, True)
    return values


@triton.jit
def copy_heads(
    source: tl.tensor, target: tl.tensor, source_head: tl.tensor, target_head: tl.tensor, scale: tl.tensor,
    block: tl.tensor, heads: tl.tensor, DIMS: tl.constexpr, FP8: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    elements = block * BLOCK + tl.arange(0, BLOCK)
    head, dim, inside = (elements // DIMS).to(tl.int64), elements % DIMS, elements < heads * DIMS
    values = tl.load(source + head * source_head + dim, inside)
    tl.store(target + head * target_head + dim, as_stored(values, scale, FP8), inside)


@jit(do_not_specialize=["requests", "listed", "pages"], debug=True)  # Without `debug`, Triton drops assertions.
def append_tokens(
    k_cache: tl.tensor, v_cache: tl.tensor, k: tl.tensor, v: tl.tensor,
    batch_indices: tl.tensor, positions: tl.tensor, kv_indices: tl.tensor, kv_indptr: tl.tensor,
    k_page: tl.tensor, k_slot: tl.tensor, k_head: tl.tensor, v_page: tl.tensor, v_slot: tl.tensor, v_head: tl.tensor,
    new_k_token: tl.tensor, new_k_head: tl.tensor, new_v_token: tl.tensor, new_v_head: tl.tensor,
    k_scale: tl.tensor, v_scale: tl.tensor, requests: tl.tensor, listed: tl.tensor, pages: tl.tensor,
    HEADS: tl.constexpr, PAGE: tl.constexpr, K_DIMS: tl.constexpr, V_DIMS: tl.constexpr,
    FP8: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is tokens by blocks of their elements. A token with no page fails an assertion, and is not written."""
    token = tl.program_id(0).to(tl.int64)
    request, position = tl.load(batch_indices + token), tl.load(positions + token).to(tl.int64)
    valid = (request >= 0) & (request < requests) & (position >= 0)
    entry = tl.load(kv_indptr + request, valid, 0) + position // PAGE
    valid &= (entry >= 0) & (entry < tl.load(kv_indptr + request + 1, valid, 0)) & (entry < listed)
    page, slot = tl.load(kv_indices + entry, valid, -1).to(tl.int64), position % PAGE
    has_page = (page >= 0) & (page < pages)
    tl.device_assert(has_page | (request < 0), "an appended token has no page. Pass check=True to learn which")
    if has_page:
        k_row, v_row = k_cache + page * k_page + slot * k_slot, v_cache + page * v_page + slot * v_slot
        block = tl.program_id(1)
        copy_heads(k + token * new_k_token, k_row, new_k_head, k_head, k_scale, block, HEADS, K_DIMS, FP8, BLOCK)
        copy_heads(v + token * new_v_token, v_row, new_v_head, v_head, v_scale, block, HEADS, V_DIMS, FP8, BLOCK)


def with_dense_heads(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


@dispatch(rank=by_device)
def _append(
    out: torch.Tensor, v_cache: torch.Tensor, new: Tensors, indices: Tensors, scales: tuple[float, float]
) -> None: ...


@_append.register("triton")
def _by_kernel(
    out: torch.Tensor, v_cache: torch.Tensor, new: Tensors, indices: Tensors, scales: tuple[float, float]
) -> None:
    k, v = map(with_dense_heads, new)
    pages, page_size, heads, _ = out.shape
    elements = heads * max(k.shape[2], v.shape[2])
    block = min(next_power_of_2(elements), _BLOCK)
    append_tokens[k.shape[0], cdiv(elements, block)](
        *(fp8_as_bytes(out), fp8_as_bytes(v_cache), fp8_as_bytes(k), fp8_as_bytes(v), *indices),
        *(*out.stride()[:3], *v_cache.stride()[:3], *k.stride()[:2], *v.stride()[:2], *scales),
        *(indices[3].shape[0] - 1, indices[2].shape[0], pages, heads, page_size, k.shape[2], v.shape[2]),
        *("" if k.dtype == out.dtype else short_name(out.dtype), block),
        sanitize_overflow=False,  # `debug` would also check every 32-bit sum and product
        **FP_FUSION,
    )


def _find_slots(cache: torch.Tensor, indices: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's page, or -1 for padding, and its slot. Waits for the device, and raises if a token has no page."""
    requests, positions, page_ids, starts = (each.long() for each in indices)
    valid = (requests >= 0) & (requests < len(starts) - 1) & (positions >= 0)
    entries = starts[requests * valid] + positions // cache.shape[1]
    valid &= (entries >= 0) & (entries < starts[(requests + 1) * valid]) & (entries < len(page_ids))
    pages = torch.cat([page_ids, page_ids.new_full((1,), -1)])[torch.where(valid, entries, -1)]
    if (lost := ((pages < 0) | (pages >= len(cache))) & (requests >= 0)).any():
        token = int(lost.nonzero()[0])
        raise OperandError(
            f"Token {token} has positions = {int(positions[token])} and batch_indices = {int(requests[token])}, "
            f"for which kv_indptr and kv_indices name no page among the cache's {len(cache)}."
        )
    return pages, positions % cache.shape[1]


def put_tokens(
    cache: torch.Tensor, pages: torch.Tensor, slots: torch.Tensor, values: torch.Tensor, scale: float
) -> None:
    """In PyTorch. A token with a negative page is padding."""
    if cache.dtype in FP8_DTYPES and values.dtype != cache.dtype:
        largest = torch.finfo(cache.dtype).max
        values = (values.float() / values.new_tensor(scale, dtype=torch.float32)).clamp(-largest, largest)
    placed = pages >= 0
    fp8_as_bytes(cache)[pages[placed], slots[placed]] = fp8_as_bytes(values.to(cache.dtype))[placed]


@_append.register("torch")
def _in_torch(
    out: torch.Tensor, v_cache: torch.Tensor, new: Tensors, indices: Tensors, scales: tuple[float, float]
) -> None:
    pages, slots = _find_slots(out, indices)
    for cache, values, scale in zip((out, v_cache), new, scales, strict=True):
        put_tokens(cache, pages, slots, values, scale)


def checked_scales(new: dict[str, Any], caches: Tensors, scales: dict[str, Any]) -> tuple[float, ...]:
    """Also checks the tokens in `new`, [tokens, heads, dims], against their caches, [pages, slots, heads, dims]."""
    first, device = next(iter(new.values())), caches[0].device
    factors = tuple(positive(name, scale, 1.0) for name, scale in scales.items())
    quantizes = caches[0].dtype in FP8_DTYPES and first.dtype in FLOATS
    if factors != (1.0, 1.0) and not quantizes:
        raise OperandError(f"{' and '.join(scales)} apply only where wider tokens are written into an FP8 cache.")
    for (name, values), cache in zip(new.items(), caches, strict=True):
        tensor_checks.expect(
            f"the cache for {name}", cache, (*caches[0].shape[:3], cache.shape[3]), caches[0].dtype, device
        )
        tensor_checks.expect(
            name, values, (first.shape[0], *cache.shape[2:]), first.dtype if quantizes else cache.dtype, device
        )
        tensor_checks.require_dense_heads(f"the cache for {name}", cache)
        tensor_checks.require_writable(f"the cache for {name}", cache)
    if not caches[0].shape[1]:
        raise OperandError(
            f"The cache's pages have no slots: as [pages, slots, heads, dims] it is {list(caches[0].shape)}."
        )
    return factors


def forget_history(caches: Tensors) -> None:
    if not torch.compiler.is_compiling() and is_tracked(caches):
        forget_earlier_writes(caches)


def _write(
    new: dict[str, Any], caches: Tensors, given: Tensors, scales: dict[str, Any], check: Any, backend: str
) -> None:
    factors, tokens, device = checked_scales(new, caches, scales), next(iter(new.values())).shape[0], caches[0].device
    counts = {"batch_indices": tokens, "positions": tokens, "kv_indices": None, "kv_indptr": None}
    indices = tuple(
        tensor_checks.integers(name, x, count, device) for (name, count), x in zip(counts.items(), given, strict=False)
    )
    tensor_checks.integers("kv_last_page_len", given[4], read_starts("kv_indptr", indices[3]).shape[0] - 1)
    forget_history(caches)
    if check is None:  # The `torch` back end always checks.
        check = device.type == "cpu" and backend == "triton"
    _APPEND(caches, *new.values(), *indices, factors, bool(check), backend)


def _launch(k_cache: torch.Tensor, v_cache: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *others: Any) -> None:
    *indices, factors, check, backend = others
    if check:
        _find_slots(k_cache, tuple(indices))
    if k.numel():
        _append(k_cache, v_cache, (k, v), tuple(indices), factors, backend=backend)


_APPEND = Handwritten("attention.append", _launch)


def append_paged_kv_cache(
    append_key: torch.Tensor,
    append_value: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    paged_kv_cache: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    kv_layout: str = "NHD",
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
    check: bool | None = None,
    backend: str = "auto",
) -> None:
    """Writes token i, [KV heads, dims], at `positions[i]` of request `batch_indices[i]`. A negative request is padding.

    Into an FP8 cache, wider tokens are divided by their scale and saturate. A token with no page fails a device
    assertion. With `check`, which waits for a GPU and so is the default only on the CPU, it raises an error instead.
    """
    caches = tensor_checks.paged_views(*tensor_checks.members(paged_kv_cache), read_layout(kv_layout))
    new = {
        name: tensor_checks.tensor(name, x, 3)
        for name, x in (("append_key", append_key), ("append_value", append_value))
    }
    given = batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len
    _write(new, caches, given, {"k_scale": k_scale, "v_scale": v_scale}, check, backend)


def append_paged_mla_kv_cache(
    append_ckv: torch.Tensor,
    append_kpe: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    ckv_cache: torch.Tensor,
    kpe_cache: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    *,
    ckv_scale: float | None = None,
    kpe_scale: float | None = None,
    check: bool | None = None,
    backend: str = "auto",
) -> None:
    """`append_paged_kv_cache` for MLA, whose tokens and caches have no axis of heads."""
    new = {
        name: tensor_checks.tensor(name, x, 2)[:, None]
        for name, x in (("append_ckv", append_ckv), ("append_kpe", append_kpe))
    }
    given = batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len
    scales = {"ckv_scale": ckv_scale, "kpe_scale": kpe_scale}
    _write(new, tensor_checks.latent_views(ckv_cache, kpe_cache), given, scales, check, backend)
