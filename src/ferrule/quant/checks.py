"""Argument checks shared by quantizing, matmul and attention. `owner` is the name that starts an error message."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.codegen.dtypes import FP8, short_name
from ferrule.errors import ArgumentError, OperandError, suggest

_Value = TypeVar("_Value")
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
FP8_DTYPES = tuple(sorted(FP8, key=str))


def chosen(owner: str, name: str, word: Any, choices: Mapping[str, _Value]) -> _Value:
    if not isinstance(word, str) or word not in choices:
        raise ArgumentError(f"{owner}: there is no {name} {word!r}. {suggest(str(word), choices)}")
    return choices[word]


def check_dtype(owner: str, name: str, dtype: Any, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise OperandError(f"{owner}: {name} is {short_name(dtype)}, not {' or '.join(map(short_name, allowed))}.")


def is_whole_number(value: Any) -> bool:
    """NumPy integers count, but bools and tensors do not."""
    return isinstance(value, numbers.Integral | torch.SymInt) and not isinstance(value, bool)


def whole_number(owner: str, name: str, value: Any, least: int, most: int | None = None) -> int:
    if not is_whole_number(value) or value < least or (most is not None and int(value) > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ArgumentError(f"{owner}: {name} must be a whole number {bounds}, not {value!r}.")
    return int(value)


def positive(owner: str, name: str, value: Any) -> float:
    """A number that stays positive and finite in a kernel's fp32."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 2.0**-126 <= float(value) <= 2.0**127:
        raise ArgumentError(f"{owner}: {name} must be one positive number from 2**-126 to 2**127, not {value!r}.")
    return float(value)


def check_tensor(
    owner: str,
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype] | None = None,
    *,
    least_rank: int = 0,
    device: torch.device | None = None,
) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{owner}: {name!r} must be a tensor, not {type(value).__name__}.")
    if value.layout != torch.strided or value.is_nested or (not is_dynamo_compiling() and value.is_neg()):
        raise OperandError(f"{owner}: {name!r} is sparse, nested or lazily negated. Pass a plain strided tensor.")
    if dtypes is not None:
        check_dtype(owner, repr(name), value.dtype, dtypes)
    if value.ndim < least_rank:
        raise OperandError(
            f"{owner}: {name!r} has the shape {tuple(value.shape)}, but needs {least_rank} or more axes."
        )
    if device is not None and value.device != device:
        raise OperandError(f"{owner}: {name!r} is on {value.device}, but the other tensors are on {device}.")


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Flattens the leading axes. A matrix is returned as it is, so that a plan or an export accepts any strides."""
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def read_global_scale(
    owner: str, scale: Any, format: str, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor | float:
    """Validates a global scale. `shape` is the shape of the unquantized values."""
    if format == "mxfp4":
        raise ArgumentError(f"{owner}: MXFP4 has no global scale, but it is {scale!r}.")
    if not isinstance(scale, torch.Tensor):
        return positive(owner, "global_scale", scale)
    check_tensor(owner, "global_scale", scale, [torch.float32], device=device)
    if scale.numel() != 1 and (len(shape) < 3 or tuple(scale.shape) != shape[:1] or not scale.is_contiguous()):
        each = f", or be contiguous with one for each of the {shape[0]} matrices" if len(shape) > 2 else ""
        raise OperandError(f"{owner}: 'global_scale' has the shape {tuple(scale.shape)}. It must have one value{each}.")
    return scale
