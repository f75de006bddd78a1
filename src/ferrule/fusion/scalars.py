"""The text of the scalar code in fused kernels. Every operator rounds its result as it would alone, so fusing changes
no elementwise value."""

import functools
import math
from typing import Any

import torch
import triton.language as tl

from ferrule import ops
from ferrule.codegen import emit
from ferrule.codegen.dtypes import FP8, triton_name
from ferrule.codegen.rows.within_blocks import row_max, row_sum
from ferrule.errors import FerruleError
from ferrule.triton_api import JITFunction
from ferrule.triton_api.code import code_of
from ferrule.triton_api.graphs import UntranslatableError
from ferrule.triton_api.interpreter.graph_tracer import tracing


def literal(value: Any) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def held_as(dtype: torch.dtype) -> torch.dtype:
    """In a kernel, an FP8 value is the float32 that equals it."""
    return torch.float32 if dtype in FP8 else dtype


def converted(expression: str, dtype: torch.dtype) -> str:
    return emit.converted(expression, (dtype,))


def define(name: str, parameters: list[str], statements: list[str]) -> JITFunction:
    text = "\n    ".join([f"@triton.jit\ndef {name}({', '.join(parameters)}):", *statements]) + "\n"
    function = emit.define(name, text, {"ops": ops, "row_sum": row_sum, "row_max": row_max})
    code_of(function)  # which puts jit functions in the place of the library's operators
    return function


@functools.lru_cache(maxsize=4096)
def obstacle_to(expression: str, dtypes: tuple[torch.dtype | None, ...], on_cpu: bool) -> str:
    """Why the expression cannot be compiled for operands of these dtypes, or "". None stands for a size."""
    names = [f"x{at}" for at in range(len(dtypes))]
    function = define("probe", names, [f"return {expression.format(*names)}"])
    try:
        with tracing("probe") as tracer:
            kinds = (getattr(tl, triton_name(held_as(each or torch.int64)).removeprefix("tl.")) for each in dtypes)
            shapes = ([2] if each else [] for each in dtypes)
            tracer.call(function, *map(tracer.unknown, names, kinds, shapes))
    except UntranslatableError as error:
        return f"the CPU back end has no translation for {error}" if on_cpu else ""
    except FerruleError as error:
        return str(error.__cause__ or error).partition("\n")[0]
    return ""
