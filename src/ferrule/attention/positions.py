"""The constants of ALiBi and RoPE."""

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.attention.problem import whole_number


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


def cos_sin(places: torch.Tensor, dims: int, scale: float, theta: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 results from float64 angles. The last axis of `places` is broadcast to the pairs of dims."""
    angles = places * theta ** (-torch.arange(0, dims, 2, dtype=torch.float64, device=places.device) / dims) / scale
    return angles.cos().float(), angles.sin().float()


def rotate(x: torch.Tensor, y: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x * cos - y * sin, y * cos + x * sin
