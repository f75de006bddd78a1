"""Checks of scaled RoPE and of `rope_and_append`, on any device, against float64 complex numbers."""

import math
from dataclasses import dataclass

import torch

from ferrule import attention
from ferrule.attention import rope_scaling

E4M3 = torch.float8_e4m3fn


def rotated(x, angles, interleave):
    """`angles` is [tokens, pairs], and the dims past the pairs stay as they are."""
    dims, x = 2 * angles.shape[1], x.double()
    pairs = x[..., :dims].unflatten(-1, (-1, 2)) if interleave else x[..., :dims].unflatten(-1, (2, -1)).mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * angles[:, None]).exp())
    return torch.cat([(turned if interleave else turned.mT).flatten(-2), x[..., dims:]], -1)


def llama3_frequency(plain, factor=8, low=1, high=4, context=8192):
    """One pair's, in terms of its wavelength."""
    wavelength = 2 * math.pi / plain
    if wavelength < context / high:
        return plain
    if wavelength > context / low:
        return plain / factor
    share = (context / wavelength - low) / (high - low)
    return share * plain + (1 - share) * plain / factor


def llama3(device, backend, dims, interleave):
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(4, 21, 64, generator=generator).to(device).split([19, 2], 1)
    starts, offsets = torch.tensor([0, 1, 4], device=device), torch.tensor([9, 100_000], device=device)
    places = torch.tensor([9, 100_000, 100_001, 100_002], device=device)
    frequencies = [llama3_frequency(5e5 ** (-pair / dims)) for pair in range(0, dims, 2)]
    angles = places[:, None] * torch.tensor(frequencies, dtype=torch.float64, device=device)
    right = [rotated(x, angles, interleave).float() for x in (q, k)]
    for name, where in (("apply_llama31_rope", (starts, offsets)), ("apply_llama31_rope_pos_ids", (places,))):
        copies = q.clone(), k.clone()
        getattr(rope_scaling, f"{name}_inplace")(*copies, *where, dims, interleave, backend=backend)
        for found in (copies, getattr(rope_scaling, name)(q, k, *where, dims, interleave, backend=backend)):
            torch.testing.assert_close(list(found), right, atol=4e-4, rtol=0)


@dataclass(frozen=True)
class Layer:
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int, int] = (32, 32, 32)  # of a key, of its rotated part, and of a value
    normed: str = "qk"
    is_neox: bool = True
    layout: str = "NHD"
    page: int = 4
    dtype: torch.dtype = torch.float32
    scales: tuple[float, float] | None = None  # for an FP8 cache
    in_place: bool = False


LAYERS = [
    Layer(),
    Layer((19, 9), (128, 128, 128), dtype=torch.bfloat16, in_place=True, page=1),
    Layer((3, 1), (24, 12, 40), is_neox=False, layout="HND", page=3),
    Layer(dims=(80, 32, 80), normed="k", dtype=torch.float16, scales=(0.5, 0.004)),
    Layer(normed="", is_neox=False, dtype=torch.bfloat16),
]


def rope_and_append(device, backend, layer):
    """q, k and v are slices of one projection. The slots that no token names must keep their contents."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, layer.dtype)

    (q_heads, kv_heads), (head_dim, dims, v_dim) = layer.heads, layer.dims
    shapes = (q_heads, head_dim), (kv_heads, head_dim), (kv_heads, v_dim)
    sizes = list(map(math.prod, shapes))
    q, k, v = (x.unflatten(1, shape) for x, shape in zip(noise(5, sum(sizes)).split(sizes, 1), shapes, strict=True))
    weights = {f"{name}_weight": noise(head_dim) for name in layer.normed}
    places, slots = (torch.tensor(each, device=device) for each in ([3, 0, 49, 7, 8], [11, 0, 5, -1, 6]))
    angles = places[:, None] * 100 ** (-torch.arange(0, dims, 2, device=device).double() / dims)
    table = attention.rope_cos_sin_cache(dims, 50, {"rope_theta": 100}, device)

    def prepared(name, x):
        if (weight := weights.get(f"{name}_weight")) is not None:
            x = x.double() / (x.double().square().mean(-1, keepdim=True) + 0.01).sqrt() * weight
        return rotated(x, angles, not layer.is_neox)

    right_q, stored = prepared("q", q), E4M3 if layer.scales else layer.dtype
    flat = [noise(12, *shape).to(stored) for shape in shapes[1:]]
    right_caches = [each.double() for each in flat]
    for cache, tokens, scale in zip(right_caches, (prepared("k", k), v.double()), layer.scales or (1, 1), strict=True):
        cache[slots[slots >= 0]] = (tokens / scale).clamp(-448, 448)[slots >= 0]
    caches = [each.unflatten(0, (-1, layer.page)).transpose(1, 2 if layer.layout == "HND" else 1) for each in flat]
    options = dict(zip(("k_scale", "v_scale"), layer.scales or (), strict=False), **weights)
    options |= {"eps": 0.01, "is_neox": layer.is_neox, "kv_layout": layer.layout, "backend": backend}
    out = q if layer.in_place else None
    found = attention.rope_and_append(q, k, v, places.int(), table, *caches, slots, out=out, **options)
    assert found.dtype == layer.dtype and (found is q) == layer.in_place
    for each, right in zip((found, *flat), (right_q, *right_caches), strict=True):
        half_ulp = 0.51 * torch.finfo(each.dtype).eps
        torch.testing.assert_close(each.double(), right, rtol=half_ulp, atol=1e-3 if each.dtype == E4M3 else 1e-5)
