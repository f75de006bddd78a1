"""The constants of ALiBi and RoPE."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.attention.problem import whole_number

# Llama 3's scaling, in turns per position: pairs below the band are slowed, those above it are not, and it blends.
Band = tuple[float, float]


def alibi_slopes(heads: int) -> NDArray[np.float64]:
    whole = 1 << (heads.bit_length() - 1)
    return np.exp2(np.concatenate([-8 * np.arange(1, whole + 1), -4 * np.arange(1, 2 * (heads - whole), 2)]) / whole)


def get_alibi_slopes(n_heads: int) -> torch.Tensor:
    """The float32 slope of each head, on the CPU."""
    return torch.from_numpy(alibi_slopes(whole_number("n_heads", n_heads))).float()


def frequency_words(dims: int, scale: float, theta: float) -> NDArray[np.int32]:
    """Each pair of dims' angle per position, as a 32-bit fraction of a full turn for rotary.py."""
    turns = np.power(theta, -np.arange(0, dims, 2) / dims) / (2 * np.pi * scale) % 1
    return np.asarray(np.rint(turns * 2**32), np.int64).astype(np.int32)


def frequencies(dims: int, scale: float, theta: float, band: Band | None, device: torch.device) -> torch.Tensor:
    """Each pair of dims' angle per position, in float64. `scale` slows all pairs, or with a band only the slow ones."""
    plain = theta ** (-torch.arange(0, dims, 2, dtype=torch.float64, device=device) / dims)
    if band is None:
        return plain / scale
    (low, high), turns = band, plain / math.tau
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > high).double()
    return torch.lerp(plain / scale, plain, kept)


def cos_sin(
    places: torch.Tensor, dims: int, scale: float, theta: float, band: Band | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 results from float64 angles. The last axis of `places` is broadcast to the pairs of dims."""
    angles = places * frequencies(dims, scale, theta, band, places.device)
    return angles.cos().float(), angles.sin().float()


def cached_rows(cache: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """NaN for a position that the cos and sin cache lacks."""
    held = (places >= 0) & (places < len(cache))
    rows = cache[places * held] if len(cache) else cache.new_empty(len(places), cache.shape[1])
    return torch.where(held[:, None], rows, math.nan)


def rotate(x: torch.Tensor, y: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x * cos - y * sin, y * cos + x * sin


def rotate_heads(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleave: bool) -> torch.Tensor:
    """A float32 copy, in which the first dims of each head are rotated: a pair for each cosine."""
    half, result = cos.shape[-1], heads.to(torch.float32, copy=True)
    first = slice(0, 2 * half, 2) if interleave else slice(half)
    second = slice(1, 2 * half, 2) if interleave else slice(half, 2 * half)
    result[..., first], result[..., second] = rotate(result[..., first], result[..., second], cos, sin)
    return result
