"""Philox4x32-10 in numpy, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", and what is made of it."""

import numpy as np
import torch
from torch.testing import assert_close

from ferrule import ops

_LOW = 0xFFFFFFFF


def philox(counter, key):
    """Four words and two, as numbers or arrays."""
    words = [np.asarray(each, np.uint64) for each in counter]
    for step in range(10):
        bumped = [
            np.uint64((each + step * weyl) & _LOW) for each, weyl in zip(key, (0x9E3779B9, 0xBB67AE85), strict=True)
        ]
        left, right = (
            np.divmod(words[0] * np.uint64(0xD2511F53), 2**32),
            np.divmod(words[2] * np.uint64(0xCD9E8D57), 2**32),
        )
        words = [right[0] ^ words[1] ^ bumped[0], right[1], left[0] ^ words[3] ^ bumped[1], left[1]]
    return words


def stream(key, count, start=0):
    """`count` words, from a multiple of 4."""
    counters = np.arange(start // 4, (start + count + 3) // 4, dtype=np.uint64)
    words = philox((counters & _LOW, counters >> 32, counters * 0, counters * 0), (key & _LOW, key >> 32 & _LOW))
    return np.stack(words, 1).ravel()[:count]


def next_key(device, generator=None):
    return torch.randint(2**63 - 1, (), device=device, generator=generator).item()


def _integers(key, count, dtype):
    """One for each element, and their number of bits."""
    if dtype != torch.float64:
        return stream(key, count), 32
    words = stream(key, 2 * count)
    return words[0::2] + (words[1::2] << 32), 64


def _as(values, like):
    return torch.from_numpy(values).view(like.shape).to(like.device)


def uniform(key, like):
    integers, bits = _integers(key, like.numel(), like.dtype)
    kept = 53 if bits == 64 else 24
    exact = _as((integers >> bits - kept) / 2.0**kept, like)
    nearest = exact.to(like.dtype)
    return torch.where(nearest > exact, nearest.nextafter(torch.zeros_like(nearest)), nearest)


def normal(key, like):
    integers, bits = _integers(key, like.numel() + like.numel() % 2, like.dtype)
    radius, angle = np.sqrt(-2 * np.log((integers[0::2] + 0.5) / 2.0**bits)), integers[1::2] * (2 * np.pi / 2.0**bits)
    return _as(np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()[: like.numel()], like).to(
        like.dtype
    )


def dropped(key, x, p):
    kept = _as(stream(key, x.numel()) >= int(p * 2**32), x)
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide) * (kept.to(wide) * (1 / (1 - p) if p < 1 else 0))).to(x.dtype)


def check_operators(x):
    """Each operator against this implementation. Only the normal's functions round differently."""
    pairs = [(ops.rand_like, uniform), (ops.randn_like, normal)]
    for operator, reference in [*pairs, (lambda x: ops.dropout(x, 0.3), lambda key, x: dropped(key, x, 0.3))]:
        torch.manual_seed(0)
        expected = reference(next_key(x.device), x)
        torch.manual_seed(0)
        found = operator(x)
        if reference is normal:
            eps = torch.finfo(x.dtype).eps
            assert_close(found, expected, rtol=2 * eps, atol=1e-12 if x.dtype == torch.float64 else 1e-4)
        else:
            assert_close(found, expected, rtol=0, atol=0)
