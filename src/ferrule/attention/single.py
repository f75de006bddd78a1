"""One request with dense keys and values, planned and run in one call."""

import math
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.attention.block_tables import paged
from ferrule.attention.index_kernels import one_request
from ferrule.attention.plan_sizing import lay_out, workspace_bytes
from ferrule.attention.plan_table import write_table
from ferrule.attention.prefill import BatchPrefillWithRaggedKVCacheWrapper
from ferrule.attention.problem import FP8_DTYPES, positive, read_dtypes, read_layout, refuse_unsupported
from ferrule.attention.tensor_checks import tensor
from ferrule.errors import OperandError
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.op.recording import is_exporting
from ferrule.op.torch_states import untraced
from ferrule.quant.checks import FLOATS
from ferrule.symbolic.trace import Inexpressible

_MASKS = "custom_mask", "packed_custom_mask"


def _attend(
    q: Any, k: Any, v: Any, layout: str, backend: str, is_decode: bool, run: dict[str, Any], **plan: Any
) -> Any:
    q, k, v = tensor("q", q, 3, dtypes=(*FLOATS, *FP8_DTYPES)), tensor("k", k, 3), tensor("v", v, 3)
    if k.dtype not in (q.dtype, *FP8_DTYPES):
        raise OperandError(f"k is {k.dtype}, but must be {q.dtype} like q, or FP8.")
    if not is_dynamo_compiling() and is_exporting():
        return _as_paged(q, k, v, layout, backend, is_decode, run | plan)
    if not is_dynamo_compiling() and not _SINGLE.needs_dispatcher((q, k, v, run["sinks"])):
        return _plan_and_run(q, k, v, layout, backend, is_decode, run, plan)
    rows = q.shape[:2]
    outputs = [New((*rows, v.shape[2]), read_dtypes(q.dtype, k.dtype, plan.get("o_data_type"))[2])]
    outputs += [New(rows, torch.float32)] * bool(run["return_lse"])
    masks = [plan.pop(name, None) for name in _MASKS]
    sinks = [each for each in [run.pop("sinks")] if each is not None]
    results = _SINGLE(
        outputs, q, k, v, *masks, layout, backend, is_decode, _as_constants(run), _as_constants(plan), *sinks
    )
    return tuple(results) if run["return_lse"] else results[0]


def _as_paged(q: Any, k: Any, v: Any, layout: str, backend: str, is_decode: bool, options: dict[str, Any]) -> Any:
    """C++ cannot plan on the host, and `paged` schedules on the device."""
    masks = [options.pop(name, None) for name in _MASKS]
    if any(each is not None for each in masks):
        raise Inexpressible("a custom mask needs a plan. Export the `run` of a planned wrapper")
    k, v = (each[:, None] if read_layout(layout) == "NHD" else each.transpose(0, 1)[:, None] for each in (k, v))
    pages, kv_lens, q_indptr = one_request(q, k.shape[0])
    return paged(q, k, v, pages, kv_lens, None if is_decode else q_indptr, backend=backend, **options)


def _as_constants(options: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, positive(name, x) if isinstance(x, torch.Tensor) else x) for name, x in options.items())


def _launch(*values: Any) -> None:
    sinks, values = (values[-1], values[:-1]) if isinstance(values[-1], torch.Tensor) else (None, values)
    *results, q, k, v, mask, packed_mask, layout, backend, is_decode, run, plan = values
    run = dict(run, sinks=sinks) | dict(zip(("out", "lse"), results, strict=False))
    _plan_and_run(
        q, k, v, layout, backend, is_decode, run, dict(plan, custom_mask=mask, packed_custom_mask=packed_mask)
    )


_SINGLE = Handwritten("attention.single_request", _launch)


@untraced
def _plan_and_run(
    q: Any, k: Any, v: Any, layout: str, backend: str, is_decode: bool, run: dict[str, Any], plan: dict[str, Any]
) -> Any:
    wrapper = BatchPrefillWithRaggedKVCacheWrapper(q.new_empty(0), layout, backend=backend)
    tokens, heads = k.shape[:2] if layout == "NHD" else (k.shape[1], k.shape[0])
    if isinstance(mask := plan.get("custom_mask"), torch.Tensor) and mask.ndim == 2 and mask.shape != (len(q), tokens):
        raise OperandError(f"custom_mask must have the shape {[len(q), tokens]}, not {list(mask.shape)}.")
    sizes: tuple[Any, ...] = [0, len(q)], [0, tokens], q.shape[1], heads, q.shape[2], v.shape[2]
    request = wrapper._read(*sizes, q_data_type=q.dtype, kv_data_type=k.dtype, **plan).request
    request = request._replace(fixed_rows=request.problem.group if is_decode else None)
    frame, schedule = lay_out(request, wrapper._backend_name, q.device, math.inf, graphs=False)
    wrapper.reset_workspace_buffer(q.new_empty(workspace_bytes(request.problem, frame), dtype=torch.uint8))
    wrapper._install(request, frame, write_table(request.problem, request.batch, schedule, frame, q.device))
    return wrapper.run(q, k, v, **run)


def single_decode_with_kv_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
    *,
    backend: str = "auto",
    sinks: torch.Tensor | None = None,
) -> Any:
    """Attention of one query, [heads, dims], over k and v: [tokens, KV heads, dims], or with HND the heads first."""
    run = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale, "return_lse": True, "sinks": sinks}
    out, lse = _attend(
        *(tensor("q", q, 2)[None], k, v, kv_layout, backend, True, run),
        pos_encoding_mode=pos_encoding_mode,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        sm_scale=sm_scale,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
    )
    return (out[0], lse[0]) if return_lse else out[0]


def single_prefill_with_kv_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    o_dtype: torch.dtype | None = None,
    custom_mask: torch.Tensor | None = None,
    packed_custom_mask: torch.Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    sinks: torch.Tensor | None = None,
    **others: Any,
) -> Any:
    """Attention of one request's queries, [queries, heads, dims]. A `custom_mask` is [queries, tokens]."""
    refuse_unsupported(**others)
    run = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale, "return_lse": return_lse, "sinks": sinks}
    return _attend(
        *(q, k, v, kv_layout, backend, False, run),
        o_data_type=o_dtype,
        custom_mask=custom_mask,
        packed_custom_mask=packed_custom_mask,
        causal=causal,
        pos_encoding_mode=pos_encoding_mode,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        sm_scale=sm_scale,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
    )
