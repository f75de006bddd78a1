"""Decoding: each request has one query, or the same few."""

from typing import Any

import numpy as np
import torch

from ferrule.attention import batch as batches
from ferrule.attention.custom_variant import CustomVariant, spread_arguments
from ferrule.attention.plan_sizing import Request, read_split
from ferrule.attention.problem import is_fp8, read_problem, refuse_unsupported, whole_number
from ferrule.attention.tensor_checks import members
from ferrule.attention.wrapper import PlanArguments, Wrapper, plan_methods
from ferrule.errors import ArgumentError

DType = str | torch.dtype | None


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """Attention of a batch's newest tokens over a paged cache. `plan` once for each step, and `run` for each layer."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: torch.Tensor | None = None,
        paged_kv_indices_buffer: torch.Tensor | None = None,
        paged_kv_last_page_len_buffer: torch.Tensor | None = None,
        backend: str = "auto",
        **others: Any,
    ) -> None:
        refuse_unsupported(**others)
        buffers = {
            "kv_indptr": ("paged_kv_indptr_buffer", paged_kv_indptr_buffer),
            "indices": ("paged_kv_indices_buffer", paged_kv_indices_buffer),
            "lengths": ("paged_kv_last_page_len_buffer", paged_kv_last_page_len_buffer),
        }
        super().__init__(float_workspace_buffer, kv_layout, backend, buffers if use_cuda_graph else None)
        self.use_tensor_cores = use_tensor_cores

    def _read(
        self,
        /,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        last_page_len: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType = None,
        kv_data_type: DType = None,
        o_data_type: DType = None,
        data_type: DType = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        *,
        seq_lens: torch.Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        num_pages: int | None = None,
        variant: CustomVariant | None = None,
        **others: Any,
    ) -> PlanArguments:
        queries = whole_number("q_len_per_req", q_len_per_req, 1, 65536)
        q_data_type = q_data_type or (data_type if data_type and not is_fp8(data_type) else torch.float16)
        options = {
            "q_data_type": q_data_type,
            "kv_data_type": kv_data_type or data_type,
            "o_data_type": o_data_type,
            "pos_encoding_mode": pos_encoding_mode,
            "rope_scale": rope_scale,
            "rope_theta": rope_theta,
            "sm_scale": sm_scale,
            "window_left": window_left,
            "logits_soft_cap": logits_soft_cap,
            "variant": variant,
            **others,
        }
        heads, mask = (num_qo_heads, num_kv_heads), "causal" if queries > 1 else "none"
        page_size = whole_number("page_size", page_size)
        problem = read_problem(heads, (head_dim, None), page_size, self._layout, mask, options)
        indptr, indices, last_page_len = batches.fetch_together(self.device, indptr, indices, last_page_len)
        starts = batches.read_indptr("indptr", indptr)
        last = batches.read_ints("last_page_len", last_page_len, len(starts) - 1)
        lengths = batches.lengths_from_last_pages(starts, "last_page_len", last, page_size)
        query_starts = np.arange(0, len(starts) * queries, queries)
        batch = batches.paged(query_starts, starts, lengths, indices, "indices", num_pages)
        batches.check_lengths(batch, seq_lens)
        request = Request(
            problem, batch, read_split(fixed_split_size, disable_split_kv, page_size), queries * problem.group
        )
        return PlanArguments(
            request, {"kv_indptr": starts, "indices": batch.page_ids, "lengths": last}, non_blocking, queries
        )

    plan, workspace_size = plan_methods(_read)

    def run(
        self,
        q: torch.Tensor,
        paged_kv_cache: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        q_len_per_req: int | None = None,
        sinks: torch.Tensor | None = None,
        variant_args: tuple[Any, ...] = (),
        **others: Any,
    ) -> Any:
        """The output, as [queries, heads, dims]; with `return_lse`, also the LSE in base 2."""
        if q_len_per_req is not None and self._declared not in (None, q_len_per_req):
            raise ArgumentError(
                f"q_len_per_req is {q_len_per_req}, but the plan has {self._declared}. Pass it to plan()."
            )
        k, v = members(paged_kv_cache)
        plain = q_scale is None and k_scale is None and v_scale is None and sinks is None and variant_args == ()
        if plain and lse is None and enable_pdl is None and window_left is None and not (return_lse or others):
            return self._run(q, None, k, v, out)[0]
        style = self._style(return_lse or lse is not None, enable_pdl, window_left, others)
        more = sinks, *spread_arguments(variant_args)
        results = self._run(q, None, k, v, out, lse, self._scales(q_scale, k_scale, v_scale), style, more)
        return results if return_lse else results[0]
