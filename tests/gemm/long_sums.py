"""FP8 products of positive factors, where an accumulator that truncates shows most."""

import torch

import ferrule

from .cases import E4M3, FP32

# Measured on an H200 for these factors and K = 32768.
CUBLAS_ERROR = 1.4e-4
# The rows, and the options of the call.
PATHS = {
    "few rows": (16, {"backend": "portable", "split_k": 1}),
    "many rows": (2048, {"backend": "portable", "split_k": 1}),
    "split": (16, {"backend": "portable", "split_k": 2}),
    "grouped": (32, {"backend": "portable", "grouped": True}),
    "descriptors": (16, {"backend": "hopper", "split_k": 1}),
    "descriptors, split": (16, {"backend": "hopper", "split_k": 2}),
    "persistent": (2048, {"backend": "hopper", "split_k": 1}),
}


def factors(M, N, K, device):
    torch.manual_seed(0)
    a, b = ((torch.rand(rows, K, device=device) + 0.5).to(E4M3) for rows in (M, N))
    return a, b.T


def multiply(a, b, grouped=False, **options):
    if grouped:
        b, options["offsets"] = b.expand(2, -1, -1), torch.tensor([5, len(a)], device=a.device)
    return ferrule.matmul(a, b, scale_a=1.0, scale_b=1.0, out_dtype=FP32, **options)


def error(found, a, b):
    expected = a.double() @ b.double()
    return ((found - expected).norm() / expected.norm()).item()


def longest_step(space):
    """The config whose step along K would lose most. Among those, the first, which is persistent if any is."""
    return max(space, key=lambda config: config.kwargs["BK"])
