"""Quantizes activations in one launch, together with the norm or the gate before them."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ferrule.codegen import pdl
from ferrule.gemm import composition, functors
from ferrule.kernel.decorators import jit
from ferrule.math.arithmetic import larger
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.quant.codes import converts_fp8, to_e4m3
from ferrule.quant.fp8 import LONGEST_HELD_ROW, divide
from ferrule.quant.maxima import fp8_scale
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_GROUP, _WIDEST = 128, 2048


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest integer, ties to even, for magnitudes below 2**22."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _largest(pieces: tl.tuple, SIGN: tl.constexpr) -> tl.tensor:
    """Of each row of the pieces taken together: the largest of 0 and its values times SIGN, or its amax for 0."""
    found = tl.zeros_like(pieces[0])
    for index in tl.static_range(len(pieces)):
        found = larger(found, tl.abs(pieces[index]) if SIGN == 0 else pieces[index] * SIGN)
    return tl.reduce(found, 1, larger, keep_dims=True)


@jit
def quantize_activations(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, given_scale: tl.tensor, given_zero: tl.tensor,
    operands: tl.tuple, K: tl.tensor, strides: tl.tuple, operand_strides: tl.tuple,
    PROLOGUE: tl.constexpr, NORM: tl.constexpr, GROUP: tl.constexpr, SYMMETRIC: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, IN_HARDWARE: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr,
    PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    """The grid is (rows, parts of a row). A program holds PIECES pieces of WIDTH, as one row or as rows of GROUP."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    IS_FP8: tl.constexpr = codes.dtype.element_ty == tl.uint8
    LENGTH: tl.constexpr = GROUP if GROUP else WIDTH
    row = tl.program_id(0).to(tl.int64)
    starts = tl.program_id(1) * (PIECES * WIDTH) + tl.arange(0, WIDTH // LENGTH)[:, None] * LENGTH
    first = starts + tl.arange(0, LENGTH)[None, :]
    pieces, squares = (), tl.zeros(first.shape, tl.float32)  # type: tl.tuple, tl.tensor
    for index in tl.static_range(PIECES):
        k = first + index * WIDTH
        values = tl.load(x + row * strides[0] + k.to(tl.int64) * strides[1], k < K, 0.0).to(tl.float32)
        squares += values * values
        if PROLOGUE is not None:
            read = ()  # type: tl.tuple
            for at in tl.static_range(len(operands)):
                if operand_strides[at] is None:
                    read += (operands[at],)
                else:
                    offsets = row * operand_strides[at][0] + k.to(tl.int64) * operand_strides[at][1]
                    read += (tl.load(operands[at] + offsets, k < K, 0.0).to(tl.float32),)
            values = tl.where(k < K, PROLOGUE(values, *read), 0.0)
        pieces += (values,)
    if PROLOGUE is not None:  # rounded as the operator on its own would
        factor, results = tl.rsqrt(tl.sum(squares) / K + operands[1]) if NORM else 1.0, ()  # type: tl.tensor, tl.tuple
        for index in tl.static_range(PIECES):
            results += ((pieces[index] * factor).to(x.dtype.element_ty).to(tl.float32),)
        pieces = results

    for index in tl.static_range(PIECES):
        if GROUP or index == 0:
            sharing, zero = (pieces[index],) if GROUP else pieces, 0.0
            if given_scale is not None:
                scale = tl.load(given_scale).to(tl.float32) + tl.zeros((1, 1), tl.float32)
                if given_zero is not None:
                    zero = tl.load(given_zero).to(tl.float32)
            elif SYMMETRIC:
                scale = fp8_scale(_largest(sharing, 0), 448.0 if IS_FP8 else 127.5)
                if POWER_OF_TWO:
                    rounded = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)
                    scale = tl.where(scale == scale, rounded, scale)
            else:
                below = _largest(sharing, -1)
                scale = fp8_scale(_largest(sharing, 1) + below, 255.0)
                zero = _rounded(tl.div_rn(below, scale) - 128)
            group = (starts + index * WIDTH) // LENGTH
            tl.store(
                scales + group.to(tl.int64) * (tl.cdiv(tl.num_programs(0), 4) * 4) + row, scale, group * LENGTH < K
            )
        values = divide(pieces[index], scale, 448.0)
        if IS_FP8:
            found = to_e4m3(values, IN_HARDWARE)
        else:
            found = tl.clamp(_rounded(values + zero), -128.0, 127.0, tl.PropagateNan.ALL) - zero
        tl.store(codes + row * K + first + index * WIDTH, found, first + index * WIDTH < K)


def _launch(
    codes: torch.Tensor, scales: torch.Tensor, x: torch.Tensor, scale: Any, zero: Any, format: tuple[Any, ...],
    prologue: str | None, *operands: Any,
) -> None:  # fmt: skip
    (M, K), (_, _, group, symmetric, power_of_two), is_norm = x.shape, format, prologue == functors.RMS_NORM
    if not M:
        return
    K = pinned("K", K)
    width = min(max(next_power_of_2(K), _GROUP), _WIDEST)
    pieces = 1 if group and not is_norm else cdiv(K, width)
    operand_strides = tuple(each.stride() if isinstance(each, torch.Tensor) else None for each in operands)
    quantize_activations[(M, cdiv(K, pieces * width))](
        *(codes.view(torch.uint8) if codes.itemsize == 1 else codes, scales, x, scale, zero, operands, K, x.stride()),
        *(operand_strides, functors.function_named(prologue), is_norm, group, symmetric, power_of_two),
        *(converts_fp8(x.device), width, pieces),
        num_warps=4 if pieces <= 2 else 8,
        **pdl.options(x.device),
    )


_QUANTIZE = Handwritten("quant.quantize_activations", _launch)


def takes(format: Any, x: torch.Tensor, given_scale: torch.Tensor | None) -> bool:
    has_whole_scales = format.per != "tensor" or given_scale is not None
    return has_whole_scales and format.group_size in (0, _GROUP) and x.shape[1] <= LONGEST_HELD_ROW


def fused(prologue: Any, operands: Sequence[Any], x: torch.Tensor) -> tuple[Any, ...] | None:
    """The prologue's handle and its operands, or None if it must run on its own."""
    if prologue is None or not (found := composition.as_fused(prologue, operands, x, in_float32=True)):
        return None
    function, operands = found
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    if any(
        each.device != x.device or each.shape not in (x.shape, x.shape[1:], (x.shape[0], 1), ()) for each in tensors
    ):
        return None
    expanded = (each.expand(x.shape) if isinstance(each, torch.Tensor) else each for each in operands)
    return functors.handle_of(function), *expanded


def quantize(
    format: Any, x: torch.Tensor, scale: Any, zero: Any, prologue: str | None = None, *operands: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    M, K = x.shape
    codes = New(x.shape, x.dtype if format.dtype == torch.int8 else format.dtype)
    scales = New((cdiv(K, _GROUP), cdiv(M, 4) * 4) if format.group_size else (M, 1), torch.float32)
    found_codes, found_scales = _QUANTIZE([codes, scales], x, scale, zero, tuple(format), prologue, *operands)
    return found_codes, found_scales
