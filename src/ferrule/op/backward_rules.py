"""Backward rules, and what autograd saves for them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ferrule.errors import OperandError
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.torch_api.tensor_kinds import base_of, is_batched, is_zero_tensor

# Takes the outputs' gradients, the saved values and the positions of the wanted gradients. Returns those gradients.
Rule = Callable[[Sequence[Any], Sequence[Any], tuple[int, ...]], Sequence[Any]]


@dataclass(frozen=True)
class Backward:
    """The rule's saved values are the inputs, and then the outputs if it is `with_outputs`."""

    rule: Rule
    # The positions of the saved values that the rule reads for the wanted gradients. By default it reads them all.
    saves: Callable[[tuple[int, ...]], Collection[int]] | None = None
    with_outputs: bool = False
    # Whether the rule depends on its arguments alone, so that a launch plan can repeat it.
    recordable: bool = False
    measured: Collection[int] = ()  # the unsaved inputs whose shapes a recordable rule reads
    first_gradient_only: bool = False  # whether it ignores the gradients of the other outputs


class Unsaved(NamedTuple):
    """Stands for a tensor whose values the rule does not read. The caller may overwrite or free that tensor."""

    shape: Any  # None in a recordable rule, which gets a tensor of the shape for a `measured` input
    dtype: torch.dtype
    device: torch.device


def is_tracked(values: Sequence[Any]) -> bool:
    """Whether autograd records a call with these arguments."""
    if not torch.is_grad_enabled() or not any(isinstance(x, torch.Tensor) and x.requires_grad for x in values):
        return False
    return torch.compiler.is_dynamo_compiling() or not torch.is_inference_mode_enabled()


def save(ctx: Any, backward: Backward, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
    values = [*inputs, *outputs] if backward.with_outputs else list(inputs)
    if backward.saves is not None:
        read = backward.saves(
            tuple(at for at, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.requires_grad)
        )
        for position, value in enumerate(values):
            if isinstance(value, torch.Tensor) and position not in read:
                values[position] = Unsaved(value.shape, value.dtype, value.device)
    ctx.rule, ctx.input_count = backward.rule, len(inputs)
    ctx.gradient_count = 1 if backward.first_gradient_only else len(outputs)
    ctx.set_materialize_grads(not backward.first_gradient_only)  # the other outputs may be large
    ctx.others = [None if isinstance(value, torch.Tensor) else value for value in values]
    ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in values))


def plain_gradient(grad: torch.Tensor) -> torch.Tensor:
    """Kernels need memory, which some of autograd's gradients lack."""
    if isinstance(grad, SymbolicTensor):
        return grad
    if is_batched(grad):
        raise OperandError("ferrule's operators take no batched gradients. Leave out vectorize and is_grads_batched.")
    if is_zero_tensor(grad):
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad.to_dense() if grad.is_sparse else grad


def input_gradients(ctx: Any, grads: Sequence[Any], wanted: tuple[int, ...]) -> list[torch.Tensor | None]:
    """A gradient for each input that `save` was given, in that input's shape, dtype and device."""
    values = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    gradients: list[torch.Tensor | None] = [None] * ctx.input_count
    if grads[0] is None:
        return gradients
    grads = list(map(plain_gradient, grads[: ctx.gradient_count]))
    for position, gradient in zip(wanted, ctx.rule(grads, values, wanted), strict=True):
        if gradient is not None:
            like = values[position]
            gradients[position] = gradient.sum_to_size(like.shape).to(like.device, like.dtype)
    return gradients


def record_write(operator: str, target: torch.Tensor, nothing: torch.Tensor) -> None:
    """Has autograd record or refuse a write to `target`, by copying zero elements into it.

    `nothing` has the shape (0, *target.shape), and the autograd history that the write should have.
    """
    try:
        target[None][:0].copy_(nothing)
    except RuntimeError as error:
        raise OperandError(f"{operator}: {error} Or run it under torch.no_grad().") from None


def forget_earlier_writes(tensors: Sequence[torch.Tensor]) -> None:
    """Drops history before a write with no backward. A KV cache would otherwise keep every step's activations."""
    for base in map(base_of, tensors):
        if base.grad_fn is not None:
            base.detach_()
            # As a leaf, it could not be written through the views that exist.
            base[None][:0].copy_(base.new_empty((0, *base.shape), requires_grad=True))


def overwrite(operator: str, targets: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    """An in-place update that autograd records. If autograd refuses one target, none is written."""
    for target, result in zip(targets, results, strict=True):
        record_write(operator, target, result[None][:0])
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


class Differentiable(torch.autograd.Function):
    """Records an eager call, for a rule that has to run in Python."""

    @staticmethod
    def forward(ctx: Any, operator: Callable[..., Any], backward: Backward, *inputs: Any) -> Any:
        outputs = operator(*inputs)
        save(ctx, backward, inputs, outputs if isinstance(outputs, tuple) else (outputs,))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        wanted = tuple(position for position, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        return None, None, *input_gradients(ctx, grads, wanted)
