"""Writes the two kernels. Each item is one split row, whose parts are its chunks, so the steps are a row's own."""

import functools
from typing import Any, Literal

from ferrule.generate import costs, emit
from ferrule.generate.lists import chunks, table
from ferrule.generate.lists.kernels import Blueprint, operand_texts
from ferrule.generate.rows import emit as row_emit
from ferrule.generate.rows import states
from ferrule.generate.rows.forms import Form
from ferrule.generate.rows.stages import Stages
from ferrule.triton_api import JITFunction

Phase = Literal["parts", "merge"]


def _steps(stages: Stages, blueprint: Blueprint, index_bits: int, phase: Phase) -> str:
    """An input's pointer is that of its item. An output's is that of the group's vector, with the item as the row."""
    tensors = [position for position in blueprint.tabled if not blueprint.parameters[position].by_value]
    patterns = [(int(position not in blueprint.singles), 0) for position in tensors]
    patterns += [(0, 1)] * len(blueprint.results) + [(1, 0)] * stages.uses_index
    form = Form(1, tuple(patterns), outer=False, vector=1, index_bits=index_bits, invariant=False)
    row = row_emit.Blueprint(blueprint.parameters, blueprint.results, form, ("length",), phase, "foreach")
    return row_emit.render_steps(stages, row)


def render(stages: Stages, blueprint: Blueprint, index_bits: int, phase: Phase) -> tuple[str, str]:
    """The kernel's name and text."""
    name = f"{row_emit.stem_of(stages)}_foreach{'_merge' * (phase == 'merge')}"
    return name, emit.fill(
        "lists/reductions/entry",
        name=name,
        phase=phase,
        steps=_steps(stages, blueprint, index_bits, phase),
        index_type=f"tl.int{index_bits}",
        state_parts=len(stages.identity),
        **operand_texts(blueprint, from_start=False),
    )


def build(stages: Stages, blueprint: Blueprint, index_bits: int, phase: Phase) -> JITFunction:
    functions = [stages.combine, *([stages.map.function] if stages.map else [])]
    operations = functools.cache(lambda: sum(map(costs.operations, functions)))
    read = sum(dtype.itemsize for dtype in blueprint.walked().values())
    written = sum(result.rounding[-1].itemsize for result in blueprint.results)

    def declare(grid: Any, metadata: Any, arguments: dict[str, Any]) -> dict[str, int]:
        if phase == "merge":
            return {"bytes": written * arguments["items"], "flops": 0}
        return {"bytes": read * arguments["elements"], "flops": operations() * arguments["elements"]}

    helpers = {"find_item": chunks.locate, "cell": table.cell, "emptied": states.emptied, "merged": states.merged}
    kernel = emit.define(*render(stages, blueprint, index_bits, phase), row_emit.visible_names(stages) | helpers)
    kernel.launch_metadata = declare
    kernel._ferrule_home = stages.combine.__module__
    return kernel
