"""`flashinfer.prefill`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferrule import attention
from ferrule.attention import single_prefill_with_kv_cache
from ferrule.attention.batch import read_indptr, whole_lengths
from ferrule.compat.flashinfer.missing import missing_names, refuse_options
from ferrule.compat.flashinfer.trtllm import attend
from ferrule.compat.flashinfer.wrappers import Forwarding, engine_plan, graph_buffer

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_batch_context_with_kv_cache",
]
__getattr__ = missing_names(__name__)

# The options in FlashInfer's order, for callers that pass them by position. The wrappers differ in `sm_scale`'s place.
_PLAN_ORDER = (
    "head_dim_vo custom_mask packed_custom_mask causal pos_encoding_mode use_fp16_qk_reduction {} rope_scale "
    "rope_theta q_data_type kv_data_type o_data_type non_blocking"
)
_SCALE_FIRST, _SCALE_LAST = "sm_scale window_left logits_soft_cap", "window_left logits_soft_cap sm_scale"
_PAGED = (
    "qo_indptr paged_kv_indptr paged_kv_indices paged_kv_last_page_len num_qo_heads num_kv_heads head_dim_qk page_size"
)
_RAGGED = "qo_indptr kv_indptr num_qo_heads num_kv_heads head_dim_qk"


class BatchPrefillWithPagedKVCacheWrapper(Forwarding, attention.BatchPrefillWithPagedKVCacheWrapper):
    plan = begin_forward = engine_plan(
        attention.BatchPrefillWithPagedKVCacheWrapper.plan,
        f"{_PAGED} {_PLAN_ORDER.format(_SCALE_FIRST)}",
        "paged_kv_indices",
    )
    _forward_order = (
        f"q paged_kv_cache causal pos_encoding_mode use_fp16_qk_reduction k_scale v_scale {_SCALE_LAST} rope_scale "
        "rope_theta"
    )
    _qo_indptr_buf, _paged_kv_indptr_buf = graph_buffer("qo_indptr"), graph_buffer("kv_indptr")
    _paged_kv_indices_buf, _paged_kv_last_page_len_buf = graph_buffer("indices"), graph_buffer("lengths")
    _custom_mask_buf, _mask_indptr_buf = graph_buffer("mask"), graph_buffer("mask_starts")
    _max_total_num_rows: int | None = None
    _cached_module = property(lambda self: self._module(self._plan_from_buffers))

    def _plan_from_buffers(
        self, qo_indptr: Tensor, kv_indptr: Tensor, kv_lens: Tensor, total_rows: int, batch_size: int,
        num_qo_heads: int, num_kv_heads: int, page_size: int, in_graph_mode: bool, head_dim_qk: int, head_dim_vo: int,
        causal: bool, window_left: int = -1, fixed_split_size: int = -1, disable_split_kv: bool = False, *hints: Any,
    ) -> None:  # fmt: skip
        """The `hints` only guide FlashInfer's choice of tiles."""
        starts = read_indptr("kv_indptr", kv_indptr, batch_size, spare=True)
        keys = whole_lengths(starts, "kv_lens", kv_lens[:batch_size], page_size)
        last = keys - np.maximum(np.diff(starts) - 1, 0) * page_size
        batch = qo_indptr[: batch_size + 1], starts, self._paged_kv_indices_buf, last
        options = dict(zip(_PAGED.split(), (*batch, num_qo_heads, num_kv_heads, head_dim_qk, page_size), strict=True))
        options |= {"head_dim_vo": head_dim_vo, "causal": causal, "window_left": window_left, "seq_lens": None}
        options |= {"fixed_split_size": fixed_split_size, "disable_split_kv": disable_split_kv}
        if self._planned().problem.mask == "custom":
            size = ((np.diff(read_indptr("qo_indptr", batch[0], batch_size)) * keys + 7) // 8).sum()
            options |= {"custom_mask": None, "packed_custom_mask": self._custom_mask_buf[:size]}
        type(self).plan(self, **self._planning | options)


class BatchPrefillWithRaggedKVCacheWrapper(Forwarding, attention.BatchPrefillWithRaggedKVCacheWrapper):
    plan = begin_forward = engine_plan(
        attention.BatchPrefillWithRaggedKVCacheWrapper.plan, f"{_RAGGED} {_PLAN_ORDER.format(_SCALE_LAST)}"
    )
    _forward_order = f"q k v causal pos_encoding_mode use_fp16_qk_reduction {_SCALE_LAST} rope_scale rope_theta"


def single_prefill_with_kv_cache_return_lse(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    return single_prefill_with_kv_cache(q, k, v, return_lse=True, **options)


def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: Tensor | tuple[Tensor, Tensor],
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
    causal: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    """`attention.paged`, which needs neither the workspace, the longest lengths nor `cum_seq_lens_kv`."""
    refuse_options("trtllm_batch_context_with_kv_cache", others)
    batch = block_tables[:batch_size], seq_lens[:batch_size], cum_seq_lens_q[: batch_size + 1]
    return attend(
        query, kv_cache, batch, out, out_dtype, causal=causal, kv_layout=kv_layout,
        sm_scale=bmm1_scale, v_scale=bmm2_scale, window_left=window_left, sinks=sinks,
        lse=lse, return_lse=return_lse, enable_pdl=enable_pdl,
    )  # fmt: skip
