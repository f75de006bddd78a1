"""A traced backward relies on exactly the tensors that its forward saved. Hooks may give it others, and the program
may write an argument or a result that eager would not have saved, as in `x += fused(x)`.

Copies would cost what fusing gains. So a call site gets them only until one of its calls has written nothing.
"""

import os
import sys
import traceback
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ferrule.torch_api.autograd import current_saved_tensors_hooks, version_of

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_MOST_SITES = 1024
_WRITTEN = (
    "A tensor that a fused function saved for its backward has been modified by an inplace operation. "
    "Write to a clone of its argument or its result."
)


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


def _call_depth() -> int:
    """How far above the caller's frame the fused function was called. The nearest outside the libraries is its own."""
    is_outside, depth = False, 0
    for depth, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1))):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            if is_outside:
                return depth
            is_outside = not frame.f_code.co_name.startswith("torch_dynamo_resume")  # as after a graph break
    return depth


def _line_at(depth: int) -> tuple[str, int] | None:
    try:
        frame = sys._getframe(depth + 1)
    except ValueError:
        return None
    return frame.f_code.co_filename, frame.f_lineno


def _memory_of(tensor: Any) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (tensor.untyped_storage().data_ptr() or None) if is_plain else None


def _writable(values: Sequence[Any]) -> set[int | None]:
    """A model's weights are left out: they are large, and eager saves them too."""
    tensors = (each for each in values if type(each) is torch.Tensor and not (each.requires_grad and each.is_leaf))
    return set(map(_memory_of, tensors)) - {None}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides. Its version is 0."""
    return _with_strides(tensor.clone(), tensor.stride()).data


class _Saved:
    counter: torch.Tensor | None = None  # if the program may write it: an empty tensor that shares its version
    on_release: Callable[["_Saved"], Any] = id

    def __init__(self, tensor: torch.Tensor) -> None:
        self.value: Any = tensor.detach()
        self.version, self.memory = version_of(tensor), _memory_of(tensor)
        self.strides = tensor.stride() if tensor.layout == torch.strided else ()

    def watch(self, copies: bool) -> None:
        self.counter = self.value.detach()
        self.counter.data = self.value.new_empty(0)
        self.value = _copy(self.value) if copies else self.value

    @property
    def is_written(self) -> bool:
        return self.counter is not None and version_of(self.counter) != self.version

    def __del__(self) -> None:
        self.on_release(self)


def protected(function: Callable[..., Any], fingerprint: int) -> Callable[..., Any]:
    """Also restores the strides, which `save_on_cpu` may change.

    A checkpoint may recompute by another capture, which saves other tensors of the same shapes. It compares only
    shapes, so it is given an empty tensor whose shape is the fingerprint.
    """
    marker = torch.empty(0, fingerprint, device="cpu")
    writes: dict[Any, bool] = {}  # by call site, once a call's graph has been used or dropped
    depth = 0  # of the last call site, which is tried first, since walking the stack is slow

    def call(*inputs: Any) -> Any:
        nonlocal depth
        hooks = current_saved_tensors_hooks()
        site = None if hooks else _line_at(depth)  # a checkpoint recomputes from another line
        if not hooks and (site is None or site not in writes):
            site = _line_at(depth := _call_depth())
        if not (copies := writes.get(site, True)) and not hooks:
            return function(*inputs)
        is_checkpoint = bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
        kept_alive, packed = hooks[0](marker) if is_checkpoint else None, list[_Saved]()

        def note(saved: _Saved) -> None:
            if len(writes) > _MOST_SITES:
                writes.clear()
            writes[site] = saved.is_written or writes.get(site, False)

        def pack(tensor: torch.Tensor) -> Any:
            packed.append(_Saved(tensor))
            return packed[-1], kept_alive

        def unpack(held: tuple[_Saved, Any]) -> torch.Tensor:
            note(saved := held[0])
            tensor = hooks[1](saved.value) if hooks else saved.value
            # Under hooks, autograd checks no version.
            may_differ = not hooks or (saved.is_written and (is_checkpoint or _memory_of(tensor) == saved.memory))
            if may_differ and version_of(tensor) > saved.version:
                raise RuntimeError(_WRITTEN)
            return _with_strides(tensor, saved.strides)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            results = function(*inputs)
        writable = _writable([*inputs, *results])
        for saved in packed:
            if saved.memory in writable:
                saved.watch(copies)
            if hooks:
                saved.value = hooks[0](saved.value)
            else:  # for a line whose backward never runs
                saved.on_release = note
        packed.clear()
        return results

    return call
