"""`attention.paged`: attention over a block table, with no plan on the host."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.attention.block_table_op import HANDLE, PAGED
from ferrule.attention.custom_variant import NO_ARGUMENTS, CustomVariant, handle_of, spread_arguments
from ferrule.attention.problem import OWNER, whole_number
from ferrule.attention.tensor_checks import tensor
from ferrule.errors import ArgumentError, OperandError
from ferrule.launch.layers import native
from ferrule.quant.checks import positive

Scale = float | torch.Tensor | None


def _scale(name: str, value: Any) -> Any:
    """A tensor is left for the kernels to read, since reading it here would wait for the GPU."""
    if value is None:
        return 1.0
    if isinstance(value, torch.Tensor):
        if value.dtype != torch.float32 or value.numel() != 1:
            raise OperandError(f"{name} must be a number or one float32, not {value.dtype} {list(value.shape)}.")
        return value
    return value if type(value) is float and 1e-30 < value < 1e30 else positive(OWNER, name, value)


def _prefix(shared_prefix: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(shared_prefix, tuple) or len(shared_prefix) != 2:
        raise ArgumentError("shared_prefix must be a tuple of the prefix's page ids and its number of keys.")
    pages, length = tensor("shared_prefix's page ids", shared_prefix[0]), shared_prefix[1]
    if not isinstance(length, torch.Tensor):
        length = pages.new_full((), whole_number("shared_prefix's length", length, 0))
    return pages, length


def paged(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    kv_lens: torch.Tensor,
    q_indptr: torch.Tensor | None = None,
    *,
    causal: bool = True,
    kv_layout: str = "NHD",
    sm_scale: Scale = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
    shared_prefix: tuple[torch.Tensor, torch.Tensor | int] | None = None,
    variant: CustomVariant | None = None,
    variant_args: tuple[Any, ...] = (),
    pos_encoding_mode: str = "NONE",
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    o_data_type: str | torch.dtype | None = None,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    lse_base: str = "log2",
    lse_layout: str = "NH",
    disable_split_kv: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
) -> Any:
    """Attention of q, [tokens, heads, dims], over caches of [pages, slots, KV heads, dims]. It never waits for the GPU.

    Request b has `kv_lens[b]` keys, in the pages `block_table[b]`. Its queries are the rows from `q_indptr[b]` to
    `q_indptr[b + 1]`, or without `q_indptr` the row b. Returns the output; with `return_lse`, also the LSE.
    """
    scale = None
    if sm_scale is not None or q_scale is not None or k_scale is not None:
        scale = max(tensor("q", q, 3).shape[2], 1) ** -0.5 if sm_scale is None else _scale("sm_scale", sm_scale)
        if q_scale is not None or k_scale is not None:
            scale = scale * (_scale("q_scale", q_scale) * _scale("k_scale", k_scale))
    options = (
        *(causal, kv_layout, window_left, logits_soft_cap, pos_encoding_mode, rope_scale, rope_theta, o_data_type),
        *(handle_of(variant), bool(return_lse) or lse is not None, lse_base, lse_layout),
        *(disable_split_kv, enable_pdl, backend),
    )
    operands = (
        *(q, k_cache, v_cache, block_table, kv_lens, q_indptr, sinks),
        *((None, None) if shared_prefix is None else _prefix(shared_prefix)),
        *(NO_ARGUMENTS if variant_args == () else spread_arguments(variant_args)),
        *(scale, _scale("v_scale", v_scale), options, out, lse),
    )
    if is_dynamo_compiling():
        from ferrule.op.dynamo_node import call_method

        results = call_method(HANDLE, "run", *operands)
    else:
        results = native.run_operands(PAGED, *operands)
    return results if return_lse or lse is None else results[0]
