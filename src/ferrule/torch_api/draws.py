"""Keeps the random draws that nothing reads, which PyTorch's tracing would drop. Later draws depend on them."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import GraphModule


@contextlib.contextmanager
def keeping_draws() -> Iterator[None]:
    """Dead code elimination reads one of Inductor's settings. The other pass would refuse a checkpoint's draws."""
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    with inductor.patch(fallback_random=True), autograd.patch(remat_using_tags_for_fwd_loss_bwd_graph=False):
        yield


def drop_repeated_draws(forward: GraphModule, backward: GraphModule) -> None:
    """The partitioner then leaves each draw in the backward too, wherever the saved tensors allow it."""
    drawn = {node.name for node in forward.graph.nodes if _is_draw(node)}
    backward.graph.eliminate_dead_code(lambda node: node.name not in drawn and node.is_impure())
    backward.recompile()


def _is_draw(node: torch.fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
