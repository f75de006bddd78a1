"""Wraps a kernel's scalar function in the promotion and the dtype checks that a call on tensors gets from its plan.

A block counts as a tensor, a scalar as a 0-dim tensor and a literal as a Python number. Compile workers run the
constexpr functions, so these must not use torch.
"""

from collections.abc import Collection
from typing import Any

import torch
import triton
import triton.language as tl

from ferrule.codegen import emit
from ferrule.codegen.dtypes import triton_name
from ferrule.codegen.schema import Promotion, Schema
from ferrule.math.block_promotion import result_type
from ferrule.math.casts import cast, is_literal
from ferrule.triton_api import JITFunction


@triton.constexpr_function
def common_type(name: str, allowed: str, promotion: str, x: Any, y: Any = None, z: Any = None) -> tl.dtype:
    common = result_type(x, y, z)
    dtypes = [each.dtype for each in (x, y, z) if not is_literal(each)]
    foreign = [each for each in dtypes if each.is_fp8() or (each.is_int_unsigned() and each.int_bitwidth > 8)]
    if foreign or common.name not in allowed.split():
        raise TypeError(f"ops.{name} is not implemented for {(foreign or [common])[0]}. Convert the operand.")
    if promotion == "INT_TO_FLOAT" and not common.is_floating():
        return tl.float32
    return tl.int64 if promotion == "BOOL_TO_LONG" and common.is_bool() else common


@triton.constexpr_function
def _compute_type(common: tl.dtype, widens: bool) -> tl.dtype:
    return tl.float32 if widens and common.is_floating() and not common.is_fp64() else common


@triton.constexpr_function
def _is_rounded(x: Any, compares: bool) -> bool:
    """Scalars keep their precision, except in comparisons."""
    return compares or (not is_literal(x) and bool(x.type.is_block()))


@triton.jit
def promoted(x: tl.tensor, COMMON: tl.constexpr, WIDENS: tl.constexpr, COMPARES: tl.constexpr) -> tl.tensor:
    if _is_rounded(x, COMPARES):
        return cast(cast(x, COMMON), _compute_type(COMMON, WIDENS))
    else:
        return cast(x, _compute_type(COMMON, WIDENS))


@triton.constexpr_function
def number_type(name: str, x: Any, common: tl.dtype, is_float: bool) -> tl.dtype:
    """The dtype in which the scalar function gets an argument that takes no part in promotion."""
    if is_literal(x) and not is_float and not common.is_bool():
        low, high = (-65504, 65504) if common.is_fp16() else (float("-inf"), float("inf"))
        if common.is_int():
            low, high = common.get_int_min_value(), common.get_int_max_value()
        if not low <= x <= high and (common.is_int() or abs(x) < float("inf")):
            raise ValueError(f"ops.{name}: {x} cannot be converted to {common} without overflow. Widen the operand.")
    if is_float or result_type(x).is_floating():
        return tl.float32 if common.is_floating() and not common.is_fp64() else tl.float64
    return result_type(x)


@triton.constexpr_function
def mask_type(name: str, x: Any) -> tl.dtype:
    if not result_type(x).is_bool():
        raise TypeError(f"ops.{name}: the mask or condition must be bool, not {result_type(x)}. Compare it with 0.")
    return tl.int1


def _triton_type(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, triton_name(dtype).removeprefix("tl."))


def with_promotion(
    function: JITFunction, schema: Schema, dtypes: Collection[torch.dtype], narrow: bool, _as_epilogue: bool
) -> JITFunction:
    """Wraps the scalar function to take arguments of any dtype, and to return the dtype that PyTorch would."""
    [output] = schema.outputs
    name, compares = schema.name, output.promotion is Promotion.ALWAYS_BOOL
    widens = not narrow and output.promotion is not Promotion.NO_OPMATH
    parameters, arguments = [], []
    for position, each in enumerate(schema.inputs):
        parameters.append(each.name + ": tl.constexpr" * (each.role == "constant"))
        if each.role == "constant":
            arguments.append(each.name)
        elif position in output.inputs:
            arguments.append(f"promoted({each.name}, COMMON, {widens}, {compares})")
        elif each.role == "tensor":
            arguments.append(f"cast({each.name}, mask_type({name!r}, {each.name}))")
        else:
            is_float = each.number_type is float
            arguments.append(f"cast({each.name}, number_type({name!r}, {each.name}, COMMON, {is_float}))")
    allowed = " ".join(sorted(_triton_type(dtype).name for dtype in dtypes))
    operands = ", ".join(schema.inputs[position].name for position in output.inputs)
    result = "tl.int1" if compares else triton_name(output.dtype) if output.dtype else "COMMON"
    text = (
        f"@triton.jit\ndef {function.__name__}({', '.join(parameters)}):\n"
        f"    COMMON: tl.constexpr = common_type({name!r}, {allowed!r}, {output.promotion.name!r}, {operands})\n"
        f"    return cast(scalar_function({', '.join(arguments)}), {result})\n"
    )
    helpers = {each.__name__: each for each in (common_type, promoted, number_type, mask_type)}
    # Triton tells functions apart by module and name.
    scope = {**helpers, "scalar_function": function, "__name__": f"{function.__module__}.promoting"}
    return emit.define(function.__name__, text, scope)
