"""`flashinfer.decode`."""

from typing import Any

import torch
from torch import Tensor

from ferrule import attention
from ferrule.attention import single_decode_with_kv_cache
from ferrule.compat.flashinfer.block_tables import attend
from ferrule.compat.flashinfer.missing import missing_names, refuse_options
from ferrule.compat.flashinfer.wrappers import EngineFacing

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
]
__getattr__ = missing_names(__name__)


class BatchDecodeWithPagedKVCacheWrapper(EngineFacing, attention.BatchDecodeWithPagedKVCacheWrapper):
    pass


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
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    *,
    global_override_indptr_cpu: Tensor | None = None,
    **options: Any,
) -> None:
    """`plan`, which reads the host's copy of `indptr` if there is one."""
    starts = indptr if global_override_indptr_cpu is None else global_override_indptr_cpu[: len(last_page_len) + 1]
    options |= {"pos_encoding_mode": pos_encoding_mode, "window_left": window_left, "logits_soft_cap": logits_soft_cap}
    # Not `self.plan`, which an engine may have replaced with this function.
    EngineFacing.plan(self, starts, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, **options)


def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: Tensor | tuple[Tensor, Tensor],
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: float = 1.0,
    bmm2_scale: float = 1.0,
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
    refuse_options(
        "trtllm_batch_decode_with_kv_cache",
        others,
        backend="auto",
        o_scale=1,
        cp_world=1,
        uses_shared_paged_kv_idx=True,
    )
    if cum_seq_lens_q is None and q_len_per_req not in (None, 1):
        cum_seq_lens_q = torch.arange(
            0, (len(seq_lens) + 1) * q_len_per_req, q_len_per_req, dtype=torch.int32, device=query.device
        )
    return attend(
        *(query, kv_cache, block_tables, seq_lens, cum_seq_lens_q),
        sm_scale=bmm1_scale,
        v_scale=bmm2_scale,
        window_left=window_left,
        kv_layout=kv_layout,
        out=out,
        out_dtype=out_dtype,
        sinks=sinks,
        lse=lse,
        return_lse=return_lse,
        enable_pdl=enable_pdl,
    )
