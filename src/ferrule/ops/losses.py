"""cross_entropy, and the checks that it shares with linear_cross_entropy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.errors import ArgumentError, DimensionError, OperandError, UnsupportedError
from ferrule.op.backward_rules import Backward
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.op.torch_states import is_plain_call
from ferrule.ops.class_indices import put
from ferrule.ops.elementwise import FLOATS, as_new, derivative_of
from ferrule.ops.groups import Group
from ferrule.ops.loss_kernels import Criterion
from ferrule.symbolic.symbols import as_float

group = Group("Losses", "torch.nn.functional")
# The arguments of the hand-written operator: the logits, then the criterion's.
_ARGUMENTS = 1 + len(Criterion._fields)


def check_tensors(name: str, input: Any, target: Any, **optional: Any) -> None:
    """Each is a strided tensor on the input's device. All but the target hold floats."""
    given = {key: value for key, value in optional.items() if value is not None}
    for key, value in {"input": input, "target": target, **given}.items():
        if not isinstance(value, Tensor):
            raise ArgumentError(f"{name}: {key} must be a tensor, not {type(value).__name__}.")
        if value.layout != torch.strided or value.is_nested:
            raise UnsupportedError(f"{name}: {key} is sparse or nested, but only strided tensors are supported.")
        if value.device != input.device:
            raise OperandError(f"{name}: {key} is on {value.device}, but input is on {input.device}. Move it.")
        if key != "target" and value.dtype not in FLOATS:
            raise UnsupportedError(f"{name} is not implemented for {value.dtype}, the dtype of {key}. Convert it.")


def check_options(name: str, ignore_index: Any, reduction: Any, smoothing: Any) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f"{name}: {reduction!r} is not a valid value for reduction. Pass 'none', 'mean' or 'sum'.")
    if not isinstance(ignore_index, int | torch.SymInt) or isinstance(ignore_index, bool):
        raise ArgumentError(f"{name}: ignore_index must be an int, not {ignore_index!r}.")
    if not isinstance(smoothing, int | float | torch.SymFloat) or not 0 <= smoothing <= 1:
        raise OperandError(f"{name}: label_smoothing must be between 0.0 and 1.0, not {smoothing!r}.")


def checked_target(name: str, target: Tensor, shape: Sequence[int], axis: int, ignore_index: int) -> Tensor:
    """The target as a `Criterion` holds it, for logits of this shape whose classes lie along `axis`."""
    batch, classes, positions = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    if classes == 0:
        raise UnsupportedError(f"{name}: There must be at least one class.")
    if target.dtype in FLOATS and tuple(target.shape) == tuple(shape):
        if ignore_index >= 0:
            raise OperandError(f"{name}: ignore_index is not supported for a target of probabilities.")
        return target.reshape(batch, classes, positions)
    rows = (*shape[:axis], *shape[axis + 1 :])
    fits = tuple(target.shape) == rows or (not rows and tuple(target.shape) == (1,))
    if not fits or target.dtype not in (torch.int64, torch.uint8):
        raise OperandError(
            f"{name}: the target is {target.dtype} in the shape {tuple(target.shape)}. It must hold int64 class "
            f"indices in the shape {rows}, or probabilities in the shape {tuple(shape)}."
        )
    return target.to(torch.int64).reshape(batch, 1, positions).contiguous()


def checked_weight(name: str, key: str, weight: Tensor | None, classes: int, target: Tensor) -> Tensor | None:
    if weight is None:
        return None
    if tuple(weight.shape) != (classes,):
        raise OperandError(f"{name}: {key} must have the shape ({classes},), not {tuple(weight.shape)}.")
    if weight.requires_grad and torch.is_grad_enabled() and not target.is_floating_point():
        raise OperandError(f"{name} of class indices is not differentiable with respect to {key}. Detach it.")
    return weight.reshape(1, classes, 1)


def is_autocasting(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def loss_dtype(logits: torch.dtype, target: Tensor, weight: Tensor | None) -> torch.dtype:
    """The dtype of PyTorch's loss. Under autocast it is float32, for which the kernels need no copy of the logits."""
    dtype = logits
    if target.is_floating_point():
        dtype = torch.promote_types(dtype, target.dtype)
        dtype = dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    return torch.promote_types(dtype, torch.float32) if is_autocasting(target) else dtype


def row_outputs(logits: torch.dtype, criterion: Criterion) -> list[New]:
    """The `peak`, `log` and `mass` of `Rows`, which the backward reads."""
    batch, _, positions = criterion.target.shape
    rows = New((batch, 1, positions), torch.promote_types(logits, torch.float32))
    unused = New((1,), rows.dtype)  # a call with an empty tensor gets no general plan
    return [rows, rows, rows if criterion.is_soft else unused]


def loss_of(outputs: Sequence[Tensor]) -> Tensor:
    """The loss, with its version reset to 0. Not under a dispatch mode: selective checkpointing would see a write."""
    return as_new(outputs[0]) if not torch.compiler.is_compiling() and is_plain_call(outputs[:1]) else outputs[0]


def loss_in_torch(logits: Tensor, *arguments: Any) -> Tensor:
    """For the derivatives that have no kernels. An unreduced loss is flat."""
    target, weight, ignore_index, smoothing, softcap, reduction = arguments
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return functional.cross_entropy(
        logits,
        target if target.is_floating_point() else target[:, 0],
        None if weight is None else weight.flatten().to(logits.dtype),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=smoothing or 0.0,
    ).flatten()


def _forward(loss: Tensor, peak: Tensor, log: Tensor, mass: Tensor, logits: Tensor, *arguments: Any) -> None:
    criterion = Criterion(*arguments)
    rows = criterion.with_soft_loss(criterion.rows(peak, log, mass))
    criterion.measure(rows, logits)
    criterion.write_loss(loss, rows)


def _backward(out: Tensor, grad: Tensor, peak: Tensor, log: Tensor, mass: Tensor, logits: Tensor, *others: Any) -> None:
    criterion, classes = Criterion(*others), logits.shape[1]
    rows = criterion.rows(peak, log, mass)
    scales = criterion.scales(rows, grad, criterion.denominator(rows))
    criterion.write_gradient(out, logits, rows, scales, classes)
    if criterion.indices is not None:
        criterion.pick(rows, logits)
        put(out, criterion.target_gradients(rows, scales, classes), criterion.target, criterion.ignore_index)


def _gradients(grads: Sequence[Tensor], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
    arguments, (_, peak, log, mass) = saved[:_ARGUMENTS], saved[_ARGUMENTS:]
    if torch.is_grad_enabled() or wanted != (0,):
        return derivative_of(loss_in_torch)([grads[0].flatten()], arguments, wanted)
    logits, grad = arguments[0], grads[0].reshape(peak.shape) if grads[0].ndim else grads[0]
    _, classes, positions = logits.shape
    strides = (classes * positions, 1, classes) if positions > 1 and logits.stride(1) == 1 else None  # channels last
    return _BACKWARD([New(logits.shape, logits.dtype, strides)], grad, peak, log, mass, *arguments)


def _all_but_the_loss(wanted: tuple[int, ...]) -> set[int]:
    return set(range(_ARGUMENTS + 4)) - {_ARGUMENTS}


_BACKWARD = Handwritten("ops.cross_entropy_backward", _backward)
_FORWARD = Handwritten(
    "ops.cross_entropy", _forward, Backward(_gradients, _all_but_the_loss, with_outputs=True, first_gradient_only=True)
)


@group.function(
    exceptions=[
        "It saves the logits, where PyTorch saves their log_softmax.",
        "The weight may have any float dtype.",
        "A negative label_smoothing is refused.",
        "There must be at least one class.",
        "It takes no DTensor.",
    ]
)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    name = "cross_entropy"
    if size_average is not None or reduce is not None:  # PyTorch's older spelling, in which None means True
        reduction = "none" if reduce is not None and not reduce else "mean" if size_average in (None, True) else "sum"
    check_tensors(name, input, target, weight=weight)
    check_options(name, ignore_index, reduction, label_smoothing)
    if not input.ndim:
        raise DimensionError(f"{name}: the input has no dimensions, but needs one for the classes.")
    axis = min(input.ndim - 1, 1)
    target = checked_target(name, target, input.shape, axis, ignore_index)
    weight = checked_weight(name, "weight", weight, input.shape[axis], target)
    smoothing = as_float(label_smoothing) if label_smoothing > 0 else None
    criterion = Criterion(target, weight, ignore_index, smoothing, None, reduction)
    shape = (*input.shape[:axis], *input.shape[axis + 1 :]) if reduction == "none" else ()
    outputs = [New(shape, loss_dtype(input.dtype, target, weight)), *row_outputs(input.dtype, criterion)]
    logits = input.reshape(target.shape[0], input.shape[axis], target.shape[2])
    return loss_of(_FORWARD(outputs, logits, *criterion))
