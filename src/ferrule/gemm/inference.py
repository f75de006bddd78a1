"""Checks matmul's arguments, and infers the shape and dtype of its result. Sizes may be symbolic."""

from typing import Any, NamedTuple

import torch

from ferrule.codegen.dtypes import FP8, STORABLE, short_name
from ferrule.codegen.inspection import scalar_function
from ferrule.codegen.schema import make_schema
from ferrule.errors import ArgumentError, OperandError
from ferrule.op.layout import Ints, broadcast
from ferrule.quant.checks import FLOATS, FP8_DTYPES, check_dtype, check_tensor, whole_number
from ferrule.symbolic.symbols import Symbol
from ferrule.triton_api.guards import MISSING

MAX_OPERANDS = 8
PROLOGUE_OPERANDS = ("prologue_operands[0]", "prologue_operands[1]")
# A call's inputs, in order. With an FP4Tensor or a QuantizedWeight, b is its data.
FIXED_INPUTS = (
    *("a", "b", "block_scales", "global_scale", "scale_a", "scale_b", "bias", "offsets"),
    *("block_zeros", "block_scales_a", *PROLOGUE_OPERANDS),
)
INPUTS = (*FIXED_INPUTS, *(f"operands[{index}]" for index in range(MAX_OPERANDS)))
NAMES = ("epilogue", "prologue", "options", *INPUTS, "out")
FIRST_INPUT = NAMES.index("a")
_OWNER = "matmul"
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, Symbol)


class GemmOptions(NamedTuple):
    backend: str
    split_k: int | None
    out_dtype: torch.dtype | None
    packing: tuple[int, int, str] | None  # of an FP4Tensor: its last size, start row and layout
    operand_count: int
    quantization: tuple[Any, ...] | None = None  # the fields of a QuantizedWeight's


class GemmResult(NamedTuple):
    shape: Ints  # without the axis of an operand that is a vector
    dtype: torch.dtype
    batch: Ints
    M: int
    N: int
    K: int
    constant_count: int = 0  # how many trailing operands of the epilogue are constexprs


def _shape_of_b(b: torch.Tensor, options: GemmOptions) -> Ints:
    if options.quantization:
        _, N, K = options.quantization[:3]
        return (*b.shape[:-2], K, N)
    return (*b.shape[:-2], options.packing[0], b.shape[-2]) if options.packing else tuple(b.shape)


def _check_a_and_b(inputs: dict[str, Any], options: GemmOptions) -> None:
    a, b = inputs["a"], inputs["b"]
    dtypes = FLOATS + FP8_DTYPES
    check_tensor(_OWNER, "a", a, dtypes, least_rank=1)
    check_tensor(
        _OWNER, "b", b, None if options.packing or options.quantization else dtypes, least_rank=1, device=a.device
    )
    if options.quantization:  # `quant.Linear` has matched them
        return
    if options.packing:
        check_dtype(_OWNER, "'a', beside an FP4Tensor,", a.dtype, FLOATS[:2])
    elif a.dtype in FP8 and b.dtype in FP8:
        for name in ("scale_a", "scale_b"):
            if inputs[name] is None:
                raise ArgumentError(f"{_OWNER}: an FP8 product needs {name}. Pass 1.0 if the data was not scaled.")
    elif a.dtype != b.dtype:
        raise OperandError(f"{_OWNER}: 'a' is {short_name(a.dtype)}, but 'b' is {short_name(b.dtype)}. Convert one.")


def _check_groups(offsets: Any, a: torch.Tensor, b_shape: Ints, options: GemmOptions) -> None:
    check_tensor(_OWNER, "offsets", offsets, [torch.int32, torch.int64], device=a.device)
    if a.ndim != 2 or len(b_shape) != 3 or not b_shape[0]:
        raise OperandError(
            f"{_OWNER}: with offsets, 'a' is [tokens, K] and 'b' is [groups, K, N] with at least one group, but their "
            f"shapes are {tuple(a.shape)} and {b_shape}."
        )
    if tuple(offsets.shape) != b_shape[:1] or not offsets.is_contiguous():
        raise OperandError(
            f"{_OWNER}: 'offsets' has the shape {tuple(offsets.shape)} and strides {offsets.stride()}. It must be "
            f"contiguous, with the end of each of b's {b_shape[0]} groups."
        )
    if options.split_k not in (None, 1):
        raise ArgumentError(f"{_OWNER}: a grouped product is not split along K, but split_k is {options.split_k}.")


def _result(inputs: dict[str, Any], options: GemmOptions, out: Any) -> GemmResult:
    a, b_shape = inputs["a"], _shape_of_b(inputs["b"], options)
    grouped = inputs["offsets"] is not None
    if grouped:
        _check_groups(inputs["offsets"], a, b_shape, options)
    rows, columns = tuple(a.shape[-2:-1]), b_shape[-1:] if len(b_shape) > 1 else ()
    shapes = f"{_OWNER}: 'a' has the shape {tuple(a.shape)} and 'b' the shape {b_shape}"
    if a.shape[-1] != (inner := b_shape[-1 - len(columns)]):
        raise OperandError(f"{shapes}, so K is {a.shape[-1]} in one and {inner} in the other.")
    if (batch := broadcast(tuple(a.shape[:-2]), b_shape[:-2])) is None:
        raise OperandError(f"{shapes}, whose batches do not broadcast.")
    shape = (*(() if grouped else batch), *rows, *columns)

    dtype = torch.bfloat16 if a.dtype in FP8 else a.dtype
    if options.out_dtype is not None:
        check_dtype(_OWNER, "out_dtype", dtype := options.out_dtype, FLOATS)
    if out is not None:
        check_tensor(_OWNER, "out", out, FLOATS if options.out_dtype is None else [dtype], device=a.device)
        if tuple(out.shape) != shape:
            raise OperandError(f"{_OWNER}: 'out' has the shape {tuple(out.shape)}, but the result has {shape}.")
        dtype = out.dtype
    return GemmResult(shape, dtype, batch, (*rows, 1)[0], (*columns, 1)[0], inner)


def _check_broadcast(name: str, tensor: torch.Tensor, shape: Ints, meaning: str) -> None:
    if broadcast(shape, tuple(tensor.shape)) != shape:
        raise OperandError(
            f"{_OWNER}: {name!r} has the shape {tuple(tensor.shape)}, which does not broadcast to {shape}, {meaning}."
        )


def _check_scales_and_bias(inputs: dict[str, Any], result: GemmResult) -> None:
    device, grouped = inputs["a"].device, inputs["offsets"] is not None
    for name, shape, meaning in (
        ("scale_a", (*(() if grouped else result.batch), result.M, 1), "one for each row of a"),
        ("scale_b", (*result.batch, 1, result.N), "one for each column of b"),
    ):
        if (scale := inputs[name]) is not None and type(scale) not in _NUMBERS:
            check_tensor(_OWNER, name, scale, [torch.float32], device=device)
            _check_broadcast(name, scale, shape, meaning)
    if (bias := inputs["bias"]) is not None:
        check_tensor(_OWNER, "bias", bias, FLOATS, device=device)
        if grouped:
            _check_broadcast("bias", bias, (*result.batch, result.N), "a row for each group")
        else:
            _check_broadcast("bias", bias, result.shape, "the result's")


def is_library_epilogue(function: Any) -> bool:
    return bool(function.__module__ == "ferrule.ops.epilogues")


def _check_functor(role: str, functor: Any, operands: list[Any], shape: Ints, device: torch.device) -> int:
    """Checks the prologue or the epilogue, whose elements have this shape. Returns the number of constexpr operands."""
    if functor is None:
        if operands:
            raise ArgumentError(f"{_OWNER}: there are {len(operands)} operands, but no {role} to take them.")
        return 0
    if (function := scalar_function(functor)) is None:
        raise ArgumentError(f"{_OWNER}: the {role} must be a @triton.jit function, not {functor!r}.")
    schema = make_schema(function, *[None] * 6)
    owner = f"{_OWNER}: the {role} {schema.name}"
    subject, whole = ("the product", "the result's") if role == "epilogue" else ("'a'", "that of 'a'")
    first, *declared = schema.inputs
    if schema.returned != 1 or first.role == "constant":
        raise ArgumentError(f"{owner} must take {subject} first, and return one value.")
    if len(operands) > len(declared) or any(each.default is MISSING for each in declared[len(operands) :]):
        names = ", ".join(each.name for each in declared) or "nothing"
        raise ArgumentError(f"{owner} takes {names} after {subject}, but there are {len(operands)} operands.")
    constants = 0
    for each, value in zip(declared, operands, strict=False):
        if each.role == "constant":
            if not isinstance(value, str | int | float | None):
                raise ArgumentError(f"{owner} has the tl.constexpr {each.name!r}, which cannot be {value!r}.")
            constants += 1
        elif constants:
            raise ArgumentError(f"{owner} has {each.name!r} after a tl.constexpr. Put the constants last.")
        elif type(value) not in (bool, *_NUMBERS):
            check_tensor(owner, each.name, value, sorted(STORABLE - FP8, key=str), device=device)
            _check_broadcast(each.name, value, shape, whole)
            if value.dtype == torch.float64 and is_library_epilogue(function):
                # Promotion would depend on whether the operand is 0-dim, which the kernel cannot tell.
                raise OperandError(f"{owner} works on the fp32 accumulator, but {each.name!r} is float64. Convert it.")
    return constants


def check(epilogue: Any, prologue: Any, options: GemmOptions, inputs: dict[str, Any], out: Any) -> GemmResult:
    if options.split_k is not None:
        whole_number(_OWNER, "split_k", options.split_k, 1)
    _check_a_and_b(inputs, options)
    result = _result(inputs, options, out)
    _check_scales_and_bias(inputs, result)
    a, operands = inputs["a"], list(inputs.values())[len(FIXED_INPUTS) :]
    of_prologue = [inputs[name] for name in PROLOGUE_OPERANDS if inputs[name] is not None]
    _check_functor("prologue", prologue, of_prologue, tuple(a.shape), a.device)
    constants = _check_functor("epilogue", epilogue, operands, result.shape, a.device)
    return result._replace(constant_count=constants)
