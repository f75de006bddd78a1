"""The elementwise operators as jit functions: for a matmul's epilogue, and for calls from users' scalar functions.

An operator that is one kernel needs nothing here. Where a Python function checks options or picks a kernel, the jit
function of the same name below does so at compile time. Compile workers run these, so they must not use torch.
"""

import functools
import inspect
from typing import Any

import triton
import triton.language as tl

from ferrule.codegen import emit
from ferrule.errors import UnsupportedError
from ferrule.math.block_promotion import result_type
from ferrule.math.casts import is_literal
from ferrule.ops import activations, arithmetic, comparisons, copies, elementary, powers, rounding
from ferrule.ops.table import Entry
from ferrule.triton_api import JITFunction
from ferrule.triton_api.inlining import InlineForm, declare_inline, inline_form

_CHEAP_EXPONENTS = tl.constexpr(powers.CHEAP_EXPONENTS)


@triton.constexpr_function
def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


@triton.constexpr_function
def _check_constant(name: str, parameter: str, value: Any) -> None:
    if not is_literal(value):
        raise TypeError(f"ops.{name}: inside a kernel, {parameter} must be a literal or a tl.constexpr.")


@triton.constexpr_function
def _check_no_output(name: str, parameter: str, value: Any) -> None:
    if value is not None and value is not False:
        raise TypeError(f"ops.{name}: inside a kernel there is no tensor to write. Drop {parameter}=; use the result.")


@triton.constexpr_function
def _is_among(x: Any, values: Any) -> bool:
    return is_literal(x) and not isinstance(x, bool) and any(x == each for each in values)


@triton.constexpr_function
def _is_none(x: Any) -> bool:
    return x is None


@triton.constexpr_function
def _is_float(x: Any, y: Any = None) -> bool:
    return bool(result_type(x, y).is_floating())


@triton.constexpr_function
def _is_scaled(name: str, input: Any, other: Any, alpha: Any) -> bool:
    common, scale = result_type(input, other), result_type(alpha)
    if name != "add" and (result_type(input).is_bool() or result_type(other).is_bool()):
        raise TypeError(f"ops.{name}: subtraction with a bool is not supported. Use logical_xor or logical_not.")
    if (scale.is_floating() and not common.is_floating()) or (scale.is_bool() and not common.is_bool()):
        raise TypeError(f"ops.{name}: alpha cannot be {scale} for a result of {common}. Convert one of them.")
    return not is_literal(alpha) or alpha != 1


@triton.jit
def add(input: tl.tensor, other: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    if _is_scaled("add", input, other, alpha):
        return arithmetic.add_scaled(input, other, alpha)
    else:
        return arithmetic.add_plain(input, other)


@triton.jit
def sub(input: tl.tensor, other: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    if _is_scaled("sub", input, other, alpha):
        return arithmetic.sub_scaled(input, other, alpha)
    else:
        return arithmetic.sub_plain(input, other)


@triton.jit
def rsub(input: tl.tensor, other: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    _is_scaled("rsub", input, other, alpha)
    return sub(other, input, alpha)


@triton.jit
def div(input: tl.tensor, other: tl.tensor, rounding_mode: tl.constexpr) -> tl.tensor:
    if _is_none(rounding_mode):
        return arithmetic.true_divide(input, other)
    elif rounding_mode == "floor":
        return arithmetic._div_floor(input, other)
    else:
        _require(rounding_mode == "trunc", "ops.div: rounding_mode must be None, 'trunc' or 'floor'.")
        return arithmetic._div_trunc(input, other)


@triton.jit
def addcdiv(input: tl.tensor, tensor1: tl.tensor, tensor2: tl.tensor, value: tl.tensor) -> tl.tensor:
    _require(_is_float(tensor1, tensor2), "ops.addcdiv: integer division is not supported. Convert an operand.")
    return arithmetic.add_quotient(input, tensor1, tensor2, value)


@triton.constexpr_function
def _check_power(input: Any, exponent: Any) -> None:
    common = result_type(input, exponent)
    if common.is_bool() or (common.is_int() and is_literal(exponent) and exponent < 0):
        raise TypeError(f"ops.pow is not implemented for {common} with this exponent. Convert the base to a float.")


@triton.constexpr_function
def _is_float_scalar(x: Any) -> bool:
    return not is_literal(x) and not x.type.is_block() and bool(x.dtype.is_floating())


@triton.jit
def pow(input: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    _check_power(input, exponent)
    if _is_among(exponent, _CHEAP_EXPONENTS):
        return powers.cheap_pow(input, exponent, exponent)
    elif _is_float_scalar(exponent):  # for a number, PyTorch takes a root, which differs from pow at -inf and -0.0
        root = tl.where(exponent > 0, powers.cheap_pow(input, exponent, 0.5), powers.cheap_pow(input, exponent, -0.5))
        return tl.where(tl.abs(exponent) == 0.5, root, powers.general_pow(input, exponent))
    else:
        return powers.general_pow(input, exponent)


@triton.constexpr_function
def _power_of_ten(exponent: int) -> float:
    if abs(exponent) > 308:
        raise ValueError("ops.round: decimals must lie between -308 and 308.")
    return 10.0 ** max(exponent, 0)


@triton.jit
def round(input: tl.tensor, decimals: tl.constexpr) -> tl.tensor:
    if decimals == 0:
        return rounding._round(input)
    else:
        return rounding._round_scaled(input, _power_of_ten(decimals), _power_of_ten(-decimals))


@triton.constexpr_function
def _or_largest(value: float | None, like: Any, sign: int) -> float:
    largest = {"fp16": 65504.0, "bf16": 3.3895313892515355e38, "fp32": 3.4028234663852886e38}
    return sign * largest.get(result_type(like).name, 1.7976931348623157e308) if value is None else value


@triton.jit
def nan_to_num(input: tl.tensor, nan: tl.constexpr, posinf: tl.constexpr, neginf: tl.constexpr) -> tl.tensor:
    return rounding._replace(
        input, _or_largest(nan, input, 0), _or_largest(posinf, input, 1), _or_largest(neginf, input, -1)
    )


@triton.jit
def logit(input: tl.tensor, eps: tl.constexpr) -> tl.tensor:
    return elementary._logit(input, -1.0 if _is_none(eps) else eps)


@triton.jit
def clamp(input: tl.tensor, min: tl.tensor, max: tl.tensor) -> tl.tensor:
    if _is_none(min):
        _require(not _is_none(max), "ops.clamp: at least one of 'min' or 'max' must not be None.")
        return comparisons.at_most(input, max)
    elif _is_none(max):
        return comparisons.at_least(input, min)
    else:
        return comparisons._between(input, min, max)


@triton.jit
def isclose(
    input: tl.tensor, other: tl.tensor, rtol: tl.constexpr, atol: tl.constexpr, equal_nan: tl.constexpr
) -> tl.tensor:
    _require(rtol >= 0 and atol >= 0, "ops.isclose: rtol and atol must be at least 0.")
    return comparisons._isclose(input, other, rtol, atol, equal_nan)


@triton.jit
def elu(input: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return activations._elu(input, alpha, 1.0, 1.0)


@triton.jit
def celu(input: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    _require(alpha != 0, "ops.celu: alpha cannot be 0.")
    return activations._elu(input, alpha, 1.0, 1 / alpha)


@triton.jit
def selu(input: tl.tensor) -> tl.tensor:
    return activations._elu(input, 1.6732632423543772, 1.0507009873554805, 1.0)


@triton.jit
def gelu(input: tl.tensor, approximate: tl.constexpr) -> tl.tensor:
    if approximate == "tanh":
        return activations._tanh_gelu(input)
    else:
        _require(approximate == "none", "ops.gelu: approximate must be 'none' or 'tanh'.")
        return activations._exact_gelu(input)


@triton.jit
def hardtanh(input: tl.tensor, min_val: tl.constexpr, max_val: tl.constexpr) -> tl.tensor:
    _require(min_val <= max_val, "ops.hardtanh: min_val cannot be greater than max_val.")
    return activations._clip(input, min_val, max_val)


@triton.jit
def softshrink(input: tl.tensor, lambd: tl.constexpr) -> tl.tensor:
    _require(lambd >= 0, "ops.softshrink: lambd must be at least 0.")
    return activations._softshrink(input, lambd)


_CHECKING = (add, sub, rsub, div, addcdiv, pow, round, nan_to_num, logit, clamp, isclose)
# By operator: a jit function or a kernel that takes all of its arguments but `inplace` and `out`.
_BODIES: dict[str, Any] = {
    **{each.__name__: each for each in (*_CHECKING, elu, celu, selu, gelu, hardtanh, softshrink)},
    "addcmul": arithmetic.add_product,
    "clamp_max": comparisons.at_most,
    "clamp_min": comparisons.at_least,
    "hardsigmoid": activations._hardsigmoid,
    "hardswish": activations._hardswish,
    "leaky_relu": activations._leaky_relu,
    "masked_fill": copies._masked,
    "mish": activations._mish,
    "relu": activations._relu,
    "relu6": activations._relu6,
    "silu": activations._silu,
    "threshold": activations._cut_off,
}
_LOOPING = ("gcd", "lcm")  # each iterates until its whole block is done
_OUTPUTS = ("inplace", "out")


def _build(entry: Entry, body: JITFunction | InlineForm, as_epilogue: bool) -> JITFunction:
    """Wraps `body` in the operator's signature. An epilogue's operands go by position, so it has no `_OUTPUTS`."""
    function = body.callee if isinstance(body, InlineForm) else body
    declared = inspect.signature(entry.function).parameters
    inputs = [name for name in declared if name not in _OUTPUTS]
    constants = [name for name, each in zip(inputs, function.params, strict=True) if each.is_constexpr]
    outputs = [] if as_epilogue else [name for name in declared if name in _OUTPUTS]
    parameters = []
    for name in (*inputs, *outputs):
        default = declared[name].default
        # Triton does not wrap a default that is a string.
        text = f"tl.constexpr({default!r})" if isinstance(default, str) else repr(default)
        annotation = ": tl.constexpr" * (name in constants)
        parameters.append(name + annotation + ("" if default is inspect.Parameter.empty else f" = {text}"))
    lines = [
        f"def {entry.name}({', '.join(parameters)}):",
        *(f"_check_constant({entry.name!r}, {name!r}, {name})" for name in constants),
        *(f"_check_no_output({entry.name!r}, {name!r}, {name})" for name in outputs),
        f"return body({', '.join(inputs)})",
    ]
    scope = {"body": function, "_check_constant": _check_constant, "_check_no_output": _check_no_output}
    module = "ferrule.ops.epilogues" if as_epilogue else "ferrule.ops"
    return emit.define(entry.name, "@triton.jit\n" + "\n    ".join(lines) + "\n", {**scope, "__name__": module})


def _refuse(name: str, entry: Entry, has_body: bool, _as_epilogue: bool) -> JITFunction:
    if has_body:
        raise UnsupportedError(f"ops.{name} writes a tensor, so it cannot be part of a kernel. Use ops.{entry.name}.")
    raise UnsupportedError(
        f"ops.{name} has no form for single elements, so it cannot be an epilogue or be called from a jit function. "
        "Call it on whole tensors, before or after the kernel."
    )


def declare_all(entry: Entry, functions: dict[str, Any]) -> None:
    """Gives each of an entry's public functions its inline form, or the reason that it has none."""
    source = _BODIES.get(entry.name, entry.function)
    body = source if isinstance(source, JITFunction) else None if entry.name in _LOOPING else inline_form(source)
    for name, function in reversed(functions.items()):  # an alias is the same object, and the first name stays
        if body is None or function is entry.inplace:
            build = functools.partial(_refuse, name, entry, body is not None)
        else:
            build = functools.partial(_build, entry, body)
        declare_inline(function, f"ops.{name}", build)
