"""How a layer quantizes its input."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from ferrule.quant.fp8 import fp8_quantize

# A layer's tensors in their in-memory form, by role.
Parts = Mapping[str, torch.Tensor]
_LEAST_SCALE = 2.0**-126


@dataclass(frozen=True)
class Activations:
    """8-bit activations. Static ones use the parts `input_scale` and `input_zero`; others are scaled on each call."""

    dtype: torch.dtype  # float8_e4m3fn or int8
    per: str  # what shares a scale: "tensor", "row" or "group"
    group_size: int = 0
    symmetric: bool = True
    power_of_two: bool = False  # whether dynamic scales round up to one

    @property
    def suits_matmul(self) -> bool:
        return self.dtype == torch.float8_e4m3fn and self.per != "group"

    def to_fp8(self, x: torch.Tensor, parts: Parts) -> tuple[torch.Tensor, torch.Tensor]:
        """The data and its scales. With groups, each row of `x` is one group."""
        per = "tensor" if self.per == "tensor" else "row"
        if "input_scale" in parts:
            return fp8_quantize(x, parts["input_scale"].float().reshape(()))
        if not self.power_of_two:
            return fp8_quantize(x, per=per)
        scale = (self._reduced(x.abs()).float() / 448).clamp(min=_LEAST_SCALE)
        return fp8_quantize(x, scale.log2().ceil().exp2(), per=per)

    def rounded(self, x: torch.Tensor, parts: Parts) -> torch.Tensor:
        """The values that a matrix has after quantizing, in its own dtype."""
        rows = pad(x, (0, -x.shape[1] % self.group_size)).reshape(-1, self.group_size) if self.per == "group" else x
        data, scale = self._to_int8(rows.float(), parts) if self.dtype == torch.int8 else self.to_fp8(rows, parts)
        limit = torch.finfo(x.dtype).max  # rounding may step past fp16's range
        return (data.float() * scale).clamp(-limit, limit).to(x.dtype).reshape(x.shape[0], -1)[:, : x.shape[1]]

    def _reduced(self, x: torch.Tensor) -> torch.Tensor:
        """The maximum of the values that share each scale."""
        return x.amax() if self.per == "tensor" else x.amax(-1, keepdim=True)

    def _to_int8(self, x: torch.Tensor, parts: Parts) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes less their zero point, and their scales. As in compressed-tensors, a range spans 255 steps."""
        zero: torch.Tensor | int
        if "input_scale" in parts:
            scale, zero = parts["input_scale"].float(), parts.get("input_zero", 0)
        elif self.symmetric:
            scale, zero = (self._reduced(x.abs()) / 127.5).clamp(min=_LEAST_SCALE), 0
        else:
            above, below = self._reduced(x).clamp(min=0), self._reduced(-x).clamp(min=0)
            scale = ((above + below) / 255).clamp(min=_LEAST_SCALE)
            zero = (below / scale - 128).round()
        return (x / scale + zero).round().clamp(-128, 127) - zero, scale
