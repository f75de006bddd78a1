"""`flashinfer.prefill`."""

from typing import Any

import torch
from torch import Tensor

from ferrule import attention
from ferrule.attention import single_prefill_with_kv_cache
from ferrule.compat.flashinfer.missing import missing_names, refuse_options
from ferrule.compat.flashinfer.trtllm import attend
from ferrule.compat.flashinfer.wrappers import EngineFacing, remembering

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


class BatchPrefillWithPagedKVCacheWrapper(EngineFacing, attention.BatchPrefillWithPagedKVCacheWrapper):
    plan = begin_forward = remembering(
        attention.BatchPrefillWithPagedKVCacheWrapper.plan, 8, _PLAN_ORDER.format(_SCALE_FIRST)
    )
    _forward_order = (
        f"q paged_kv_cache causal pos_encoding_mode use_fp16_qk_reduction k_scale v_scale {_SCALE_LAST} rope_scale "
        "rope_theta"
    )


class BatchPrefillWithRaggedKVCacheWrapper(EngineFacing, attention.BatchPrefillWithRaggedKVCacheWrapper):
    plan = begin_forward = remembering(
        attention.BatchPrefillWithRaggedKVCacheWrapper.plan, 5, _PLAN_ORDER.format(_SCALE_LAST)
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
    bmm1_scale: float,
    bmm2_scale: float,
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
