"""Multi-head latent attention (MLA): all heads share one compressed cache, which is both key and value."""

from typing import Any, NamedTuple

import torch

from ferrule.attention import batch as batches
from ferrule.attention.custom_variant import NO_ARGUMENTS
from ferrule.attention.plan_sizing import Request, read_split
from ferrule.attention.problem import (
    MAX_LATENT_DIM,
    MAX_POSITIONAL_DIM,
    Problem,
    one_of,
    positive,
    read_dtypes,
    refuse_unsupported,
    whole_number,
)
from ferrule.attention.tensor_checks import tensor
from ferrule.attention.wrapper import PlanArguments, Wrapper, plan_methods
from ferrule.errors import ArgumentError, OperandError

Buffer = torch.Tensor | None
Parts = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None


class MLAPlanMetadata(NamedTuple):
    """The batch of an MLA plan. `kv_len_arr` has whole lengths, not last-page lengths."""

    qo_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor
    kv_len_arr: torch.Tensor

    @classmethod
    def csr(
        cls, qo_indptr: torch.Tensor, kv_indptr: torch.Tensor, kv_indices: torch.Tensor, kv_len_arr: torch.Tensor
    ) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)


class _Declared(NamedTuple):
    query_layout: str | None = None
    kv_cache_layout: str | None = None
    lse_mode: str = "none"
    pdl: bool | None = None


def _parts(name: str, given: Any, apart: tuple[Any, Any], latent_dim: int, declared: str | None) -> tuple[Any, Any]:
    """The latent and the positional part, from either way of passing them."""
    if given is not None and (apart[0] is not None or apart[1] is not None):
        raise ArgumentError(f"Pass either {name} or its two parts by their own names, not both.")
    joined = isinstance(given, torch.Tensor)
    if declared is not None and joined != (declared == "packed"):
        raise OperandError(
            f"The plan's {name}_layout is {declared!r}, but {name} is {'one tensor' if joined else 'a pair'}."
        )
    if joined:
        return tensor(name, given, 3)[..., :latent_dim], given[..., latent_dim:]
    if given is not None and (not isinstance(given, tuple) or len(given) != 2):
        raise OperandError(f"{name} must be a tensor or a tuple of two, not a {type(given).__name__}.")
    return given or apart


class BatchMLAPagedAttentionWrapper(Wrapper):
    """The score is sm_scale * (q_nope . ckv + q_pe . kpe), and ckv is the value. The caller applies RoPE."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Buffer = None,
        kv_indptr: Buffer = None,
        kv_indices: Buffer = None,
        kv_len_arr: Buffer = None,
        backend: str = "auto",
    ) -> None:
        buffers = {
            "qo_indptr": ("qo_indptr", qo_indptr),
            "kv_indptr": ("kv_indptr", kv_indptr),
            "indices": ("kv_indices", kv_indices),
            "lengths": ("kv_len_arr", kv_len_arr),
        }
        super().__init__(float_workspace_buffer, "NHD", backend, buffers if use_cuda_graph else None)

    def _read(
        self,
        /,
        qo_indptr: Buffer = None,
        kv_indptr: Buffer = None,
        kv_indices: Buffer = None,
        kv_len_arr: Buffer = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool = False,
        sm_scale: float | None = None,
        q_data_type: str | torch.dtype | None = None,
        kv_data_type: str | torch.dtype | None = None,
        *,
        metadata: MLAPlanMetadata | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: str | torch.dtype | None = None,
        enable_pdl: bool | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        num_pages: int | None = None,
        **others: Any,
    ) -> PlanArguments:
        refuse_unsupported(**others)
        given: tuple[Any, ...] = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        if metadata is not None and (
            not isinstance(metadata, MLAPlanMetadata) or any(each is not None for each in given)
        ):
            raise ArgumentError("metadata must come from MLAPlanMetadata.csr, and replaces the four index arguments.")
        given = metadata or given
        latent_dim = whole_number("head_dim_ckv", head_dim_ckv, 1, MAX_LATENT_DIM)
        problem = Problem(
            whole_number("num_heads", num_heads, 1, 4096),
            1,
            latent_dim,
            latent_dim,
            whole_number("page_size", page_size),
            *read_dtypes(q_data_type, kv_data_type, output_dtype),
            positive("sm_scale", sm_scale),
            positional_dim=whole_number("head_dim_kpe", head_dim_kpe, 1, MAX_POSITIONAL_DIM),
            mask="causal" if causal else "none",
        )
        layouts = {"query_layout": query_layout, "kv_cache_layout": kv_cache_layout}
        forms = [None if form is None else one_of(name, form, ("packed", "split")) for name, form in layouts.items()]
        declared = _Declared(forms[0], forms[1], one_of("lse_mode", lse_mode, ("none", "base2", "basee")), enable_pdl)
        given = tuple(batches.fetch_together(self.device, *given))
        queries = batches.read_indptr("qo_indptr", given[0], from_zero=True)
        starts = batches.read_indptr("kv_indptr", given[1], len(queries) - 1, spare=True)
        lengths = batches.whole_lengths(starts, "kv_len_arr", given[3], problem.page_size)
        batch = batches.paged(queries, starts, lengths, given[2], "kv_indices", num_pages)
        split = read_split(fixed_split_size, disable_split_kv, problem.page_size)
        copied = {"qo_indptr": queries, "kv_indptr": starts, "indices": batch.page_ids, "lengths": lengths}
        return PlanArguments(Request(problem, batch, split, problem.q_heads), copied, declared=declared)

    plan, workspace_size = plan_methods(_read)

    def run(
        self,
        q_nope: Buffer = None,
        q_pe: Buffer = None,
        ckv_cache: Buffer = None,
        kpe_cache: Buffer = None,
        out: Buffer = None,
        lse: Buffer = None,
        return_lse: bool = False,
        *,
        return_lse_base_on_e: bool = False,
        query: Parts = None,
        kv_cache: Parts = None,
        ckv_scale: float | None = None,
        kpe_scale: float | None = None,
        sinks: Buffer = None,
        **others: Any,
    ) -> Any:
        """The output, as [queries, heads, head_dim_ckv]; with `return_lse`, also the LSE."""
        if others:
            refuse_unsupported(**others)
        latent_dim, declared = (self._problem or self._planned().problem).head_dim, self._declared
        if query is not None or declared.query_layout:
            q_nope, q_pe = _parts("query", query, (q_nope, q_pe), latent_dim, declared.query_layout)
        if kv_cache is not None or declared.kv_cache_layout:
            ckv_cache, kpe_cache = _parts(
                "kv_cache", kv_cache, (ckv_cache, kpe_cache), latent_dim, declared.kv_cache_layout
            )
        plain = ckv_scale is None and kpe_scale is None and sinks is None
        if plain and lse is None and declared.pdl is None and not (return_lse or return_lse_base_on_e):
            return self._run(q_nope, q_pe, ckv_cache, kpe_cache, out)[0]
        if return_lse_base_on_e and declared.lse_mode == "base2":
            raise ArgumentError("return_lse_base_on_e is True, but the plan's lse_mode is 'base2'.")
        latent, positional = positive("ckv_scale", ckv_scale, 1.0), positive("kpe_scale", kpe_scale, 1.0)
        scales = self._usual_scales[0] * latent, None if positional == latent else positional / latent, latent
        natural = bool(return_lse_base_on_e) or declared.lse_mode == "basee"
        style = bool(return_lse) or lse is not None, natural, False, declared.pdl
        results = self._run(q_nope, q_pe, ckv_cache, kpe_cache, out, lse, scales, style, (sinks, *NO_ARGUMENTS))
        return results if return_lse else results[0]
