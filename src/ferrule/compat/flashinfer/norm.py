"""`flashinfer.norm`. Gemma's forms multiply by 1 + weight."""

from typing import Any

from torch import Tensor

from ferrule.compat.flashinfer.missing import missing_names, refuse_options
from ferrule.compat.flashinfer.utils import check_shape_dtype_device
from ferrule.ops.decoder_layers import add_rms_norm, rms_norm
from ferrule.ops.norms import layer_norm

__all__ = ["fused_add_rmsnorm", "gemma_fused_add_rmsnorm", "gemma_rmsnorm", "layernorm", "rmsnorm"]
__getattr__ = missing_names(__name__)


def _norm(input: Tensor, weight: Tensor, eps: float, shift: float, out: Tensor | None) -> Any:
    if out is not None and out is not input:  # The operator would resize it, as PyTorch's do.
        check_shape_dtype_device(out, input.shape, None, None, "out")
    return rms_norm(input, eps, weight, shift, -1, out=out)


def rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None,
    *, backend: str = "auto",
) -> Any:  # fmt: skip
    if backend != "auto":
        refuse_options("rmsnorm", {"backend": backend})
    return _norm(input, weight, eps, 0.0, out)


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Any:
    return _norm(input, weight, eps, 1.0, out)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Adds `input` to `residual`, and writes the norm of that sum into `input`."""
    add_rms_norm(input, residual, eps, weight, 0.0, -1, out0=input, out1=residual)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    add_rms_norm(input, residual, eps, weight, 1.0, -1, out0=input, out1=residual)


def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Any:
    return layer_norm(input, input.shape[-1:], gemma, beta, eps)
