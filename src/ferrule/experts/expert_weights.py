"""One of a layer's two stacks of weights, plain or low-bit, as the plain values that an operator takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.errors import OperandError
from ferrule.gemm.quantized import Quantization, QuantizedWeight
from ferrule.gemm.repacked import TILE_ROWS
from ferrule.lowbit.activation_formats import Activations
from ferrule.lowbit.joined_linear import JoinedLinear
from ferrule.lowbit.linear_module import Linear
from ferrule.lowbit.products import packed_of
from ferrule.quant.checks import FLOATS, check_tensor


class ExpertWeights(NamedTuple):
    data: Tensor
    bias: Tensor | None
    scales: Tensor | None = None  # these are a QuantizedWeight's
    zeros: Tensor | None = None
    row_scales: Tensor | None = None
    quantization: Any = None
    activations: Any = None  # only if the GEMM takes the input's FP8 codes

    @staticmethod
    def of(name: str, given: Any, bias: Tensor | None, x: Tensor, *, in_halves: bool = False) -> "ExpertWeights":
        """`in_halves` says that a tile of the GEMM takes rows of both halves of each matrix."""
        if bias is not None:
            check_tensor("moe", f"{name}_bias", bias, FLOATS, device=x.device)
        if not isinstance(given, Linear | JoinedLinear):
            check_tensor("moe", name, given, (x.dtype,), device=x.device)
            return ExpertWeights(given, bias)
        if bias is not None and given.bias is not None:
            raise OperandError(f"moe: {name!r} has a bias of its own, so '{name}_bias' must be None.")
        packed, bias = packed_of(given), given.bias if bias is None else bias
        if packed is None or not packed.has_kernel(x.dtype) or "order" in packed.parts:
            return ExpertWeights.of(name, given.dequantize(x.dtype), bias, x)
        weight = packed.weight
        if in_halves and weight.quantization.is_repacked and given.out_features % (2 * TILE_ROWS):
            return ExpertWeights.of(name, given.dequantize(x.dtype), bias, x)
        check_tensor("moe", name, weight.data, device=x.device)
        activations = packed.activations if packed.takes_codes() and packed.activations.per != "tensor" else None
        formats = tuple(weight.quantization), activations and tuple(activations)
        return ExpertWeights(weight.data, bias, weight.scales, weight.zeros, weight.row_scales, *formats)

    @staticmethod
    def pair_from(gate_up: Tensor, down: Tensor, others: tuple[Any, ...]) -> tuple["ExpertWeights", "ExpertWeights"]:
        """From both `data`, and then the other fields of each."""

        def one(data: Tensor, *fields: Any) -> ExpertWeights:
            *tensors, quantization, activations = fields
            formats = quantization and Quantization(*quantization), activations and Activations(*activations)
            return ExpertWeights._make((data, *tensors, *formats))

        return one(gate_up, *others[: len(others) // 2]), one(down, *others[len(others) // 2 :])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-2], *self.quantization[1:3]) if self.quantization else self.data.shape

    def multiply(self, x: Tensor, expert: int, dtype: torch.dtype) -> Tensor:
        """By one expert's matrix, with PyTorch, in `dtype`."""
        if self.activations:
            x = self.activations.dequantize(*self.activations.quantize(x, {}), torch.float32)
        matrix = self.data[expert]
        if self.quantization:
            stack = QuantizedWeight(self.quantization, self.data, self.scales, self.zeros, self.row_scales)
            matrix = stack.matrix(expert).dequantize(torch.float32)
        bias = None if self.bias is None else self.bias[expert].to(dtype)
        return torch.nn.functional.linear(x.to(dtype), matrix.to(dtype), bias)
