"""Prefill: each request has any number of queries, the last of which lines up with its last key."""

from typing import Any

import torch

from ferrule.attention import batch as batches
from ferrule.attention.batch import Batch
from ferrule.attention.custom_variant import spread_arguments
from ferrule.attention.plan_sizing import Request, read_split
from ferrule.attention.problem import read_problem, refuse_unsupported, whole_number
from ferrule.attention.tensor_checks import members
from ferrule.attention.wrapper import PlanArguments, Wrapper, plan_methods
from ferrule.errors import ArgumentError

Buffer = torch.Tensor | None


class _Prefill(Wrapper):
    def _request(
        self,
        batch: Batch,
        heads: tuple[int, int],
        head_dim_qk: int,
        page_size: int,
        /,
        head_dim_vo: int | None = None,
        custom_mask: Buffer = None,
        packed_custom_mask: Buffer = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        *surplus: Any,
        prefix_len_ptr: Buffer = None,
        token_pos_in_items_ptr: Buffer = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Buffer = None,
        seq_lens: Buffer = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        **others: Any,
    ) -> Request:
        if surplus:
            raise ArgumentError("Pass the options after pos_encoding_mode by keyword.")
        batches.check_lengths(batch, seq_lens)
        mask, has_mask = "causal" if causal else "none", custom_mask is not None or packed_custom_mask is not None
        if prefix_len_ptr is not None:
            if has_mask:
                raise ArgumentError("prefix_len_ptr selects multi-item scoring, which cannot have a custom mask too.")
            items = prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr
            mask, batch = "items", batches.with_items(batch, *items)
        elif token_pos_in_items_ptr is not None or max_item_len_ptr is not None:
            raise ArgumentError("token_pos_in_items_ptr and max_item_len_ptr need prefix_len_ptr.")
        elif has_mask:
            mask, batch = "custom", batches.with_mask(batch, custom_mask, packed_custom_mask, self.device)
        options = {"q_data_type": "float16", "pos_encoding_mode": pos_encoding_mode, **others}
        problem = read_problem(heads, (head_dim_qk, head_dim_vo), page_size, self._layout, mask, options)
        return Request(problem, batch, read_split(fixed_split_size, disable_split_kv, page_size), None)

    def _attend(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Buffer = None,
        lse: Buffer = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Buffer = None,
        variant_args: tuple[Any, ...] = (),
        **others: Any,
    ) -> Any:
        style = self._style(return_lse or lse is not None, enable_pdl, window_left, others, lse_base, lse_layout)
        more = sinks, *spread_arguments(variant_args)
        results = self._run(q, None, k, v, out, lse, self._scales(q_scale, k_scale, v_scale), style, more)
        return results if return_lse else results[0]


class BatchPrefillWithPagedKVCacheWrapper(_Prefill):
    """Attention of a batch's prompts, or pieces of them, over a paged cache. docs/attention.md is the guide."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Buffer = None,
        paged_kv_indptr_buf: Buffer = None,
        paged_kv_indices_buf: Buffer = None,
        paged_kv_last_page_len_buf: Buffer = None,
        custom_mask_buf: Buffer = None,
        mask_indptr_buf: Buffer = None,
        backend: str = "auto",
        **others: Any,
    ) -> None:
        refuse_unsupported(**others)
        buffers = {
            "qo_indptr": ("qo_indptr_buf", qo_indptr_buf),
            "kv_indptr": ("paged_kv_indptr_buf", paged_kv_indptr_buf),
            "indices": ("paged_kv_indices_buf", paged_kv_indices_buf),
            "lengths": ("paged_kv_last_page_len_buf", paged_kv_last_page_len_buf),
            "mask": ("custom_mask_buf", custom_mask_buf),
            "mask_starts": ("mask_indptr_buf", mask_indptr_buf),
        }
        super().__init__(float_workspace_buffer, kv_layout, backend, buffers if use_cuda_graph else None)

    def _read(
        self,
        /,
        qo_indptr: torch.Tensor,
        paged_kv_indptr: torch.Tensor,
        paged_kv_indices: torch.Tensor,
        paged_kv_last_page_len: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        *more: Any,
        non_blocking: bool = True,
        num_pages: int | None = None,
        **options: Any,
    ) -> PlanArguments:
        page_size = whole_number("page_size", page_size)
        qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len = batches.fetch_together(
            self.device, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        )
        queries = batches.read_indptr("qo_indptr", qo_indptr, from_zero=True)
        starts = batches.read_indptr("paged_kv_indptr", paged_kv_indptr, len(queries) - 1)
        last = batches.read_ints("paged_kv_last_page_len", paged_kv_last_page_len, len(queries) - 1)
        lengths = batches.lengths_from_last_pages(starts, "paged_kv_last_page_len", last, page_size)
        batch = batches.paged(queries, starts, lengths, paged_kv_indices, "paged_kv_indices", num_pages)
        request = self._request(batch, (num_qo_heads, num_kv_heads), head_dim_qk, page_size, *more, **options)
        copied = {"qo_indptr": queries, "kv_indptr": starts, "indices": batch.page_ids, "lengths": last}
        return PlanArguments(request, copied, non_blocking)

    plan, workspace_size = plan_methods(_read)

    def run(self, q: torch.Tensor, paged_kv_cache: torch.Tensor | tuple[torch.Tensor, ...], **options: Any) -> Any:
        """The output, as [queries, heads, dims]; with `return_lse`, also the LSE."""
        k, v = members(paged_kv_cache)
        return self._attend(q, k, v, **options) if options else self._run(q, None, k, v)[0]


class BatchPrefillWithRaggedKVCacheWrapper(_Prefill):
    """Prefill attention over ragged keys and values: the requests' tokens, concatenated."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Buffer = None,
        kv_indptr_buf: Buffer = None,
        custom_mask_buf: Buffer = None,
        mask_indptr_buf: Buffer = None,
        backend: str = "auto",
        **others: Any,
    ) -> None:
        refuse_unsupported(**others)
        buffers = {
            "qo_indptr": ("qo_indptr_buf", qo_indptr_buf),
            "kv_indptr": ("kv_indptr_buf", kv_indptr_buf),
            "mask": ("custom_mask_buf", custom_mask_buf),
            "mask_starts": ("mask_indptr_buf", mask_indptr_buf),
        }
        super().__init__(float_workspace_buffer, kv_layout, backend, buffers if use_cuda_graph else None)

    def _read(
        self,
        /,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        *more: Any,
        non_blocking: bool = True,
        **options: Any,
    ) -> PlanArguments:
        qo_indptr, kv_indptr = batches.fetch_together(self.device, qo_indptr, kv_indptr)
        queries = batches.read_indptr("qo_indptr", qo_indptr, from_zero=True)
        starts = batches.read_indptr("kv_indptr", kv_indptr, len(queries) - 1)
        request = self._request(
            batches.ragged(queries, starts), (num_qo_heads, num_kv_heads), head_dim_qk, 0, *more, **options
        )
        return PlanArguments(request, {"qo_indptr": queries, "kv_indptr": starts}, non_blocking)

    plan, workspace_size = plan_methods(_read)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
        """The output, as [queries, heads, dims]; with `return_lse`, also the LSE."""
        return self._attend(q, k, v, **options) if options else self._run(q, None, k, v)[0]
