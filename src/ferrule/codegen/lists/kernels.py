"""Generates the foreach kernel: each program loads its operands from the table, then runs the pointwise body."""

import functools
from typing import Any, NamedTuple

import torch

from ferrule.codegen import booleans, costs, emit, walks
from ferrule.codegen.dtypes import FP8, triton_name
from ferrule.codegen.emit import OutputSpec, Parameter
from ferrule.codegen.lists import address_table, chunks
from ferrule.triton_api import JITFunction

# Without vector loads every element takes a register, so a larger tile is processed in steps of this many.
UNALIGNED_STEP = 1024


class ListSpec(NamedTuple):
    """The kernel's specification. With the scalar function it determines the code. It has no size or alignment."""

    parameters: tuple[Parameter, ...]  # the inputs, then the outputs
    returned: int
    results: tuple[OutputSpec, ...]
    tabled: tuple[int, ...]  # the operands that have a row in the table; the others are arguments
    singles: tuple[int, ...]  # the tensors whose one element is broadcast over the item
    vector: int = 1
    loops: bool = False

    def walked(self) -> dict[int, torch.dtype]:
        """The storage dtype of each tensor that is not broadcast, by position."""
        return {
            position: torch.uint8 if dtype in FP8 else dtype
            for position, (dtype, by_value, _) in enumerate(self.parameters)
            if dtype is not None and not by_value and position in self.tabled and position not in self.singles
        }


def _number(word: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{word} != 0"
    return f"{word}{'.to(tl.float64, bitcast=True)' * dtype.is_floating_point}.to({triton_name(dtype)})"


def operand_texts(spec: ListSpec, from_start: bool) -> dict[str, Any]:
    """Template values for loading the operands of `item`. With `from_start`, pointers advance to the chunk."""
    parameters, _, results, tabled, _, vector, _ = spec
    names, walked = emit.operand_names(len(parameters), len(results)), spec.walked()
    operands, aligned_operands = list(names), list(names)
    cells, offsets, remainders = {}, [], []
    for row, position in enumerate(tabled, chunks.HEADER_ROWS):
        name, (dtype, by_value, _) = names[position], parameters[position]
        assert dtype is not None
        word = f"cell(table, items, {row}, item)"
        pointer = f".to(tl.pointer_type({triton_name(torch.uint8 if dtype in FP8 else dtype)}))"
        if by_value:
            cells[name] = _number(word, dtype)
        elif position not in walked:
            cells[name] = word + pointer
            offsets.append("single")
        else:
            cells[name] = word + f" + start * {dtype.itemsize}" * from_start
            offsets.append("lanes")
            alignment = vector * dtype.itemsize
            remainders.append(f"{name} & {alignment - 1}")
            operands[position] = name + pointer
            aligned_operands[position] = f"tl.multiple_of({name}{pointer}, {alignment})"
    passed = {name: parameters[position] for position, name in enumerate(names) if position not in tabled}
    return {
        "cells": cells.items(),
        "remainders": remainders,
        "offsets": emit.tuple_text(offsets),
        "operands": operands,
        "aligned_operands": aligned_operands,
        "vector": vector,
        "parameters": [emit.declared(*pair) for pair in passed.items()],
        "passed": [f"{each}, " for each in passed],
        "passed_parameters": [f"{each if of.dtype else emit.declared(each, of)}, " for each, of in passed.items()],
        "unspecialized": ["items", "chunks", "elements", *(each for each, of in passed.items() if of.by_value)],
    }


def render(function_name: str, spec: ListSpec) -> tuple[str, str]:
    """The kernel's name and text."""
    name = f"{function_name if function_name.isascii() else 'pointwise'}_foreach"
    visit = emit.render_visit(name, spec.parameters, spec.returned, spec.results)
    texts = operand_texts(spec, from_start=True)
    return name, emit.fill("lists/foreach", name=name, visit=visit, step=UNALIGNED_STEP, loops=spec.loops, **texts)


def build(function: JITFunction, spec: ListSpec) -> JITFunction:
    operations = functools.cache(functools.partial(costs.operations, function))
    size = sum(dtype.itemsize for dtype in spec.walked().values())

    def declare(grid: Any, metadata: Any, arguments: dict[str, Any]) -> dict[str, int]:
        return {"bytes": size * arguments["elements"], "flops": operations() * arguments["elements"]}

    visible = {
        "scalar_function": booleans.as_called(function, spec.results),
        "locate": chunks.locate,
        "cell": address_table.cell,
        "round_down": walks.round_down,
    }
    kernel = emit.define(*render(function.__name__, spec), visible)
    kernel.launch_metadata = declare
    kernel._ferrule_home = function.__module__
    return kernel
