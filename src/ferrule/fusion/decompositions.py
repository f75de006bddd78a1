"""The composite operators that are taken apart, so that their pieces fuse with their neighbours."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.codegen.rows.axes import wrapped_dims
from ferrule.torch_api.capture import decompositions_of, is_known

aten = torch.ops.aten
# PyTorch's own decompositions of these end in operators that the fuser knows, and that its partitioner may recompute.
_BY_PYTORCH = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _softmax_backward_data
    elu elu_backward gelu_backward glu glu_backward leaky_relu_backward native_layer_norm_backward ones_like zeros_like
    detach new_zeros sigmoid_backward split tanh_backward
"""
LOG2_E = math.log2(math.e)
_NONE, _MEAN = 0, 1  # ATen's reductions of a loss


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _count(x: torch.Tensor, dim: Any) -> Any:
    return math.prod(x.shape[axis] for axis in wrapped_dims("mean", dim, x.ndim))


def _mean(x: torch.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    if not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    return (_widened(x.to(dtype or x.dtype)).sum(dim, keepdim) / _count(x, dim)).to(dtype or x.dtype)


def _var_mean(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """Two dependent sums, which a persistent reduction makes in one read."""
    if not x.is_floating_point():
        return NotImplemented
    mean, count = _mean(wide := _widened(x), dim, True), _count(x, dim)
    freedom = torch.sym_max(count - (1 if correction is None else correction), 0)
    variance = ((wide - mean) * (wide - mean)).sum(dim, keepdim) / freedom
    return variance.to(x.dtype), (mean if keepdim else mean.squeeze(wrapped_dims("var", dim, x.ndim))).to(x.dtype)


def _var(x: torch.Tensor, *args: Any, **options: Any) -> Any:
    return _var_mean(x, *args, **options)[0] if x.is_floating_point() else NotImplemented


def _layer_norm(x: torch.Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    """The statistics keep the compute type, as on a GPU. The backward is decomposed too, so it takes any."""
    variance, mean = _var_mean(wide := _widened(x), list(range(-len(shape), 0)), correction=0, keepdim=True)
    y = (wide - mean) * (rstd := (variance + eps).rsqrt())
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype).contiguous(), mean, rstd


def _split(x: torch.Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    """As slices, which can move past elementwise work. PyTorch's decomposition gives `as_strided`, which cannot."""
    ends = list(itertools.accumulate(sizes, initial=0))
    return [aten.slice(x, dim, start, end) for start, end in itertools.pairwise(ends)]


def _softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """With one division for each row."""
    if not (x.is_floating_point() and x.ndim and is_known(x.numel() > 0)):
        return NotImplemented
    wide = _widened(x.contiguous())
    powers = (wide - wide.amax(dim, True)).exp()
    return (powers * powers.sum(dim, True).reciprocal()).to(wide.dtype if half_to_float else x.dtype)


def _log_softmax_backward(grad: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> Any:
    """`exp2` is far cheaper than `exp`, and as good where no exponent is positive."""
    wide = _widened(grad)
    return (wide - (_widened(output) * LOG2_E).exp2() * wide.sum(dim, True)).to(dtype).contiguous()


def are_halves(shapes: Sequence[Sequence[Any]], dim: int) -> bool:
    """Whether these are two equal parts of a row, which one kernel can compute. It adds a guard."""
    is_row = len(shapes) == 2 and dim == len(shapes[0]) - 1 == len(shapes[1]) - 1
    return is_row and is_known(shapes[0][dim] == shapes[1][dim])


def _cat(parts: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """Only for the guard, which a backward's compiler would add too late."""
    are_halves([each.shape for each in parts], dim % max(parts[0].ndim, 1))
    return NotImplemented


def _gather(table: torch.Tensor, dim: int, index: torch.Tensor, **options: Any) -> Any:
    """Only for the guards. With them the index is known to span the table's other axes, where it does."""
    for axis in range(index.ndim if index.ndim == table.ndim else 0):
        if axis != dim % table.ndim:
            is_known(index.shape[axis] == table.shape[axis])
    return NotImplemented


def _stack(parts: Sequence[torch.Tensor], dim: int = 0) -> Any:
    joined = torch.cat([each.unsqueeze(dim) for each in parts], dim)
    return joined if joined.is_contiguous() else NotImplemented


def _slice_backward(grad: torch.Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    """Of half a row, as in RoPE and in a gate."""
    if dim % grad.ndim != grad.ndim - 1 or not (is_known(step == 1) and is_known(2 * grad.shape[-1] == sizes[-1])):
        return NotImplemented
    if not ((is_first := is_known(start == 0)) or is_known(start == grad.shape[-1])):
        return NotImplemented
    zeros = torch.full(grad.shape, 0, dtype=grad.dtype, device=grad.device)
    return torch.cat([grad, zeros] if is_first else [zeros, grad], -1).contiguous()


def _is_target(x: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
    return torch.where(target == ignore_index, -1, target)[:, None] == torch.arange(x.shape[1], device=x.device)


def _nll_loss(x: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    if weight is not None or x.ndim != 2 or target.dtype != torch.int64:
        return NotImplemented
    counts = (labels := target[:, None]) != ignore_index
    losses = torch.where(counts, -_widened(x.gather(1, torch.where(counts, labels, 0))), 0)
    if reduction == _NONE:
        return losses.to(x.dtype).squeeze(1), x.new_zeros(())
    count = counts.sum()
    return (losses.sum() / (count if reduction == _MEAN else 1)).to(x.dtype), count.to(x.dtype)


def _nll_loss_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int, ignored: int, count: Any
) -> Any:
    if weight is not None or x.ndim != 2 or target.dtype != torch.int64:
        return NotImplemented
    grad = grad[:, None] if reduction == _NONE else grad / count if reduction == _MEAN else grad
    return torch.where(_is_target(x, target, ignored), -grad, 0)


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    return decompositions_of([getattr(aten, name) for name in _BY_PYTORCH.split()]) | {
        aten.cat.default: _cat,
        aten.gather.default: _gather,
        aten.stack.default: _stack,
        aten._softmax.default: _softmax,
        aten._log_softmax_backward_data.default: _log_softmax_backward,
        aten.slice_backward.default: _slice_backward,
        aten.mean.default: _mean,
        aten.mean.dim: _mean,
        aten.var.correction: _var,
        aten.var_mean.correction: _var_mean,
        aten.native_layer_norm.default: _layer_norm,
        aten.nll_loss_forward.default: _nll_loss,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.split_with_sizes.default: _split,
    }
