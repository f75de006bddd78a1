"""The checks before a call writes anything: where each output will lie, and whether it may be written."""

import sys
import traceback
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch

from ferrule.launch.spans import span_of
from ferrule.op.buffers import tensor_behind
from ferrule.op.inference import Inferred, New
from ferrule.op.layout import View
from ferrule.op.overlap import Region, check_output
from ferrule.symbolic.proxies import SymbolicTensor


def check_outputs(call: Inferred) -> list[int]:
    """Returns the positions of the outputs that must be resized."""
    resized = []
    for position, (value, new) in enumerate(zip(call.given, call.outputs, strict=True), len(call.inputs)):
        if (tensor := tensor_behind(value)) is None:
            continue
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise call.complaint(position, "is an inference tensor, which only inference mode may write. Clone it.")
        if tuple(value.shape) != (shape := tuple(new.shape)):
            if tensor is not value or any(tensor is tensor_behind(each) for each in call.inputs):
                kind = "broadcast" if call.follows_inputs else "result's"
                problem = f"has the shape {tuple(value.shape)}, which doesn't match the {kind} shape {shape}."
                raise call.complaint(position, problem)
            resized.append(position)
    return resized


def _leaves_its_storage(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False  # a StridedBuffer checks itself
    size = value.element_size()
    _, end = span_of(int(value.storage_offset()) * size, value.shape, value.stride(), size)
    return end > value.untyped_storage().nbytes()


def _region(call: Inferred, position: int, view: View) -> Region | None:
    value = call.values[position]
    if value.device != call.device or 0 in view.shape:
        return None
    if isinstance(value, SymbolicTensor):  # the extension checks its storage on each call
        address = value.data_ptr()
    elif not value.numel():  # an output that will grow within its storage, if it has one
        if not (storage := value.untyped_storage()).nbytes():
            return None
        address = storage.data_ptr() + value.storage_offset() * value.element_size()
    elif not (address := value.data_ptr()) or _leaves_its_storage(value):
        raise call.complaint(position, "has elements but no memory. Its storage was freed, or never allocated.")
    return Region(call.names[position], address, value.dtype.itemsize, view)


def check_memory(call: Inferred, layouts: list[New], aliasable: Callable[[int], Collection[int]]) -> None:
    """Checks storages and overlap. `aliasable` gives the inputs that an output may alias element for element."""
    views = {at: View(tuple(x.shape), x.stride()) for at, x in enumerate(call.values) if tensor_behind(x) is not None}
    for position, new in enumerate(layouts, count := len(call.inputs)):
        if position in views and views[position].shape != tuple(new.shape):
            views[position] = View(tuple(new.shape), tuple(new.strides or ()))
    regions = {at: region for at, view in views.items() if (region := _region(call, at, view))}
    for position in (at for at in regions if at >= count):
        output, allowed = regions[position], aliasable(position - count)
        others = [(each, at in allowed) for at, each in regions.items() if at < position]
        check_output(call.operator, output, others)


def _callers_level() -> int:
    """The `stacklevel` of the nearest code that is neither ferrule's nor torch's."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    return next((level for level, package in enumerate(packages, 1) if package not in ("ferrule", "torch")), 1)


def resize(call: Inferred, position: int, new: New) -> None:
    if (tensor := call.values[position]).numel():
        warnings.warn(
            f"{call.operator}: {call.names[position]!r} was resized from {tuple(tensor.shape)} to {tuple(new.shape)}. "
            "PyTorch has deprecated resizing an output that has elements: call resize_(0) on it first.",
            stacklevel=_callers_level(),
        )
    tensor.resize_(new.shape).as_strided_(new.shape, new.strides)
