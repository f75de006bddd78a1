"""`flashinfer.prefill`."""

from typing import Any

import torch
from torch import Tensor

from ferrule import attention
from ferrule.attention import single_prefill_with_kv_cache
from ferrule.compat.flashinfer.missing import missing_names, refuse_options
from ferrule.compat.flashinfer.trtllm import keys_and_values
from ferrule.compat.flashinfer.wrappers import EngineFacing, remembering

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_batch_context_with_kv_cache",
]
__getattr__ = missing_names(__name__)


class BatchPrefillWithPagedKVCacheWrapper(EngineFacing, attention.BatchPrefillWithPagedKVCacheWrapper):
    plan = begin_forward = remembering(attention.BatchPrefillWithPagedKVCacheWrapper.plan)


class BatchPrefillWithRaggedKVCacheWrapper(EngineFacing, attention.BatchPrefillWithRaggedKVCacheWrapper):
    plan = begin_forward = remembering(attention.BatchPrefillWithRaggedKVCacheWrapper.plan)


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
    return attention.paged(
        query, *keys_and_values(kv_cache), *batch, causal=causal, kv_layout=kv_layout,
        sm_scale=bmm1_scale, v_scale=bmm2_scale, window_left=window_left, sinks=sinks, o_data_type=out_dtype, out=out,
        lse=lse, return_lse=return_lse, enable_pdl=enable_pdl,
    )  # fmt: skip
