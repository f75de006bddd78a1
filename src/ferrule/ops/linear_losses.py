"""linear_cross_entropy: its checks, and which pass computes its gradients. `logit_chunks` has the two passes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ferrule import math as fm
from ferrule.errors import ArgumentError, OperandError
from ferrule.kernel.decorators import jit
from ferrule.launch.tensors import is_intercepted
from ferrule.op.backward_rules import Backward, is_tracked
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.op.torch_states import is_plain_call
from ferrule.ops import logit_chunks, losses
from ferrule.ops.arithmetic import mul
from ferrule.ops.elementwise import FLOATS, derivative_of
from ferrule.ops.loss_kernels import Criterion
from ferrule.quant.reference import runs_on_torch
from ferrule.symbolic.symbols import as_float
from ferrule.torch_api.autograd import retains_graph
from ferrule.triton_api.host_math import cdiv

_NAME = "linear_cross_entropy"
# The arguments of the hand-written operator: the input, the weight, the bias, the logits' dtype and the criterion's.
_ARGUMENTS = 4 + len(Criterion._fields)
_NOTHING = New((0,), torch.float32)
_BLOCK, _WARPS = 16384, 16


@jit
def rescale(x: tl.tensor, factor: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The factor is usually 1, which only the device knows. Then nothing moves."""
    scale = tl.load(factor)
    if scale != 1:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        scaled = fm.cast(tl.load(x + at, at < count), scale.dtype) * scale
        tl.store(x + at, fm.cast(scaled, x.dtype.element_ty), at < count)


def _rescale(x: Tensor, factor: Tensor) -> None:
    if runs_on_torch(x):
        x.mul_(factor.item())
    else:
        rescale[(cdiv(x.numel(), _BLOCK),)](x, factor, x.numel(), _BLOCK, num_warps=_WARPS, enable_fp_fusion=False)


_RESCALE = Handwritten("ops.linear_cross_entropy_rescale", _rescale)
_BACKWARD = Handwritten("ops.linear_cross_entropy_backward", logit_chunks.backward)


def _times(gradient: Tensor, factor: Tensor) -> Any:
    """In place if nothing reads the saved gradient again. Inductor does the same, but only for PyTorch's operators."""
    if is_intercepted(gradient):
        return gradient.to(factor.dtype) * factor
    if factor.ndim or retains_graph() or not is_plain_call([gradient, factor]):
        return mul(gradient, factor)
    return _RESCALE([gradient.detach()], factor)[0]  # as a saved output, it has the forward's grad_fn


def _in_torch(input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *arguments: Any) -> Tensor:
    logits = functional.linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return losses.loss_in_torch(logits[..., None], *arguments)


def _gradients(grads: Sequence[Tensor], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
    arguments, (_, peak, log, mass, picked, seed, *early) = saved[:_ARGUMENTS], saved[_ARGUMENTS:]
    if torch.is_grad_enabled() or wanted[-1] > 2:
        return derivative_of(_in_torch)([grads[0].flatten()], arguments, wanted)
    grad = grads[0].reshape(peak.shape) if grads[0].ndim else grads[0]
    if all(early[at].numel() > 0 for at in wanted):
        factor = (grad[:, 0] if grad.ndim else grad).to(seed.dtype) / seed
        return [_times(early[at], factor) for at in wanted]
    _, weight, _, dtype = arguments[:4]
    dtypes = peak.dtype, dtype if weight.dtype == dtype else peak.dtype, peak.dtype
    outputs = [New(arguments[at].shape, dtypes[at]) if at in wanted else _NOTHING for at in range(3)]
    found = _BACKWARD(outputs, grad, peak, log, mass, picked, *arguments)
    return [found[at] for at in wanted]


def _all_but_the_loss(wanted: tuple[int, ...]) -> set[int]:
    return set(range(_ARGUMENTS + 9)) - {_ARGUMENTS}


_FORWARD = Handwritten(
    f"ops.{_NAME}",
    logit_chunks.forward,
    Backward(_gradients, _all_but_the_loss, with_outputs=True, first_gradient_only=True),
)


def _early_gradients(input: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype, criterion: Criterion) -> list[New]:
    """The buffers of the gradients that the forward computes. It computes all that are wanted, or none."""
    wanted = [is_tracked([each]) for each in (input, weight, bias)]
    tokens, width = input.shape
    wide = torch.promote_types(dtype, torch.float32)
    # Float32 sums for a half weight's gradient must take no more room than a chunk of the logits.
    is_narrow = wanted[1] and weight.dtype != wide and tokens < 2 * width * logit_chunks.CHUNKS
    if (
        not any(wanted)
        or tokens == 0
        or criterion.indices is None  # probabilities have no largest term to add last, and no bound
        or (is_narrow and not weight.dtype == dtype == torch.bfloat16)  # fp16 lacks the range for unscaled sums
        or (criterion.reduction == "none" and (wanted[1] or wanted[2]))  # each token will get a factor of its own
    ):
        return [_NOTHING] * 3
    sums = dtype if is_narrow else wide
    return [
        New(input.shape, sums) if wanted[0] else _NOTHING,
        New(weight.shape, sums) if wanted[1] else _NOTHING,
        New(bias.shape, wide) if wanted[2] else _NOTHING,
    ]


def _logits_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype that `linear` would return. Autocast is applied here, so that a float32 weight gets float32 sums."""
    dtypes = [each.dtype for each in (input, weight, bias) if each is not None]
    if torch.float64 not in dtypes and losses.is_autocasting(input):
        return torch.get_autocast_dtype(input.device.type)
    if any(each != input.dtype for each in dtypes):
        raise OperandError(f"{_NAME}: the input, weight and bias need one dtype, but have {dtypes}. Convert them.")
    return input.dtype


def _check_layer(input: Tensor, weight: Tensor, bias: Tensor | None, softcap: Any, dtype: Any) -> None:
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not input.ndim or input.shape[-1] != weight.shape[1]:
        raise OperandError(
            f"{_NAME}: the input must be [..., features] and the weight [classes, features], but their shapes are "
            f"{tuple(input.shape)} and {tuple(getattr(weight, 'shape', ()))}."
        )
    if bias is not None and tuple(bias.shape) != (weight.shape[0],):
        raise OperandError(f"{_NAME}: the bias must have the shape ({weight.shape[0]},), not {tuple(bias.shape)}.")
    if softcap is not None and not (isinstance(softcap, int | float | torch.SymFloat) and 0 < softcap < math.inf):
        raise ArgumentError(f"{_NAME}: softcap must be None or a positive, finite number, not {softcap!r}.")
    if dtype is not None and dtype not in FLOATS:
        raise ArgumentError(f"{_NAME}: dtype must be None or a float dtype, not {dtype!r}.")


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, weight, bias), target)`, computed on one chunk of the logits at a time.

    The classes are the last dimension, so `input` is [..., features] and `target` is [...]. With `softcap`, the logits
    become `softcap * tanh(logits / softcap)`. `class_weight` is cross_entropy's `weight`, and `dtype` is the loss's.
    """
    losses.check_tensors(_NAME, input, target, weight=weight, bias=bias, class_weight=class_weight)
    losses.check_options(_NAME, ignore_index, reduction, label_smoothing)
    _check_layer(input, weight, bias, softcap, dtype)
    logits_dtype, leading, classes = _logits_dtype(input, weight, bias), input.shape[:-1], weight.shape[0]
    target = losses.checked_target(_NAME, target, (*leading, classes), len(leading), ignore_index)
    class_weight = losses.checked_weight(_NAME, "class_weight", class_weight, classes, target)
    smoothing, softcap = (
        as_float(label_smoothing) if label_smoothing > 0 else None,
        None if softcap is None else as_float(softcap),
    )
    criterion = Criterion(target, class_weight, ignore_index, smoothing, softcap, reduction)
    input = input.reshape(target.shape[0], weight.shape[1])
    peak, log, mass = losses.row_outputs(logits_dtype, criterion)
    loss = New(leading if reduction == "none" else (), dtype or losses.loss_dtype(logits_dtype, target, class_weight))
    early = _early_gradients(input, weight, bias, logits_dtype, criterion)
    outputs = [loss, peak, log, mass, peak, New((), peak.dtype), *early]
    return losses.loss_of(_FORWARD(outputs, input, weight, bias, logits_dtype, *criterion))
