"""Generates the two kernels. Each item is a split row whose parts are its chunks, so the row steps are reused."""

import functools
from typing import Any, Literal

from ferrule.codegen import costs, emit
from ferrule.codegen.lists import address_table, chunks
from ferrule.codegen.lists.kernels import ListSpec, operand_texts
from ferrule.codegen.rows import emit as row_emit
from ferrule.codegen.rows import states
from ferrule.codegen.rows.forms import RowForm
from ferrule.codegen.rows.stages import Stages
from ferrule.triton_api import JITFunction

Phase = Literal["parts", "merge"]


def _steps(stages: Stages, spec: ListSpec, index_bits: int, phase: Phase) -> str:
    """An input points at its item. An output points at the group's vector, where the item is the row."""
    tensors = [position for position in spec.tabled if not spec.parameters[position].by_value]
    patterns = [(int(position not in spec.singles), 0) for position in tensors]
    patterns += [(0, 1)] * len(spec.results) + [(1, 0)] * stages.uses_index
    form = RowForm(1, tuple(patterns), outer=False, vector=1, index_bits=index_bits, invariant=False)
    row = row_emit.RowSpec(spec.parameters, spec.results, form, ("length",), phase, "foreach")
    return row_emit.render_steps(stages, row)


def render(stages: Stages, spec: ListSpec, index_bits: int, phase: Phase) -> tuple[str, str]:
    """The kernel's name and text."""
    name = f"{row_emit.stem_of(stages)}_foreach{'_merge' * (phase == 'merge')}"
    return name, emit.fill(
        "lists/reductions/entry",
        name=name,
        phase=phase,
        steps=_steps(stages, spec, index_bits, phase),
        index_type=f"tl.int{index_bits}",
        state_parts=len(stages.identity),
        **operand_texts(spec, from_start=False),
    )


def build(stages: Stages, spec: ListSpec, index_bits: int, phase: Phase) -> JITFunction:
    functions = [stages.combine, *([stages.map.function] if stages.map else [])]
    operations = functools.cache(lambda: sum(map(costs.operations, functions)))
    read = sum(dtype.itemsize for dtype in spec.walked().values())
    written = sum(result.rounding[-1].itemsize for result in spec.results)

    def declare(grid: Any, metadata: Any, arguments: dict[str, Any]) -> dict[str, int]:
        if phase == "merge":
            return {"bytes": written * arguments["items"], "flops": 0}
        return {"bytes": read * arguments["elements"], "flops": operations() * arguments["elements"]}

    visible = row_emit.visible_names(stages, spec.results)
    visible |= {"find_item": chunks.locate, "cell": address_table.cell, "identity_state": states.identity_state}
    kernel = emit.define(*render(stages, spec, index_bits, phase), visible)
    kernel.launch_metadata = declare
    kernel._ferrule_home = stages.combine.__module__
    return kernel
