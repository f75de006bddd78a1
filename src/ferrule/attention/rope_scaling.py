"""RoPE for long contexts: a cos and sin cache from a model's config, and Llama 3's frequencies without a cache."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ferrule.attention import positions, rope
from ferrule.attention.problem import one_of, positive, whole_number
from ferrule.errors import ArgumentError

# Each type's keys, beside those that all have.
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
}
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")


def _band(low_freq_factor: Any, high_freq_factor: Any, context: float) -> positions.Band:
    low, high = positive("low_freq_factor", low_freq_factor), positive("high_freq_factor", high_freq_factor)
    if high < low:
        raise ArgumentError(f"high_freq_factor ({high}) must not be below low_freq_factor ({low}).")
    return low / context, high / context


def _yarn_slowed(given: Mapping[str, Any], dims: int, theta: float, context: float) -> torch.Tensor:
    """How much of the scaling each pair gets: none if it turns `beta_fast` times in the original context, or more."""
    if theta <= 1:
        raise ArgumentError(f"YaRN needs a rope_theta above 1, not {theta}.")
    fast, slow = (
        dims / 2 * math.log(context / (math.tau * positive(name, given.get(name), default)), theta)
        for name, default in (("beta_fast", 32.0), ("beta_slow", 1.0))
    )
    if given.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, dims - 1)
    return ((torch.arange(dims // 2, dtype=torch.float64, device="cpu") - fast) / (slow - fast or 1e-3)).clamp(0, 1)


def _yarn_magnitude(given: Mapping[str, Any], factor: float) -> float:
    growth, above, below = 0.1 * math.log(max(factor, 1)), given.get("mscale"), given.get("mscale_all_dim")
    usual = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return positive("attention_factor", given.get("attention_factor"), usual)


def rope_cos_sin_cache(
    head_dim: int, max_positions: int, rope_parameters: Mapping[str, Any], device: torch.device | str | None = None
) -> torch.Tensor:
    """A float32 [positions, rotary dims] table of cosines then sines, from a transformers config's `rope_parameters`.

    `rope_type` is "default", "linear", "llama3" or "yarn". YaRN's attention factor is in the table.
    """
    if not isinstance(given := rope_parameters, Mapping):
        raise ArgumentError(f"rope_parameters must be a dict such as {{'rope_theta': 1e4}}, not {given!r}.")
    kind = one_of("rope_type", given.get("rope_type", given.get("type", "default")), _KEYS)
    if unknown := sorted(given.keys() - {*_COMMON_KEYS, *_KEYS[kind]}):
        raise ArgumentError(f"rope_parameters has {', '.join(unknown)}, which the rope_type {kind!r} does not take.")

    def number(name: str, default: float | None = None) -> float:
        return positive(name, given.get(name), default)

    head_dim, count = whole_number("head_dim", head_dim), whole_number("max_positions", max_positions, 0)
    dims = rope.read_rotary_dim("The rotary dim", int(head_dim * number("partial_rotary_factor", 1.0)), head_dim)
    theta, factor = number("rope_theta"), 1.0 if kind == "default" else number("factor")
    band, magnitude, cpu = None, 1.0, torch.device("cpu")
    if kind == "llama3":
        band = _band(
            given.get("low_freq_factor"), given.get("high_freq_factor"), number("original_max_position_embeddings")
        )
    frequencies = positions.frequencies(dims, factor, theta, band, cpu)
    if kind == "yarn":
        slowed = _yarn_slowed(given, dims, theta, number("original_max_position_embeddings"))
        frequencies, magnitude = torch.lerp(frequencies * factor, frequencies, slowed), _yarn_magnitude(given, factor)
    places = torch.arange(count, dtype=torch.float64, device=device)
    angles = places[:, None] * frequencies.to(places.device)
    return torch.cat([(magnitude * each(angles)).float() for each in (torch.cos, torch.sin)], 1)


def _llama3(low_freq_factor: float, high_freq_factor: float, old_context_len: int) -> positions.Band:
    band = _band(low_freq_factor, high_freq_factor, positive("old_context_len", old_context_len))
    if band[0] == band[1]:
        raise ArgumentError("high_freq_factor must be above low_freq_factor. rope_cos_sin_cache takes equal ones.")
    return band


def apply_llama31_rope(
    q: torch.Tensor, k: torch.Tensor, indptr: torch.Tensor, offsets: torch.Tensor, rotary_dim: int | None = None,
    interleave: bool = False, rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1,
    high_freq_factor: float = 4, old_context_len: int = 8192, *, backend: str = "auto",
) -> rope.Pair:  # fmt: skip
    """`apply_rope` with Llama 3's frequencies."""
    band = _llama3(low_freq_factor, high_freq_factor, old_context_len)
    options = rotary_dim, interleave, rope_scale, rope_theta, band
    return rope.apply(q, k, rope.positions_in_requests(q, indptr, offsets), None, options, False, backend)


def apply_llama31_rope_inplace(
    q: torch.Tensor, k: torch.Tensor, indptr: torch.Tensor, offsets: torch.Tensor, rotary_dim: int | None = None,
    interleave: bool = False, rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1,
    high_freq_factor: float = 4, old_context_len: int = 8192, *, backend: str = "auto",
) -> None:  # fmt: skip
    """`apply_rope_inplace` with Llama 3's frequencies."""
    band = _llama3(low_freq_factor, high_freq_factor, old_context_len)
    options = rotary_dim, interleave, rope_scale, rope_theta, band
    rope.apply(q, k, rope.positions_in_requests(q, indptr, offsets), None, options, True, backend)


def apply_llama31_rope_pos_ids(
    q: torch.Tensor, k: torch.Tensor, pos_ids: torch.Tensor, rotary_dim: int | None = None,
    interleave: bool = False, rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1,
    high_freq_factor: float = 4, old_context_len: int = 8192, *, backend: str = "auto",
) -> rope.Pair:  # fmt: skip
    """`apply_rope_pos_ids` with Llama 3's frequencies."""
    band = _llama3(low_freq_factor, high_freq_factor, old_context_len)
    options = rotary_dim, interleave, rope_scale, rope_theta, band
    return rope.apply(q, k, pos_ids, None, options, False, backend)


def apply_llama31_rope_pos_ids_inplace(
    q: torch.Tensor, k: torch.Tensor, pos_ids: torch.Tensor, rotary_dim: int | None = None,
    interleave: bool = False, rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1,
    high_freq_factor: float = 4, old_context_len: int = 8192, *, backend: str = "auto",
) -> None:  # fmt: skip
    """`apply_rope_pos_ids_inplace` with Llama 3's frequencies."""
    band = _llama3(low_freq_factor, high_freq_factor, old_context_len)
    options = rotary_dim, interleave, rope_scale, rope_theta, band
    rope.apply(q, k, pos_ids, None, options, True, backend)
