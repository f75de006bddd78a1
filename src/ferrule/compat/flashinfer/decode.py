"""`flashinfer.decode`."""

from typing import Any

import torch
from torch import Tensor

from ferrule import attention
from ferrule.attention import single_decode_with_kv_cache
from ferrule.compat.flashinfer.missing import missing_names, refuse_options
from ferrule.compat.flashinfer.trtllm import attend
from ferrule.compat.flashinfer.wrappers import Forwarding, by_keyword, engine_plan
from ferrule.errors import OperandError

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
]
__getattr__ = missing_names(__name__)

# The arguments in FlashInfer's order, for callers that pass them by position.
_PLAN_ORDER = (
    "indptr indices last_page_len num_qo_heads num_kv_heads head_dim page_size "
    "pos_encoding_mode window_left logits_soft_cap q_data_type kv_data_type o_data_type data_type sm_scale rope_scale "
    "rope_theta non_blocking block_tables seq_lens fixed_split_size disable_split_kv q_len_per_req"
)
_FAST_PLAN_ORDER = (
    "pos_encoding_mode window_left logits_soft_cap q_data_type kv_data_type data_type sm_scale rope_scale rope_theta "
    "non_blocking fixed_split_size disable_split_kv q_len_per_req"
)


class BatchDecodeWithPagedKVCacheWrapper(Forwarding, attention.BatchDecodeWithPagedKVCacheWrapper):
    plan = begin_forward = engine_plan(attention.BatchDecodeWithPagedKVCacheWrapper.plan, _PLAN_ORDER, "indices")
    _forward_order = (
        "q paged_kv_cache pos_encoding_mode q_scale k_scale v_scale window_left logits_soft_cap sm_scale rope_scale "
        "rope_theta"
    )


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    *more: Any,
    global_override_indptr_cpu: Tensor | None = None,
    **options: Any,
) -> None:
    """`plan`, which reads the host's copy of `indptr` if there is one."""
    starts = indptr if global_override_indptr_cpu is None else global_override_indptr_cpu[: len(last_page_len) + 1]
    sizes, options = (num_qo_heads, num_kv_heads, head_dim, page_size), by_keyword(_FAST_PLAN_ORDER, more, options)
    # Not `self.plan`, which an engine may have replaced with this function.
    BatchDecodeWithPagedKVCacheWrapper.plan(self, starts, indices, last_page_len, *sizes, **options)


def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: Tensor | tuple[Tensor, Tensor],
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    sinks: Tensor | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    """`attention.paged`, which needs neither the workspace nor the longest lengths."""
    refuse_options("trtllm_batch_decode_with_kv_cache", others)
    if cum_seq_lens_q is None and q_len_per_req is not None and q_len_per_req != 1:
        if len(query) != len(seq_lens) * q_len_per_req:
            raise OperandError(
                f"query has {len(query)} rows, but there are {len(seq_lens)} requests, and q_len_per_req is "
                f"{q_len_per_req}."
            )
        cum_seq_lens_q = torch.arange(len(seq_lens) + 1, dtype=torch.int32, device=query.device) * q_len_per_req
    return attend(
        query, kv_cache, (block_tables, seq_lens, cum_seq_lens_q), out, out_dtype, kv_layout=kv_layout,
        sm_scale=bmm1_scale, v_scale=bmm2_scale, window_left=window_left, sinks=sinks,
        lse=lse, return_lse=return_lse, enable_pdl=enable_pdl,
    )  # fmt: skip
