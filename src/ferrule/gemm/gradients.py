"""The backward of `(a * scale_a) @ (b * scale_b) + bias`, in terms of matmul itself."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.codegen.dtypes import FP8
from ferrule.gemm.grouped_wgrad import grouped_wgrad
from ferrule.gemm.inference import FIRST_INPUT, FIXED_INPUTS, INPUTS, GemmOptions
from ferrule.op import bridge
from ferrule.op.backward_rules import Backward
from ferrule.quant.tensor import FP4Tensor

# Multiplies a and b. Takes the back end, the result's dtype and the offsets.
Multiply = Callable[[torch.Tensor, torch.Tensor, str, torch.dtype, Any], torch.Tensor]
_AT = {name: position for position, name in enumerate(FIXED_INPUTS, FIRST_INPUT)}
_DIFFERENTIABLE = {_AT[name]: name for name in ("a", "b", "scale_a", "scale_b", "bias")}


def _saves(wanted: tuple[int, ...]) -> set[int]:
    """Beside a frozen weight, the activations are not kept."""
    names = set(map(_DIFFERENTIABLE.get, wanted))
    factors = [name for name, other in ("ab", "ba") if names & {other, "scale_a", "scale_b"}]
    return {_AT[name] for name in (*factors, "block_scales", "global_scale", "scale_a", "scale_b", "offsets")}


def _scaled(x: torch.Tensor, scale: Any) -> torch.Tensor:
    return x if scale is None else x.float() * scale


class _Gradients:
    """A method for each input. Vectors count as matrices of one row or column, as in `torch.matmul`."""

    def __init__(self, multiply: Multiply, grad: torch.Tensor, options: GemmOptions, inputs: dict[str, Any]) -> None:
        self._multiply, self._packing, self._inputs = multiply, options.packing, inputs
        self._backend = "auto" if options.backend == "hopper" else options.backend  # TMA may not suit a transpose
        self._grad, self._offsets, self._scale_a, self._scale_b = (
            grad,
            *map(inputs.get, ("offsets", "scale_a", "scale_b")),
        )
        self._a_is_vector, self._b_is_vector = (len(inputs[name].shape) == 1 for name in "ab")
        self._dtype = inputs["a"].dtype
        if self._dtype in FP8 or self._packing:
            self._dtype = torch.bfloat16
        elif self._dtype == torch.float16 and (self._scale_a is not None or self._scale_b is not None):
            self._dtype = torch.float32  # the scaled values may lie outside fp16's range

    @functools.cached_property
    def _dz(self) -> torch.Tensor:
        dz = self._grad.unsqueeze(-1) if self._b_is_vector else self._grad
        dz = (dz.unsqueeze(-2) if self._a_is_vector else dz).to(self._dtype)
        return dz if 1 in dz.stride()[-2:] else dz.contiguous()  # such as the gradient of a sum

    @functools.cached_property
    def _a(self) -> torch.Tensor:
        a: torch.Tensor = self._inputs["a"]
        return a.unsqueeze(0) if self._a_is_vector else a

    @functools.cached_property
    def _b(self) -> torch.Tensor:
        b: torch.Tensor = self._inputs["b"]
        if not self._packing:
            return b.unsqueeze(-1) if self._b_is_vector else b
        (K, start_row, layout), scales = self._packing, (self._inputs["block_scales"], self._inputs["global_scale"])
        weights = FP4Tensor(b, *scales, start_row=start_row, original_shape=(*b.shape[:-1], K), layout=layout)
        return weights.dequantize(self._dtype).mT

    def _product(self, x: torch.Tensor, y: torch.Tensor, scale: Any, offsets: Any = None) -> torch.Tensor:
        """In fp32 if it is still to be multiplied by `scale`."""
        return self._multiply(x, y, self._backend, self._dtype if scale is None else torch.float32, offsets)

    @functools.cached_property
    def _of_scaled_a(self) -> torch.Tensor:
        b = _scaled(self._b, self._scale_b).to(self._dtype)
        return self._product(self._dz, b.mT, self._scale_a, self._offsets)

    @functools.cached_property
    def _of_scaled_b(self) -> torch.Tensor:
        b, scale = self._inputs["b"], self._scale_b
        x, y = _scaled(self._a, self._scale_a).to(self._dtype), self._dz
        # Autograd copies a gradient that is not laid out as its leaf. An unsaved b has no strides, or strides of 0,
        # and is taken for a layer's `weight.T`.
        along_k = not isinstance(b, torch.Tensor) or self._packing or self._b.stride(-2) <= 1
        x, y = (y, x) if along_k else (x, y)
        if self._offsets is not None:
            found = grouped_wgrad(x, y, self._offsets, self._dtype if scale is None else torch.float32)
        elif all(math.prod(getattr(each, "shape", ())[:-2]) == 1 for each in (b, scale)):
            found = self._product(x.flatten(0, -2).mT, y.flatten(0, -2), scale)  # the batch shares b, and so joins K
            found = found.view(*[1] * (self._dz.ndim - 2), *found.shape)
        else:
            found = self._product(x.mT, y, scale)
        return found.mT if along_k else found

    def a(self) -> torch.Tensor:
        found = _scaled(self._of_scaled_a, self._scale_a)
        return found.squeeze(-2) if self._a_is_vector else found

    def b(self) -> torch.Tensor:
        found = _scaled(self._of_scaled_b, self._scale_b)
        return found.squeeze(-1) if self._b_is_vector else found

    def scale_a(self) -> torch.Tensor:
        """The first factor is 0 in a row of no group, where a may hold anything."""
        return torch.where(self._of_scaled_a == 0, 0, self._of_scaled_a * self._a.float()).sum(-1, keepdim=True)

    def scale_b(self) -> torch.Tensor:
        return (self._of_scaled_b * self._b.float()).sum(-2, keepdim=True)

    def bias(self) -> torch.Tensor:
        grad = self._grad.to(torch.promote_types(self._grad.dtype, self._inputs["bias"].dtype))
        if self._offsets is None:
            return grad
        return grouped_wgrad(grad.new_ones((grad.shape[0], 1)), grad, self._offsets, torch.float32).squeeze(1)


def backward_by(multiply: Multiply) -> Backward:
    """The rule returns gradients in broadcast shapes, which the operator layer sums."""

    def rule(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        if any(functor is not None for functor in saved[:2]):
            return bridge.refusal("A prologue or epilogue that was fused into matmul").rule(grads, saved, wanted)
        if any(position not in _DIFFERENTIABLE for position in wanted):
            return bridge.refusal("An FP4Tensor's scale in matmul").rule(grads, saved, wanted)
        inputs = dict(zip(FIXED_INPUTS, saved[FIRST_INPUT:], strict=False))
        gradients = _Gradients(multiply, grads[0], GemmOptions(*saved[FIRST_INPUT - 1]), inputs)
        return [getattr(gradients, _DIFFERENTIABLE[position])() for position in wanted]

    return Backward(rule, _saves, recordable=True, measured=range(FIRST_INPUT, FIRST_INPUT + len(INPUTS)))
