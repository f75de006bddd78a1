"""FP4 and FP8 quantization, in FlashInfer's formats. docs/quantization.md describes them."""

from ferrule.quant.fp4 import fp4_dequantize, fp4_global_scale, fp4_quantize
from ferrule.quant.fp8 import fp8_quantize
from ferrule.quant.layouts import interleave_halves, shuffle_rows, shuffle_scales, tile_scales, untile_scales
from ferrule.quant.tensor import FP4Tensor

__all__ = [
    "FP4Tensor",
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
