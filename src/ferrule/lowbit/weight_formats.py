"""The three in-memory forms of a weight. Every checkpoint is read into one of them.

A format holds sizes only. The tensors belong to the module, and arrive as `parts`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch.nn.functional import linear

from ferrule.gemm.function import matmul
from ferrule.lowbit import nibbles
from ferrule.lowbit.activation_formats import Activations, Parts
from ferrule.quant.tensor import FP4Tensor
from ferrule.triton_api.host_math import cdiv


def _typed(scales: torch.Tensor) -> torch.Tensor:
    """Checkpoints hold power-of-two scales as uint8."""
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


@dataclass(frozen=True)
class Weight(ABC):
    shape: tuple[int, ...]  # [N, K], or [experts, N, K]

    @abstractmethod
    def dequantize(self, parts: Parts) -> torch.Tensor:
        """In fp32."""

    def multiply(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, activations: Activations | None
    ) -> torch.Tensor:
        """`x @ weight.T + bias` for a matrix. This is the slow path, for formats that no kernel multiplies."""
        if activations is not None:
            x = activations.rounded(x, parts)
        return linear(x, self.dequantize(parts).to(x.dtype), None if bias is None else bias.to(x.dtype))


@dataclass(frozen=True)
class ByteWeight(Weight):
    """`data` is FP8 or int8 [N, K]. `scales` has a value for each block, and a block may be a row or the whole."""

    block: tuple[int, int]

    def _scales(self, parts: Parts) -> torch.Tensor:
        return _typed(parts["scales"]).float().reshape(cdiv(self.shape[0], self.block[0]), -1)

    def dequantize(self, parts: Parts) -> torch.Tensor:
        scales = self._scales(parts)
        for axis in (0, 1):
            if scales.shape[axis] > 1:
                scales = scales.repeat_interleave(self.block[axis], axis).narrow(axis, 0, self.shape[axis])
        return parts["data"].float().mul_(scales)

    def multiply(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, activations: Activations | None
    ) -> torch.Tensor:
        (N, K), data = self.shape, parts["data"]
        by_row_or_tensor = self.block in ((1, K), (N, K))
        if data.dtype == torch.int8 or not by_row_or_tensor or activations is None or not activations.suits_matmul:
            return super().multiply(x, parts, bias, activations)
        a, scale_a = activations.to_fp8(x, parts)
        return matmul(a, data.T, bias=bias, scale_a=scale_a, scale_b=self._scales(parts).T, out_dtype=x.dtype)


@dataclass(frozen=True)
class Int4Weight(Weight):
    """(code - zero) * scale, in groups along K.

    data    int32 [N, K / 8], in plain order
    scales  [N, groups]
    zeros   int32 [groups, N / 8], in plain order. Without them every zero is 8
    groups  [K], the group of each input. Without them it is k // group_size
    """

    group_size: int

    def dequantize(self, parts: Parts) -> torch.Tensor:
        (N, K), data = self.shape, parts["data"]
        groups = parts["groups"] if "groups" in parts else torch.arange(K, device=data.device) // self.group_size
        zeros = nibbles.unpack(parts["zeros"])[:, :N].T.index_select(1, groups) if "zeros" in parts else 8
        return nibbles.unpack(data)[:, :K].float().sub_(zeros).mul_(parts["scales"].index_select(1, groups))


@dataclass(frozen=True)
class FP4Weight(Weight):
    """NVFP4 or MXFP4: an FP4Tensor's `data`, and its `scales` in the linear layout.

    NVFP4's global scale is a `divisor` or a `multiplier`. Each is applied as it is, since a reciprocal would round.
    """

    def _packed(self, parts: Parts) -> FP4Tensor:
        data, scales = parts["data"].view(*self.shape[:-1], -1), _typed(parts["scales"]).flatten(0, -2)
        return FP4Tensor(data, scales, parts.get("divisor"), original_shape=self.shape, layout="linear")

    def dequantize(self, parts: Parts) -> torch.Tensor:
        values = self._packed(parts).dequantize()
        return values * parts["multiplier"] if "multiplier" in parts else values

    def multiply(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, activations: Activations | None
    ) -> torch.Tensor:
        if x.dtype == torch.float32:  # the kernel takes only 16-bit activations
            return super().multiply(x, parts, bias, activations)
        return matmul(x, self._packed(parts).T, bias=bias, scale_b=parts.get("multiplier"))

    def multiply_experts(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, offsets: torch.Tensor | None
    ) -> torch.Tensor:
        weights = self.dequantize(parts) if x.dtype == torch.float32 else self._packed(parts)
        if bias is not None and offsets is None:
            bias = bias[:, None]
        return matmul(x, weights.mT, bias=bias, offsets=offsets)
