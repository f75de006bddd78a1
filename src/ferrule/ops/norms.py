"""layer_norm and rms_norm, with their backwards. Their operators take `normalized_shape` in the place of `dim`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ferrule import math as fm
from ferrule.codegen.rows.persistent import Features, PersistentReduction
from ferrule.codegen.rows.within_blocks import row_sum
from ferrule.errors import ArgumentError, OperandError
from ferrule.op.backward_rules import is_tracked
from ferrule.op.recording import is_exporting
from ferrule.op.sharding import is_dtensor
from ferrule.ops import combines
from ferrule.ops.combines import add, average
from ferrule.ops.elementwise import FLOATS, Function
from ferrule.ops.rows import make_reduction
from ferrule.ops.softmaxes import group
from ferrule.settings import current

Shape = Sequence[int]
_SINGLE_EPSILON, _DOUBLE_EPSILON = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


@triton.jit
def _scaled(x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    if weight is not None:
        x = x * weight
    return x


@triton.jit
def _inverse_root(squares: tl.tensor, count: tl.tensor, eps: float) -> tl.tensor:
    return fm.rsqrt(average(squares, count) + eps)


@triton.jit
def _rescaled(rstd: tl.tensor, input: tl.tensor, weight: tl.tensor = None) -> tl.tensor:
    return _scaled(input * rstd, weight)


@triton.jit
def _mean_and_inverse_root(
    mean: tl.tensor, squares: tl.tensor, n: tl.tensor, count: tl.tensor, eps: float
) -> tuple[tl.tensor, tl.tensor]:
    return mean, _inverse_root(squares, count, eps)


@triton.jit
def _standardized(
    mean: tl.tensor, rstd: tl.tensor, input: tl.tensor, weight: tl.tensor = None, bias: tl.tensor = None
) -> tl.tensor:
    y = _scaled((input - mean) * rstd, weight)
    if bias is not None:
        y = y + bias
    return y


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def _layer_terms(
    input: tl.tensor, grad: tl.tensor, mean: tl.tensor, rstd: tl.tensor, weight: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """The terms whose row sums enter the input's gradient. Unweighted, their column sums are dweight and dbias."""
    scaled = _scaled(grad, weight)
    return scaled * ((input - mean) * rstd), scaled


@triton.jit
def _averages(a: tl.tensor, b: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return average(a, count), average(b, count)


@triton.jit
def _layer_gradient(
    slope: tl.tensor,
    level: tl.tensor,
    input: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor = None,
) -> tl.tensor:
    return rstd * (_scaled(grad, weight) - level - (input - mean) * rstd * slope)


@triton.jit
def _rms_term(input: tl.tensor, grad: tl.tensor, rstd: tl.tensor, weight: tl.tensor = None) -> tl.tensor:
    return _scaled(grad, weight) * (input * rstd)


@triton.jit
def _rms_gradient(
    slope: tl.tensor, input: tl.tensor, grad: tl.tensor, rstd: tl.tensor, weight: tl.tensor = None
) -> tl.tensor:
    return rstd * (_scaled(grad, weight) - input * rstd * slope)


@triton.jit
def _layer_norm_backward(
    mask: tl.tensor, count: tl.tensor, input: tl.tensor, grad: tl.tensor, mean: tl.tensor, rstd: tl.tensor,
    weight: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    slopes, levels = _layer_terms(input, grad, mean, rstd, weight)
    slope = average(row_sum(slopes, mask), count)
    level = average(row_sum(levels, mask), count)
    return _layer_gradient(slope, level, input, grad, mean, rstd, weight), grad * ((input - mean) * rstd), grad


@triton.jit
def _rms_norm_backward(
    mask: tl.tensor, count: tl.tensor, input: tl.tensor, grad: tl.tensor, rstd: tl.tensor, weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slope = average(row_sum(_rms_term(input, grad, rstd, weight), mask), count)
    return _rms_gradient(slope, input, grad, rstd, weight), _rms_term(input, grad, rstd)


_FEATURES = Features(chunked="unaligned")
_layer_one_pass = PersistentReduction(
    "ops.layer_norm_backward",
    _layer_norm_backward,
    ("elements", "columns", "columns"),
    _FEATURES._replace(few_warps=True),
)
_rms_one_pass = PersistentReduction("ops.rms_norm_backward", _rms_norm_backward, ("elements", "columns"), _FEATURES)


def _trailing(*inputs: Any) -> tuple[int, ...]:
    return tuple(range(-len(inputs[-3]), 0))


def _leading(input: Tensor, *others: Any) -> tuple[int, ...]:
    return tuple(range(input.ndim - len(others[-3])))


def _check_shapes(name: str, input: Tensor, shape: Any, *parameters: Tensor | None) -> None:
    if not shape or tuple(input.shape)[-len(shape) :] != shape:
        raise OperandError(f"{name}: normalized_shape {shape} must be the last sizes of {tuple(input.shape)}.")
    for each in parameters:
        if each is not None and (tuple(each.shape) != shape or each.dtype not in FLOATS):
            raise OperandError(f"{name}: a weight or bias must hold floats in the shape {shape}.")


def _check_layer(input: Tensor, eps: float, weight: Any, bias: Any, shape: Any, *options: Any) -> None:
    _check_shapes("layer_norm", input, shape, weight, bias)
    dtypes = {each.dtype for each in (weight, bias) if each is not None}
    if not (dtypes <= {input.dtype} or dtypes == {torch.promote_types(input.dtype, torch.float32)}):
        raise OperandError(f"layer_norm: the weight and bias must be {input.dtype}, or both float32 for a half type.")


def _check_backward(name: str, input: Tensor, grad: Tensor, *others: Any) -> None:
    *statistics, weight, shape = others
    _check_shapes(name, input, shape, weight)
    if (grad.shape, grad.dtype) != (input.shape, input.dtype):
        raise OperandError(f"{name}: the gradient must have the shape and dtype of the input.")
    wanted = (*input.shape[: -len(shape)], *[1] * len(shape))
    if any(tuple(each.shape) != wanted or each.dtype not in FLOATS for each in statistics):
        raise OperandError(f"{name}: the statistics must hold floats in the shape {wanted}.")


def _takes_one_pass(operator: PersistentReduction, tensors: Sequence[Any], shape: Shape) -> bool:
    """Whether the input's and the parameters' gradients come from one read of the rows, by a mixed-order reduction."""
    input, tensors = tensors[0], [each for each in tensors if each is not None]
    if not all(isinstance(x, Tensor) and x.dtype in FLOATS and x.device == input.device for x in tensors):
        return False  # the separate kernels name what is wrong
    if torch.compiler.is_dynamo_compiling() or is_tracked(tensors) or any(map(is_dtensor, tensors)) or not input.ndim:
        return False
    if is_exporting() or current().batch_invariant or (input.is_cpu and current().cpu_backend != "interpreter"):
        return False
    fits = (input.numel() > 0) & (math.prod(shape) <= operator.longest) & (input.stride(-1) == 1)
    if not isinstance(fits, torch.SymBool):
        return bool(fits)
    from ferrule.torch_api.symbolic import guard_or_false

    return guard_or_false(fits)  # the number of rows may depend on data


def _backward_kernels(name: str, sums: tuple[Any, Any, Any], finalize: Any, then: Any, outputs: str) -> list[Function]:
    """Two reductions: for the input's gradient, and for the parameters' gradients, whose dtype is `dtype`."""
    rules: dict[str, Any] = {"dtypes": FLOATS, "check": lambda *inputs: _check_backward(name, *inputs[:-2])}
    return [
        make_reduction(name, *sums, finalize, then, dims=_trailing, **rules),
        make_reduction(name, *sums, outputs=outputs, dims=_leading, result=lambda *inputs: inputs[-1], **rules),
    ]


_layer_input, _layer_parameters = _backward_kernels(
    "native_layer_norm_backward", (_add_pairs, (0, 0), _layer_terms), _averages, _layer_gradient, "DEFAULT DEFAULT"
)
_rms_input, _rms_weight = _backward_kernels(
    "_fused_rms_norm_backward", (add, 0, _rms_term), average, _rms_gradient, "DEFAULT"
)


def _across_rows(kernel: Function, tensors: tuple[Tensor, ...], shape: Shape, like: Tensor) -> Any:
    if tensors[0].ndim == len(shape):  # An empty `dim` would mean all.
        tensors = tuple(each[None] for each in tensors)
    return kernel(*tensors, None, shape, False, None if like.dtype == tensors[0].dtype else like.dtype)


@group.function(module="torch.ops.aten")
def native_layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> Any:
    shape, tensors = tuple(normalized_shape), (input, grad_out, mean, rstd)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (*tensors, weight)):
        _check_backward("native_layer_norm_backward", *tensors, weight, shape)  # ATen would read out of bounds
        return torch.ops.aten.native_layer_norm_backward(grad_out, input, shape, mean, rstd, weight, bias, output_mask)
    wanted = {at: each for at, each in ((1, weight), (2, bias)) if output_mask[at] and each is not None}
    if output_mask[0] and wanted and _takes_one_pass(_layer_one_pass, (*tensors, weight), shape):
        _check_backward("native_layer_norm_backward", *tensors, weight, shape)
        all_three = _layer_one_pass([input.dtype, *[wanted[min(wanted)].dtype] * 2], len(shape), *tensors, weight)
        return tuple(each if not at or at in wanted else None for at, each in enumerate(all_three))
    found = [_layer_input(*tensors, weight, shape) if output_mask[0] else None, None, None]
    if wanted:
        sums = _across_rows(_layer_parameters, tensors, shape, wanted[min(wanted)])
        for at in wanted:
            found[at] = sums[at - 1]
    return tuple(found)


@group.function(module="torch.ops.aten", exceptions=["It refuses inputs that require grad."])
def _fused_rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: Sequence[bool],
) -> Any:
    shape, tensors = tuple(normalized_shape), (input, grad_out, rstd)
    if all(output_mask) and weight is not None and _takes_one_pass(_rms_one_pass, (*tensors, weight), shape):
        _check_backward("_fused_rms_norm_backward", *tensors, weight, shape)
        return tuple(_rms_one_pass([input.dtype, weight.dtype], len(shape), *tensors, weight))
    return (
        _rms_input(*tensors, weight, shape) if output_mask[0] else None,
        _across_rows(_rms_weight, tensors, shape, weight) if output_mask[1] and weight is not None else None,
    )


def _layer_backward(grad: Tensor, wanted: Any, *kept: Any) -> Any:
    input, _, weight, bias, shape, *_, mean, rstd = kept
    found = native_layer_norm_backward(grad, input, shape, mean, rstd, weight, bias, [at in wanted for at in (0, 2, 3)])
    return found[0], None, *found[1:]


def _rms_backward(grad: Tensor, wanted: Any, *kept: Any) -> Any:
    input, _, weight, shape, *_, rstd = kept
    found = _fused_rms_norm_backward(grad, input, shape, rstd, weight, [at in wanted for at in (0, 2)])
    return found[0], None, found[1]


def _torch_layer_norm(input: Tensor, eps: float, weight: Any, bias: Any, shape: Any, *options: Any) -> Tensor:
    """PyTorch mixes dtypes only on the CPU."""
    dtype = next((each.dtype for each in (weight, bias) if each is not None), input.dtype)
    return functional.layer_norm(input.to(dtype), shape, weight, bias, eps).to(input.dtype)


_layer_norm = make_reduction(
    "layer_norm",
    combines.add_moments,
    combines.NO_MOMENTS,
    combines.one_sample,
    _mean_and_inverse_root,
    _standardized,
    outputs="DEFAULT COMPUTE_TYPE COMPUTE_TYPE",
    dtypes=FLOATS,
    dims=_trailing,
    check=_check_layer,
    like=_torch_layer_norm,
    backward=_layer_backward,
)
_rms_norm = make_reduction(
    "rms_norm",
    add,
    0,
    combines.square,
    _inverse_root,
    _rescaled,
    outputs="DEFAULT COMPUTE_TYPE",
    dtypes=FLOATS,
    dims=_trailing,
    check=lambda input, eps, weight, shape, *options: _check_shapes("rms_norm", input, shape, weight),
    like=lambda input, eps, weight, shape, *options: functional.rms_norm(input, shape, weight, eps),
    backward=_rms_backward,
)


def _native_layer_norm(input: Tensor, shape: Shape, weight: Any, bias: Any, eps: float) -> Any:
    output, mean, rstd = _layer_norm(input, eps, weight, bias, tuple(shape), True)
    if input.is_cpu:  # there PyTorch's backward wants the statistics in the parameters' dtype
        dtype = next(each.dtype for each in (weight, bias, input) if each is not None)
        mean, rstd = mean.to(dtype), rstd.to(dtype)
    return output, mean, rstd


def _fused_rms_norm(input: Tensor, shape: Shape, weight: Tensor | None, eps: float | None) -> Any:
    if eps is None:
        eps = _DOUBLE_EPSILON if input.dtype == torch.float64 else _SINGLE_EPSILON
    return _rms_norm(input, eps, weight, tuple(shape), True)


def _not_a_shape(name: str, shape: Any) -> ArgumentError:
    return ArgumentError(f"{name}: normalized_shape must be a tuple or list of sizes, not {shape!r}.")


@group.function(module="torch.nn.functional", overloads={"native_layer_norm.default": _native_layer_norm})
def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    if not isinstance(normalized_shape, tuple | list):
        raise _not_a_shape("layer_norm", normalized_shape)
    return _layer_norm(input, eps, weight, bias, tuple(normalized_shape), True)[0]


@group.function(module="torch.nn.functional", overloads={"_fused_rms_norm.default": _fused_rms_norm})
def rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None) -> Any:
    if not isinstance(normalized_shape, tuple | list):
        raise _not_a_shape("rms_norm", normalized_shape)
    return _fused_rms_norm(input, normalized_shape, weight, eps)[0]
