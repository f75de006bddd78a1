"""`flashinfer.activation`. The first half of the last axis is the gate."""

from typing import Any

from torch import Tensor

from ferrule.compat.flashinfer.missing import missing_names
from ferrule.compat.flashinfer.utils import check_shape_dtype_device
from ferrule.errors import OperandError
from ferrule.ops import decoder_layers

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]
__getattr__ = missing_names(__name__)


def _halves(input: Tensor, out: Tensor | None) -> tuple[Tensor, ...]:
    if not input.ndim or input.shape[-1] % 2:
        raise OperandError(f"A gated activation halves the last axis, but the input's shape is {list(input.shape)}.")
    halves = input.chunk(2, -1)
    if out is not None:  # The operator would resize it, as PyTorch's do.
        check_shape_dtype_device(out, halves[0].shape, None, None, "out")
    return halves


def silu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Any:
    return decoder_layers.silu_and_mul(*_halves(input, out), out=out)


def gelu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Any:
    return decoder_layers.gelu_and_mul(*_halves(input, out), out=out)


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Any:
    return decoder_layers.gelu_tanh_and_mul(*_halves(input, out), out=out)
