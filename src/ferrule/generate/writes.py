"""What must hold before a call writes anything: where each output will lie, and that it may be written."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.generate.layout import Ints, View
from ferrule.generate.operands import Operand, Strided, complaint, tensor_behind
from ferrule.generate.overlap import Region, check_overlap
from ferrule.generate.results import Results, new_strides
from ferrule.generate.schema import Schema
from ferrule.launch.spans import span_of


def final_outputs(schema: Schema, operands: Sequence[Operand], results: Results) -> list[Strided]:
    """Each output as it will be once it has been allocated or resized."""
    found: list[Strided] = []
    strides: Ints | None = None
    for index, (typing, shape) in enumerate(zip(results.typings, results.output_shapes(), strict=True)):
        given = operands[len(schema.inputs) + index]
        output = given if isinstance(given, Strided) else None
        if output is None or output.view.shape != shape:
            strides = results.views[index].strides if results.views else strides or new_strides(schema, operands, shape)
            view = View(shape, strides)
            output = output._replace(view=view) if output else Strided(view, typing.result, results.device, False)
        found.append(output)
    return found


def check_outputs(schema: Schema, values: Sequence[Any], results: Results) -> list[int]:
    """Returns the positions of the outputs that must be resized."""
    count, resized = len(schema.inputs), []
    for position, (value, shape) in enumerate(zip(values[count:], results.output_shapes(), strict=True), count):
        if (tensor := tensor_behind(value)) is None:
            continue
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise complaint(schema, position, "is an inference tensor, which only inference mode may write. Clone it.")
        if tuple(value.shape) != shape:
            if tensor is not value or any(tensor is tensor_behind(each) for each in values[:count]):
                kind = "result's" if results.views else "broadcast"
                problem = f"has the shape {tuple(value.shape)}, which doesn't match the {kind} shape {shape}."
                raise complaint(schema, position, problem)
            resized.append(position)
    return resized


def _leaves_its_storage(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False  # a StridedBuffer checks itself
    size = value.element_size()
    _, end = span_of(int(value.storage_offset()) * size, value.shape, value.stride(), size)
    return end > value.untyped_storage().nbytes()


def check_memory(schema: Schema, values: Sequence[Any], operands: Sequence[Operand], results: Results) -> None:
    """The operands end with the final outputs."""
    read: list[Region] = []
    written: list[Region] = []
    device = results.device
    for position, (value, operand) in enumerate(zip(values, operands, strict=True)):
        if value is None or not isinstance(operand, Strided) or operand.device != device or 0 in operand.view.shape:
            continue
        if not value.numel():  # an output that will grow within its storage, if it has one
            storage = value.untyped_storage()
            if not storage.nbytes():
                continue
            address = storage.data_ptr() + value.storage_offset() * value.element_size()
        elif not (address := value.data_ptr()) or _leaves_its_storage(value):
            raise complaint(schema, position, "has elements but no memory. Its storage was freed, or never allocated.")
        region = Region(schema.operand_name(position), address, operand.dtype.itemsize, operand.view)
        (read if position < len(schema.inputs) else written).append(region)
    check_overlap(schema.name, read, written, results.shape)


def _callers_level() -> int:
    """The `stacklevel` of the nearest code that is neither ferrule's nor torch's."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    return next((level for level, package in enumerate(packages, 1) if package not in ("ferrule", "torch")), 1)


def resize(schema: Schema, position: int, tensor: torch.Tensor, view: View) -> None:
    if tensor.numel():
        warnings.warn(
            f"{schema.name}: {schema.operand_name(position)!r} was resized from {tuple(tensor.shape)} to {view.shape}. "
            "PyTorch has deprecated resizing an output that has elements: call resize_(0) on it first.",
            stacklevel=_callers_level(),
        )
    tensor.resize_(view.shape).as_strided_(*view)
