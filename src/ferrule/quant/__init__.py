"""FP4 and FP8 quantization, in FlashInfer's formats. docs/quantization.md describes them."""

import importlib
from typing import Any

from ferrule.quant.fp4 import fp4_dequantize, fp4_global_scale, fp4_quantize
from ferrule.quant.fp8 import fp8_quantize
from ferrule.quant.layouts import interleave_halves, shuffle_rows, shuffle_scales, tile_scales, untile_scales
from ferrule.quant.tensor import FP4Tensor

__all__ = [
    "FP4Tensor",
    "Linear",
    "fp4_dequantize",
    "fp4_global_scale",
    "fp4_quantize",
    "fp8_quantize",
    "interleave_halves",
    "shuffle_rows",
    "shuffle_scales",
    "tile_scales",
    "untile_scales",
]


def __getattr__(name: str) -> Any:
    """Linear calls matmul, which imports this package, and so is loaded on first use."""
    if name != "Linear":
        raise AttributeError(f"module 'ferrule.quant' has no attribute {name!r}")
    return importlib.import_module("ferrule.lowbit.linear_module").Linear


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
