"""group_norm and its backward, on inputs viewed as [batch, groups, channels of a group, positions].

In a contiguous input a group is one run of memory, so the forward is one reduction that also writes the output. In a
channels-last input a group is many short runs. There each channel is reduced first, with loads across the channels.
A group's results are then repeated for each of its channels, so that vectors may cross from one group to the next.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ferrule.codegen.combo import sharing_a_launch
from ferrule.codegen.operands import number_type
from ferrule.errors import ArgumentError, OperandError, UnsupportedError
from ferrule.op.backward_rules import Backward
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.op.sharding import is_dtensor
from ferrule.ops import combines
from ferrule.ops.combines import NO_MOMENTS, add_moments, average
from ferrule.ops.elementwise import FLOATS, Rules, derivative_of, make_kernel
from ferrule.ops.groups import Group
from ferrule.ops.norms import _add_pairs, _inverse_root, _mean_and_inverse_root, _scaled, _standardized
from ferrule.ops.rows import make_reduction

group = Group("Group normalization", "torch.nn.functional")
_NAME, _BACKWARD = "group_norm", "native_group_norm_backward"
_GROUP_AXES = (2, 3)


@triton.jit
def _channel_moments(mean: tl.tensor, squares: tl.tensor, positions: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return mean, squares, tl.zeros(mean.shape, mean.dtype) + positions.to(mean.dtype)  # type: ignore[attr-defined]


@triton.jit
def _without_count(mean: tl.tensor, squares: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return mean, squares


@triton.jit
def _group_statistics(mean: tl.tensor, squares: tl.tensor, n: tl.tensor, eps: float) -> tuple[tl.tensor, tl.tensor]:
    return mean, _inverse_root(squares, n, eps)


@triton.jit
def _for_each_channel(mean: tl.tensor, rstd: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return mean, rstd


def _normalized(
    input: tl.tensor, eps: float, mean: tl.tensor, rstd: tl.tensor, weight: tl.tensor = None, bias: tl.tensor = None
) -> tl.tensor:
    """`mean` and `rstd` are the input's own, so its gradient passes through them. Second derivatives need `eps`."""
    return _standardized(mean, rstd, input, weight, bias)


@triton.jit
def _channel_terms(input: tl.tensor, grad: tl.tensor, mean: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return grad * (input - mean), grad


@triton.jit
def _weighted_terms(
    centered: tl.tensor, plain: tl.tensor, rstd: tl.tensor, weight: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """A group's sums enter the input's gradient. Unweighted, the sums over the batch are dweight and dbias."""
    return _scaled(centered * rstd, weight), _scaled(plain, weight)


@triton.jit
def _gradient_coefficients(
    slope: tl.tensor, level: tl.tensor, rstd: tl.tensor, size: int, weight: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return _scaled(rstd, weight), average(slope, size) * rstd * rstd, average(level, size) * rstd


def _input_gradient(
    input: tl.tensor, grad: tl.tensor, mean: tl.tensor, gain: tl.tensor, slope: tl.tensor, level: tl.tensor
) -> tl.tensor:
    return grad * gain - (input - mean) * slope - level


def _in_torch(input: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    wide = torch.promote_types(input.dtype, torch.float32)
    weight, bias = (None if each is None else each.flatten().to(wide) for each in (weight, bias))
    output = functional.group_norm(input.flatten(1, 2).to(wide).contiguous(), input.shape[1], weight, bias, eps)
    return output.view(input.shape).to(input.dtype)


def _pair(name: str, *stages: Any) -> Any:
    return make_reduction(name, *stages, outputs="COMPUTE_TYPE COMPUTE_TYPE", dtypes=FLOATS)


_by_channel = _pair(_NAME, add_moments, NO_MOMENTS, combines.one_sample, _without_count)
_by_group = _pair(_NAME, add_moments, NO_MOMENTS, _channel_moments, _group_statistics, _for_each_channel)
_channel_sums = _pair(_BACKWARD, _add_pairs, (0, 0), _channel_terms)
_weighted_sums = make_reduction(
    _BACKWARD, _add_pairs, (0, 0), _weighted_terms, outputs="DEFAULT DEFAULT", result=lambda *inputs: inputs[-1]
)
_coefficients = make_reduction(
    _BACKWARD, _add_pairs, (0, 0), _weighted_terms, None, _gradient_coefficients, outputs="DEFAULT DEFAULT DEFAULT"
)
_gradient = make_kernel(_BACKWARD, _input_gradient, Rules(apart="grad mean gain slope level"))


def _launch_sums(*values: Any) -> None:
    """The outputs are the three coefficients, and then the gradients of the weight and the bias."""
    coefficients, sums, (centered, plain, rstd, weight, size) = values[:3], values[3:5], values[5:]
    first, second = ({f"out{at}": x for at, x in enumerate(each)} for each in (coefficients, sums))
    with sharing_a_launch() as call:
        call(_coefficients._definition, centered, plain, rstd, weight, size, 2, True, **first)
        call(_weighted_sums._definition, centered, plain, rstd, None, 0, False, sums[0].dtype, **second)


_both_sums = Handwritten("ops.group_norm_sums", _launch_sums)


def _gradients(grad: Tensor, input: Tensor, mean: Any, rstd: Any, weight: Any, dtype: Any, mask: Sequence[bool]) -> Any:
    """The gradients of the input, the weight and the bias, where `mask` asks for them. The last two have `dtype`."""
    centered, plain = _channel_sums(input, grad, mean, 3, True)
    size, found = input.shape[2] * input.shape[3], list[Any]([None, None, None])
    if mask[0] and (mask[1] or mask[2]) and not is_dtensor(input):
        outputs = [New(centered.shape, centered.dtype)] * 3 + [New(centered.shape[1:], dtype)] * 2
        sums = _both_sums(outputs, centered, plain, rstd, weight, size)
        found[:] = _gradient(input, grad, mean, *sums[:3]), *sums[3:]
    else:
        if mask[0]:
            found[0] = _gradient(input, grad, mean, *_coefficients(centered, plain, rstd, weight, size, 2, True))
        if mask[1] or mask[2]:
            found[1:] = _weighted_sums(centered, plain, rstd, None, 0, False, dtype)
    return tuple(each if wanted else None for each, wanted in zip(found, mask, strict=True))


def _backward(names: str) -> Backward:
    """The rule of an operator whose inputs, and then outputs, have these names."""
    places = {name: at for at, name in enumerate(names.split())}
    differentiable = [places[name] for name in ("input", "weight", "bias")]
    read = {places[name] for name in ("input", "weight", "bias", "mean", "rstd")}

    def in_torch(*values: Any) -> Tensor:
        return _in_torch(*(values[places[name]] for name in ("input", "eps", "weight", "bias")))

    def rule(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        if torch.is_grad_enabled():
            return derivative_of(in_torch)(grads, saved, wanted)
        input, weight, bias, mean, rstd = (saved[places[name]] for name in ("input", "weight", "bias", "mean", "rstd"))
        dtype = next(each.dtype for each in (weight, bias, input) if each is not None)
        found = _gradients(grads[0], input, mean, rstd, weight, dtype, [at in wanted for at in differentiable])
        return [found[differentiable.index(at)] for at in wanted]

    return Backward(rule, lambda wanted: read, with_outputs=True, recordable=True, first_gradient_only=True)


_fused: Any = make_reduction(
    _NAME,
    *(add_moments, NO_MOMENTS, combines.one_sample, _mean_and_inverse_root, _standardized),
    outputs="DEFAULT COMPUTE_TYPE COMPUTE_TYPE",
    dtypes=FLOATS,
)
_fused._definition.backward = _backward("input eps weight bias dim keepdim dtype output mean rstd")
_normalize: Any = make_kernel(_NAME, _normalized, Rules(apart="mean rstd weight bias", row_axes=lambda *_: _GROUP_AXES))
_normalize._definition.backward = _backward("input eps mean rstd weight bias")


def _check(input: Any, groups: Any, *parameters: Any) -> None:
    if not isinstance(input, Tensor) or any(each is not None and not isinstance(each, Tensor) for each in parameters):
        raise ArgumentError(f"{_NAME}: the input must be a tensor, and the weight and bias tensors or None.")
    if number_type(groups) is not int:
        raise ArgumentError(f"{_NAME}: num_groups must be an int, not {groups!r}.")
    if input.dtype not in FLOATS or input.layout != torch.strided:
        raise UnsupportedError(f"{_NAME} is not implemented for a {input.layout} tensor of {input.dtype}. Convert it.")
    if input.ndim < 2:
        raise OperandError(f"{_NAME}: the input needs a batch and channels, but has the shape {tuple(input.shape)}.")
    if groups < 1 or input.shape[1] % groups:
        raise OperandError(f"{_NAME}: num_groups must divide the {input.shape[1]} channels, but is {groups}.")
    given = [each for each in parameters if each is not None]
    if any(tuple(each.shape) != (input.shape[1],) for each in given):
        raise OperandError(f"{_NAME}: a weight or bias must have the shape ({input.shape[1]},), one for each channel.")
    if any(x.dtype != given[0].dtype or x.dtype not in (input.dtype, _statistics_dtype(input)) for x in given):
        raise OperandError(f"{_NAME}: the weight and bias must be {input.dtype}, or both float32 for a half type.")


def _statistics_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """A view, for a contiguous or channels-last tensor."""
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _per_channel(parameter: Tensor | None, groups: int) -> Tensor | None:
    return None if parameter is None else parameter.reshape(groups, parameter.shape[0] // groups, 1)


def _forward(input: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, bias = _grouped(input, groups), _per_channel(weight, groups), _per_channel(bias, groups)
    if input.stride(1) == 1 and input.shape[1] > 1 and x.shape[3] > 1:
        mean, rstd = _by_group(*_by_channel(x.detach(), 3, True), x.shape[3], eps, 2, True)
        output = _normalize(x, eps, mean, rstd, weight, bias)
    else:
        output, mean, rstd = _fused(x, eps, weight, bias, _GROUP_AXES, True)
    return output.reshape(input.shape), mean, rstd


def _check_sizes(input: Tensor, batch: int, channels: int, positions: int) -> None:
    if (*input.shape[:2], math.prod(input.shape[2:])) != (batch, channels, positions):
        raise OperandError(f"{_NAME}: the shape {tuple(input.shape)} is not {batch} x {channels} x {positions}.")


def _native_group_norm(input: Tensor, weight: Any, bias: Any, *others: Any) -> Any:
    *sizes, groups, eps = others
    _check(input, groups, weight, bias)
    _check_sizes(input, *sizes)
    output, *statistics = _forward(input, groups, weight, bias, eps)
    dtype = next(each.dtype for each in (weight, bias, input) if each is not None)  # as PyTorch's backward wants
    return output, *(each[:, :, 0, 0].to(dtype).contiguous() for each in statistics)


def _native_group_norm_backward(grad: Tensor, input: Tensor, mean: Any, rstd: Any, weight: Any, *others: Any) -> Any:
    *sizes, groups, mask = others
    _check(input, groups, weight)
    _check_sizes(input, *sizes)
    if grad.shape != input.shape or any(each.numel() != sizes[0] * groups for each in (mean, rstd)):
        raise OperandError(f"{_BACKWARD}: the gradient or the statistics do not fit the shape {tuple(input.shape)}.")
    mean, rstd = (each.reshape(sizes[0], groups, 1, 1) for each in (mean, rstd))
    weight = _per_channel(weight, groups)
    found = _gradients(_grouped(grad, groups), _grouped(input, groups), mean, rstd, weight, mean.dtype, mask)
    shapes = input.shape, sizes[1], sizes[1]
    return tuple(None if each is None else each.reshape(shape) for each, shape in zip(found, shapes, strict=True))


@group.function(
    overloads={"native_group_norm.default": _native_group_norm, f"{_BACKWARD}.default": _native_group_norm_backward},
    exceptions=["A channels-last input gives a channels-last result on every device."],
)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    _check(input, num_groups, weight, bias)
    if input.numel() == num_groups:
        raise OperandError(f"{_NAME}: each group of the shape {tuple(input.shape)} has one value, but needs more.")
    return _forward(input, num_groups, weight, bias, eps)[0]
