"""A captured graph as one node of autograd, in place of AOTAutograd's wrappers."""

from collections.abc import Callable
from typing import Any

import torch

from ferrule.errors import UnsupportedError
from ferrule.op.autograd import plain_gradient
from ferrule.torch_api.aot import Boxed, Convention
from ferrule.torch_api.autograd import bare_apply, function_from
from ferrule.torch_api.dynamo import hidden_from_dynamo
from ferrule.torch_api.modes import disable_autocast, is_any_autocast_enabled

_NOTHING = torch.empty(0, device="cpu")


class _FirstDerivative(torch.autograd.Function):
    """Computes gradients under `create_graph=True`, such that differentiating them raises."""

    @staticmethod
    def forward(context: Any, backward: Boxed, values: list[Any], *sources: Any) -> tuple[Any, ...]:
        return tuple(backward(values))

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        raise UnsupportedError("A fused function has no second derivative. Call the plain function for that.")


def _without_autocast(run: Boxed) -> Boxed:
    """The graph has autocast's casts already."""

    def call(values: list[Any]) -> list[Any]:
        with disable_autocast():
            return run(values)

    return call


def inference_function(run: Boxed) -> Callable[..., Any]:
    """Dynamo guards on the grad mode and on autocast, so each call finds them as they are now."""
    run = _without_autocast(run) if is_any_autocast_enabled() else run

    def without_grad(*inputs: Any) -> list[Any]:
        torch.set_grad_enabled(False)
        try:
            return run([*inputs])
        finally:
            torch.set_grad_enabled(True)

    return without_grad if torch.is_grad_enabled() else lambda *inputs: run([*inputs])


def training_function(run: Boxed, run_backward: Boxed, convention: Convention, needs_link: bool) -> Callable[..., Any]:
    """`needs_link` adds an empty output and saves it, so that a second derivative finds its way to the inputs."""
    count, sizes, tangents, untracked, detached = convention
    if is_any_autocast_enabled():
        run, run_backward = _without_autocast(run), _without_autocast(run_backward)

    def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
        results = run([*inputs])
        link, end = [_NOTHING.detach()] if needs_link else [], len(results) - sizes
        context.save_for_backward(*link, *results[count:end])
        context.sizes = results[end:]
        context.set_materialize_grads(False)
        if untracked:
            context.mark_non_differentiable(*[results[at] for at in untracked])
        return *results[:count], *link

    @hidden_from_dynamo
    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        values = [*context.sizes, *context.saved_tensors]
        context.maybe_clear_saved_tensors()
        link = [values.pop(sizes)] if needs_link else []
        for at, layout in tangents.items():
            values.append(None if grads[at] is None else plain_gradient(grads[at]).contiguous(memory_format=layout))
        if torch.is_grad_enabled():
            return tuple(bare_apply(_FirstDerivative)(run_backward, values, *link, *values))
        return tuple(run_backward(values))

    apply = function_from("fused", forward, backward)

    def call(*inputs: Any) -> Any:
        if detached:  # or else the backward would go on through whatever made them
            return apply(*[each.detach() if at in detached else each for at, each in enumerate(inputs)])[:count]
        return apply(*inputs)[:count]

    return call
