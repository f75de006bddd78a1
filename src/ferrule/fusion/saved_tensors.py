"""A traced backward relies on exactly the tensors that its forward saved, and hooks may give it others."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ferrule.torch_api.autograd import current_saved_tensors_hooks


def fingerprint_of(forward: GraphModule) -> int:
    """A hash of how each returned or saved tensor is made. It leaves sizes out, since only some graphs fix them."""
    hashes: dict[Node, int] = {}

    def combined(name: Any, node: Node) -> int:
        return zlib.crc32(repr((name, [hashes[each] for each in node.all_input_nodes if each in hashes])).encode())

    for node in forward.graph.nodes:
        if node.target is torch.ops.aten.clone.default:  # which only some layouts need
            hashes[node] = hashes.get(node.all_input_nodes[0], 0)
        elif isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
            name = len(hashes) if node.op == "placeholder" else getattr(node.target, "__name__", None)
            hashes[node] = combined((name, node.args[1:] if name == "getitem" else None), node)
    return combined(None, forward.graph.output_node())


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if not strides or tensor.stride() == strides:
        return tensor
    restored = tensor.detach().new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)  # of an expanded axis
    restored[once] = tensor.detach()[once]
    return restored


def robust_to_hooks(function: Callable[..., Any], fingerprint: int) -> Callable[..., Any]:
    """Restores the strides, which `save_on_cpu` may change.

    A checkpoint may recompute by another capture, which saves other tensors of the same shapes. It compares only
    shapes, so it is given an empty tensor whose shape is the fingerprint.
    """
    marker = torch.empty(0, fingerprint, device="cpu")

    def call(*inputs: Any) -> Any:
        if not (hooks := current_saved_tensors_hooks()):
            return function(*inputs)
        is_checkpoint = getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
        kept_alive = hooks[0](marker) if is_checkpoint else None

        def pack(tensor: torch.Tensor) -> Any:
            return hooks[0](tensor), tensor.stride() if tensor.layout == torch.strided else (), kept_alive

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: _with_strides(hooks[1](saved[0]), saved[1])):
            return function(*inputs)

    return call
