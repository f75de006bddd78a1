"""The text of the scalar code in fused kernels. Every operator rounds its result as it would alone, so fusing changes
no elementwise value."""

import functools
import math
from typing import Any

import numpy as np
import torch
import triton.language as tl

from ferrule import ops
from ferrule.codegen import emit
from ferrule.codegen.dtypes import FP8, triton_name
from ferrule.codegen.rows.within_blocks import group_max, group_sum, look_up, row_max, row_sum
from ferrule.errors import FerruleError
from ferrule.fusion.quick_math import e4m3_codes, quick_silu_backward, quick_tanh, shared_div
from ferrule.math.philox import random_word
from ferrule.ops.combines import exponentials_of_vectors, one_exponential, quick_exp
from ferrule.ops.elementwise import USUAL
from ferrule.triton_api import JITFunction
from ferrule.triton_api.code import code_of
from ferrule.triton_api.graphs import UntranslatableError
from ferrule.triton_api.interpreter.graph_tracer import tracing

_HELPERS = (
    *(row_sum, row_max, group_sum, group_max, look_up),
    *(random_word, one_exponential, exponentials_of_vectors),
    *(quick_exp, quick_silu_backward, quick_tanh, shared_div, e4m3_codes),
)


def is_gpu(device: torch.device) -> bool:
    """Whether to make the choices that suit a GPU."""
    return device.type == "cuda"


def literal(value: Any) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def rounded(number: float, dtype: torch.dtype) -> float:
    """To a half type, by way of float32. It makes no tensor, since a fake mode may be on."""
    with np.errstate(over="ignore"):
        single = np.float32(number)
        if dtype == torch.float16 or np.isnan(single):
            return float(np.float16(single))
    bits = int(single.view(np.uint32))
    return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32))


def fits(number: Any, dtype: torch.dtype) -> bool:
    if dtype not in USUAL or dtype == torch.bool:
        return dtype == torch.bool
    if dtype.is_floating_point:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    return bool(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max)


def held_as(dtype: torch.dtype) -> torch.dtype:
    """In a kernel, an FP8 value is the float32 that equals it."""
    return torch.float32 if dtype in FP8 else dtype


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def converted(expression: str, dtype: torch.dtype) -> str:
    return emit.converted(expression, (dtype,))


def define(name: str, parameters: list[str], statements: list[str]) -> JITFunction:
    text = "\n    ".join([f"@triton.jit\ndef {name}({', '.join(parameters)}):", *statements]) + "\n"
    function = emit.define(name, text, {"ops": ops, **{each.__name__: each for each in _HELPERS}})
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
