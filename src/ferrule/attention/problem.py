"""The options of a plan that do not depend on the batch: heads, dtypes and the variant's options."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from ferrule.attention.custom_variant import CustomVariant, handle_of
from ferrule.attention.kernel_groups import HeadShape
from ferrule.errors import ArgumentError
from ferrule.op.backward_rules import is_tracked
from ferrule.quant import checks
from ferrule.quant.checks import FLOATS

OWNER = "attention"
MAX_HEAD_DIM = 256
MAX_LATENT_DIM, MAX_POSITIONAL_DIM = 512, 64
MAX_INDEX = 2**31 - 2**20  # the table has 32-bit words, and a block may reach past its KV split
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Problem(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int  # for MLA, the latent dims
    value_dim: int
    page_size: int  # 0 for ragged keys
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype
    sm_scale: float
    layout: str = "NHD"
    positional_dim: int = 0  # MLA's second part
    mask: str = "none"  # or "causal", "custom", "items"
    positions: str = "NONE"
    window: int = -1
    cap: float = 0.0
    rope_scale: float = 1.0
    rope_theta: float = 1e4
    variant: str = ""  # the handle of a `CustomVariant`

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def mma_dtype(self) -> torch.dtype:
        """What the kernels multiply in. FP8 queries are widened to the output's dtype."""
        return self.out_dtype if self.q_dtype in FP8_DTYPES else self.q_dtype

    @property
    def is_latent(self) -> bool:
        return self.positional_dim > 0

    @property
    def parts(self) -> tuple[int, int]:
        """The sizes of the two parts in which a kernel loads a head of q or k."""
        if self.is_latent:
            return self.head_dim, self.positional_dim
        if self.positions == "ROPE_LLAMA":
            return self.head_dim // 2, self.head_dim // 2
        first = 1 << (self.head_dim.bit_length() - 1)
        return (first, self.head_dim - first) if 16 <= first < self.head_dim <= 1.5 * first else (self.head_dim, 0)

    @property
    def head_shape(self) -> HeadShape:
        first, rest = self.parts
        rope = self.positions == "ROPE_LLAMA"
        return HeadShape(self.group, self.page_size, first, rest, self.value_dim, self.is_latent, rope)


def whole_number(name: str, value: Any, least: int = 1, most: int = MAX_INDEX) -> int:
    if type(value) is int and least <= value <= most:
        return value
    return checks.whole_number(OWNER, name, value, least, most)


def positive(name: str, value: Any, default: float | None = None) -> float:
    """A tensor of one element counts as its value."""
    if value is None and default is not None:
        return default
    if type(value) in (float, int) and 1e-30 < value < 1e30:
        return float(value)
    if is_tracked([value]):
        raise ArgumentError(f"{OWNER}: {name} requires grad, but is read as a number. Detach it.")
    is_one_value = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta
    return checks.positive(OWNER, name, value.item() if is_one_value else value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    return checks.chosen(OWNER, name, value, {choice: choice for choice in choices})


def read_layout(kv_layout: Any) -> str:
    return one_of("kv_layout", kv_layout, ("NHD", "HND"))


def read_window(window_left: Any) -> int:
    """Clamped to the longest sequence, since some callers spell "no window" as the largest integer."""
    return min(whole_number("window_left", window_left, -1, 2**63), MAX_INDEX // 2)


def _dtype(name: str, value: Any, allowed: tuple[torch.dtype, ...]) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise ArgumentError(f"{name} must be one of {', '.join(map(str, allowed))}, not {value!r}.")
    return dtype


def is_fp8(dtype: Any) -> bool:
    return (getattr(torch, dtype, None) if isinstance(dtype, str) else dtype) in FP8_DTYPES


def read_dtypes(q: Any, kv: Any, out: Any) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    """The cache's and the output's dtype default to the queries'. FP8 queries need a cache in their format."""
    q = _dtype("q_data_type", q, (*FLOATS, *FP8_DTYPES))
    if q in FP8_DTYPES:
        return q, _dtype("kv_data_type", kv or q, (q,)), _dtype("o_data_type", out or torch.bfloat16, FLOATS)
    return q, _dtype("kv_data_type", kv or q, (q, *FP8_DTYPES)), _dtype("o_data_type", out or q, FLOATS)


def read_problem(
    heads: tuple[Any, Any], dims: tuple[Any, Any], page_size: int, layout: str, mask: str, options: dict[str, Any]
) -> Problem:
    """Takes the dtypes and the variant's options out of `plan`'s keywords, and refuses whatever is left."""
    values = *heads, *dims, page_size, layout, mask, *options.values()
    is_plain = _PLAIN_TYPES.issuperset(map(type, values))
    return (_known_problem if is_plain else _read_problem)(tuple(options), *values)


def _read_problem(names: tuple[str, ...], *values: Any) -> Problem:
    heads, dims, (page_size, layout, mask) = values[:2], values[2:4], values[4:7]
    options = dict(zip(names, values[7:], strict=True))
    q_heads, kv_heads = whole_number("num_qo_heads", heads[0], 1, 4096), whole_number("num_kv_heads", heads[1])
    if q_heads % kv_heads:
        raise ArgumentError(f"num_qo_heads ({q_heads}) must be a multiple of num_kv_heads ({kv_heads}).")
    head_dim = whole_number("head_dim", dims[0], 1, MAX_HEAD_DIM)
    positions = one_of("pos_encoding_mode", options.pop("pos_encoding_mode"), ("NONE", "ROPE_LLAMA", "ALIBI"))
    if positions == "ROPE_LLAMA" and head_dim % 2:
        raise ArgumentError(f"ROPE_LLAMA rotates pairs, so head_dim must be even, not {head_dim}.")
    problem = Problem(
        q_heads,
        kv_heads,
        head_dim,
        head_dim if dims[1] is None else whole_number("head_dim_vo", dims[1], 1, MAX_HEAD_DIM),
        page_size,
        *read_dtypes(*(options.pop(name, None) for name in ("q_data_type", "kv_data_type", "o_data_type"))),
        positive("sm_scale", options.pop("sm_scale", None), head_dim**-0.5),
        layout,
        mask=mask,
        positions=positions,
        window=read_window(options.pop("window_left", -1)),
        cap=positive("logits_soft_cap", options.pop("logits_soft_cap", None) or None, 0.0),
        rope_scale=positive("rope_scale", options.pop("rope_scale", None), 1.0),
        rope_theta=positive("rope_theta", options.pop("rope_theta", None), 1e4),
        variant=handle_of(options.pop("variant", None)),
    )
    refuse_unsupported(**options)
    return problem


_known_problem = functools.lru_cache(maxsize=256, typed=True)(_read_problem)
_PLAIN_TYPES = {int, float, bool, str, type(None), torch.dtype, CustomVariant}

# FlashInfer's options that ferrule lacks, each with the value that leaves it off.
_IDLE: dict[str, Any] = {
    **dict.fromkeys(("jit_args", "jit_kwargs", "block_tables", "seq_lens_q", "uniform_q_len", "v_indptr", "o_indptr")),
    **dict.fromkeys(("max_token_per_sequence", "max_sequence_kv", "kv_cache_sf", "o_scale")),
    **dict.fromkeys(("scale_q", "scale_k", "scale_v", "skip_softmax_threshold_scale_factor", "profiler_buffer")),
    **dict.fromkeys(("kv_len", "page_table", "ckv_scale_arr", "bmm1_scale", "bmm2_scale")),
    **dict.fromkeys(("use_fp16_qk_reduction", "use_fp16_softmax", "use_profiler", "use_sinks", "skip_softmax"), False),
    **dict.fromkeys(("is_causal", "has_sinks", "qo_indptr_cpu", "kv_indptr_cpu", "max_total_num_rows")),
    **dict.fromkeys(("use_token_head_sf", "v_sf_swizzled", "variant_owns_mask"), False),
    "window_right": -1,
}


def refuse_unsupported(**options: Any) -> None:
    for name, value in options.items():
        if name not in _IDLE:
            raise ArgumentError(f"There is no option {name!r}.")
        if value is not None and value is not _IDLE[name]:
            raise ArgumentError(f"ferrule.attention does not support {name}. Leave it at {_IDLE[name]}.")
