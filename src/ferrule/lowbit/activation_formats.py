"""How a layer quantizes its input."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.nn.functional import pad

from ferrule.gemm import functors
from ferrule.lowbit import activation_kernel
from ferrule.quant.reference import runs_on_torch

# A layer's tensors, by role.
Parts = Mapping[str, torch.Tensor]
_LEAST_SCALE = 2.0**-126


class Activations(NamedTuple):
    """8-bit activations. Static ones use the parts `input_scale` and `input_zero`; others are scaled on each call."""

    dtype: torch.dtype  # float8_e4m3fn or int8
    per: str  # what shares a scale: "tensor", "row" or "group"
    group_size: int = 0
    symmetric: bool = True
    power_of_two: bool = False  # whether dynamic scales round up to one

    def quantize(
        self, x: torch.Tensor, parts: Parts, prologue: Any = None, operands: Sequence[Any] = ()
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes of `prologue(x, *operands)`, a matrix, and their scales.

        int8 codes come less their zero point, in x's dtype. The scales are [], [M, 1], or for groups as in GroupScales.
        """
        scale, zero = parts.get("input_scale"), parts.get("input_zero")
        # A compiler gets PyTorch's operators, which it can fuse into the norm or the gate before them.
        in_kernel = not (runs_on_torch(x) or is_compiling()) and activation_kernel.takes(self, x, scale)
        fused = activation_kernel.fused(prologue, operands, x) if in_kernel else None
        if prologue is not None and fused is None:
            x = functors.run_alone(prologue, x, operands).to(x.dtype)
        if in_kernel:
            return activation_kernel.quantize(self, x, scale, zero, *(fused or ()))
        if self.per != "group":
            return self._in_torch(x, scale, zero)
        codes, scales = self._in_torch(pad(x, (0, -x.shape[1] % self.group_size)).unflatten(1, (-1, self.group_size)))
        return codes.flatten(1)[:, : x.shape[1]], pad(scales[..., 0].T, (0, -x.shape[0] % 4)).contiguous()

    def dequantize(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.per == "group":
            scales = scales[:, : codes.shape[0]].T.repeat_interleave(self.group_size, 1)[:, : codes.shape[1]]
        limit = torch.finfo(dtype).max  # rounding may step past fp16's range
        return (codes.float() * scales).clamp(-limit, limit).to(dtype)

    def _reduced(self, x: torch.Tensor) -> torch.Tensor:
        """The maximum of the values that share each scale."""
        return x.amax() if self.per == "tensor" else x.amax(-1, keepdim=True)

    def _in_torch(self, x: torch.Tensor, scale: Any = None, zero: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        """As in compressed-tensors, a range of int8 spans 255 steps."""
        values, is_fp8 = x.float(), self.dtype != torch.int8
        if scale is not None:
            scale = scale.float().reshape(())
        elif self.symmetric:
            scale = (self._reduced(values.abs()) / (448 if is_fp8 else 127.5)).clamp(min=_LEAST_SCALE)
            scale = scale.log2().ceil().exp2() if self.power_of_two else scale
        else:
            above, below = self._reduced(values).clamp(min=0), self._reduced(-values).clamp(min=0)
            scale = ((above + below) / 255).clamp(min=_LEAST_SCALE)
            zero = (below / scale - 128).round()
        if is_fp8:
            return (values / scale).clamp(-448, 448).to(self.dtype), scale
        zero = 0 if zero is None else zero
        return ((values / scale + zero).round().clamp(-128, 127) - zero).to(x.dtype), scale
