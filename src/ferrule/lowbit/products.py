"""The product of an input and a layer's tensors: its activations' quantization, then the one GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ferrule.errors import ArgumentError, OperandError
from ferrule.gemm import functors
from ferrule.gemm.function import matmul
from ferrule.gemm.grouped_wgrad import grouped_wgrad
from ferrule.gemm.quantized import GroupScales, Quantization, QuantizedWeight
from ferrule.gemm.repacked import STEP
from ferrule.lowbit.activation_formats import Activations, Parts
from ferrule.lowbit.checkpoint_schema import OWNER
from ferrule.lowbit.weight_formats import Int4Weight
from ferrule.op.backward_rules import is_tracked
from ferrule.op.recording import is_exporting
from ferrule.quant.checks import FLOATS, check_tensor
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.symbolic.trace import Inexpressible

WEIGHT_ROLES = "data", "scales", "zeros", "row_scales"


@dataclass(frozen=True)
class Packed:
    """A layer's weight as it lies in memory, and how the layer quantizes its input."""

    format: str  # in words
    shape: tuple[int, ...]
    layout: Quantization | Int4Weight  # the second for groups so uneven or short that the parts are still plain
    activations: Activations | None
    parts: Parts

    @property
    def weight(self) -> QuantizedWeight:
        assert isinstance(self.layout, Quantization)
        return QuantizedWeight(self.layout, self.parts["data"], *map(self.parts.get, WEIGHT_ROLES[1:]))

    def has_kernel(self, dtype: torch.dtype) -> bool:
        """Whether a GEMM takes the weight as it is, beside an input of this dtype."""
        layout = self.layout
        suits = isinstance(layout, Quantization) and (layout.is_repacked or layout.group in (0, STEP))
        return suits and dtype != torch.float32

    def takes_codes(self) -> bool:
        """Whether the GEMM multiplies the input's FP8 codes themselves."""
        format = self.activations
        if format is None or not isinstance(self.layout, Quantization) or format.dtype == torch.int8:
            return False
        fits = (
            self.layout.group in (0, STEP) if format.per != "group" else self.layout.group == format.group_size == STEP
        )
        return fits and self.parts["data"].dtype == format.dtype

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.layout, Int4Weight):
            return self.layout.dequantize(self.parts).to(dtype)
        values = self.weight.dequantize(dtype)
        return values.index_select(-1, self.parts["order"].argsort()) if "order" in self.parts else values


def packed_of(layer: Any) -> Any:
    """The Packed of a `quant.Linear` or of joined layers. Those that are not one product have None."""
    return layer._packed()


def product(
    packed: Packed, x: Tensor, prologue: Any = None, prologue_operands: Sequence[Any] = (), **options: Any
) -> Tensor:
    """`options` are matmul's. Only a stack's input has more than two axes."""
    format, dtype, scale = packed.activations, x.dtype, None
    if format is not None:
        codes, scale = format.quantize(x.reshape(-1, x.shape[-1]), packed.parts, prologue, prologue_operands)
        prologue, prologue_operands, is_direct = None, (), packed.takes_codes()
        if x.ndim != 2 or (format.per == "group" and not is_direct):
            x, scale = format.dequantize(codes, scale, dtype).view(x.shape), None
        else:
            x = codes if is_direct else codes.to(dtype)
    weight: Any
    if packed.has_kernel(x.dtype):
        weight = packed.weight
        if "order" in packed.parts:
            x = x if prologue is None else functors.run_alone(prologue, x, prologue_operands).to(dtype)
            x, prologue, prologue_operands = x.index_select(-1, packed.parts["order"]), None, ()
    else:
        weight = packed.dequantize(dtype).mT
    scale_a = GroupScales(scale) if format and scale is not None and format.per == "group" else scale
    options.setdefault("out_dtype", dtype if options.get("out") is None else None)
    return matmul(x, weight, scale_a=scale_a, prologue=prologue, prologue_operands=prologue_operands, **options)


class _Differentiable(torch.autograd.Function):
    """Saves neither the input nor a dequantized weight. The gradient passes straight through the input's rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, offsets: Tensor | None, packed: Packed) -> Tensor:
        ctx.packed, ctx.roles = replace(packed, parts={}), tuple(packed.parts)
        ctx.shapes = x.shape, None if bias is None else bias.shape
        ctx.save_for_backward(offsets, *packed.parts.values())
        return product(packed, x, bias=bias, offsets=offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (offsets, *parts), (x_shape, bias_shape), of_x, of_bias = ctx.saved_tensors, ctx.shapes, None, None
        if ctx.needs_input_grad[0]:
            weight = replace(ctx.packed, parts=dict(zip(ctx.roles, parts, strict=True))).dequantize(grad.dtype)
            of_x = (grad @ weight).sum_to_size(x_shape) if offsets is None else matmul(grad, weight, offsets=offsets)
        if ctx.needs_input_grad[1] and offsets is None:
            of_bias = grad.float().sum_to_size(bias_shape)
        elif ctx.needs_input_grad[1]:
            of_bias = grouped_wgrad(grad.new_ones((grad.shape[0], 1)), grad, offsets, torch.float32).squeeze(1)
        return of_x, of_bias, None, None


def checked_input(x: Tensor, in_features: int, device: torch.device) -> Tensor:
    if isinstance(x, SymbolicTensor) and is_exporting():
        raise Inexpressible(f"it calls a {OWNER}, whose packed weight cannot be an argument. Export ferrule.matmul")
    check_tensor(OWNER, "x", x, FLOATS, least_rank=1, device=device)
    if x.shape[-1] != in_features:
        raise OperandError(f"{OWNER}: 'x' has the shape {tuple(x.shape)}, but in_features is {in_features}.")
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def finished(y: Tensor, epilogue: Any, operands: Sequence[Any], out: Tensor | None) -> Tensor:
    """Applies an epilogue that was not fused."""
    if epilogue is not None:
        y = functors.run_alone(epilogue, y, operands).to(y.dtype)
    elif operands:
        raise ArgumentError(f"{OWNER}: there are {len(operands)} operands, but no epilogue to take them.")
    if out is None:
        return y
    check_tensor(OWNER, "out", out, FLOATS, device=y.device)
    if out.shape != y.shape:
        raise OperandError(f"{OWNER}: 'out' has the shape {tuple(out.shape)}, but the result has {tuple(y.shape)}.")
    return out.copy_(y)


def multiply(
    packed: Packed, x: Tensor, bias: Tensor | None, offsets: Tensor | None, prologue: Any,
    prologue_operands: Sequence[Any], epilogue: Any, operands: Sequence[Any], out: Tensor | None,
) -> Tensor:  # fmt: skip
    x, is_stack = checked_input(x, packed.shape[-1], packed.parts["data"].device), len(packed.shape) > 2
    if offsets is not None and not is_stack:
        raise ArgumentError(f"{OWNER}: offsets are for experts, but this is one {list(packed.shape)} weight.")
    if prologue is None and prologue_operands:
        raise ArgumentError(f"{OWNER}: there are prologue_operands, but no prologue to take them.")
    if is_stack and offsets is None:
        if x.ndim < 2:
            raise OperandError(f"{OWNER}: 'x' is a vector, but a weight of experts needs rows of tokens.")
        bias = None if bias is None else bias[:, None]
    is_differentiated = is_tracked([x, bias, *prologue_operands, *operands])
    # Only the quantizing kernel needs a matrix. Flattening would keep other operands from broadcasting.
    is_flattened = not is_stack and x.ndim != 2 and packed.activations is not None
    if not (is_differentiated or is_flattened):
        options = {"epilogue": epilogue, "operands": operands, "out": out}
        return product(packed, x, prologue, prologue_operands, bias=bias, offsets=offsets, **options)
    if prologue is not None:
        x = functors.run_alone(prologue, x, prologue_operands).to(x.dtype)
    rows = x.reshape(-1, x.shape[-1]) if is_flattened else x
    y = _Differentiable.apply(rows, bias, offsets, packed) if is_differentiated else product(packed, rows, bias=bias)
    return finished(y.view(*x.shape[:-1], y.shape[-1]) if is_flattened else y, epilogue, operands, out)
