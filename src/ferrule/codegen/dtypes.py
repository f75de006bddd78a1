"""The dtypes that generated kernels can hold."""

import functools
import operator
from typing import Any

import torch

# FP8 is stored as bytes and converted in software, so it works on every target.
FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz})
NARROW_FLOATS = FP8 | {torch.float16, torch.bfloat16}
_INTEGERS = {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}
STORABLE = NARROW_FLOATS | _INTEGERS | {torch.bool, torch.float32, torch.float64}


@functools.cache
def saturates(fp8: torch.dtype) -> bool:
    """Whether this PyTorch turns an overflow into the largest finite value. Its releases differ."""
    return bool(torch.tensor(1e30, dtype=torch.float32, device="cpu").to(fp8).float().isfinite())


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def triton_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{short_name(dtype)}"


as_bytes = operator.methodcaller("view", torch.uint8)  # no Python frame, so that a launch plan may call it


def fp8_as_bytes(value: Any) -> Any:
    """Kernels take FP8 tensors as bytes, since not every GPU has each format."""
    return as_bytes(value) if getattr(value, "dtype", None) in FP8 else value
