"""PyTorch's type promotion: each output's dtype, and the dtypes in which the scalar function gets its inputs."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ferrule.codegen.dtypes import FP8, NARROW_FLOATS
from ferrule.codegen.operands import Number, Operand, Strided
from ferrule.codegen.schema import Output, Promotion, Schema
from ferrule.errors import OperandError

# The dtypes that a value passes through, in order.
Conversion = tuple[torch.dtype, ...]

# Within a category (bool, integer, float), a higher rank decides.
_NUMBER, _ZERO_DIM, _DIMENSIONED = range(3)


class Typing(NamedTuple):
    """How one output is computed."""

    result: torch.dtype
    conversions: tuple[Conversion, ...]  # of each input


def _rank(operand: Strided | Number) -> int:
    return _NUMBER if isinstance(operand, Number) else _DIMENSIONED if operand.view.shape else _ZERO_DIM


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


@functools.lru_cache(maxsize=1024)
def _common_dtype(operands: frozenset[tuple[int, torch.dtype]], default: torch.dtype) -> torch.dtype:
    by_rank: dict[int, torch.dtype] = {}
    for rank, dtype in operands:
        if rank == _NUMBER:
            dtype = (torch.bool, torch.int64, default)[_category(dtype)]
        by_rank[rank] = torch.promote_types(by_rank.get(rank, dtype), dtype)
    common, *stronger = (by_rank[rank] for rank in sorted(by_rank))
    for dtype in stronger:
        common = torch.promote_types(dtype, common) if _category(common) > _category(dtype) else dtype
    return common


def _promoted_dtype(schema: Schema, output: Output, operands: Sequence[Operand], default: torch.dtype) -> torch.dtype:
    """The dtype that eager PyTorch would convert the output's inputs to."""
    named = {position: operand for position in output.inputs if (operand := operands[position])}
    try:
        common = _common_dtype(frozenset((_rank(operand), operand.dtype) for operand in named.values()), default)
    except RuntimeError:
        listed = ", ".join(f"{schema.inputs[position].name!r} ({each.dtype})" for position, each in named.items())
        raise OperandError(f"{schema.name}: PyTorch has no common dtype for {listed}. Convert one of them.") from None
    if output.promotion is Promotion.INT_TO_FLOAT and not common.is_floating_point:
        return default
    if output.promotion is Promotion.INT_TO_LONG and not common.is_floating_point:
        return torch.int64
    return torch.int64 if output.promotion is Promotion.BOOL_TO_LONG and common == torch.bool else common


def _compute_dtype(dtype: torch.dtype, promotion: Promotion) -> torch.dtype:
    return torch.float32 if dtype in (FP8 if promotion is Promotion.NO_OPMATH else NARROW_FLOATS) else dtype


def _result_dtype(common: torch.dtype, promotion: Promotion) -> torch.dtype:
    if promotion is Promotion.COMPUTE_TYPE:
        return _compute_dtype(common, promotion)
    return {Promotion.ALWAYS_BOOL: torch.bool, Promotion.ALWAYS_LONG: torch.int64}.get(promotion, common)


def _promoted(operand: Strided | Number, common: torch.dtype, promotion: Promotion) -> Conversion:
    """The conversion of a promoted input. Scalars keep their precision, except in comparisons, as in eager PyTorch."""
    compute = _compute_dtype(common, promotion)
    rounded = _rank(operand) == _DIMENSIONED or promotion is Promotion.ALWAYS_BOOL
    return (common, compute) if rounded and common not in (compute, operand.dtype) else (compute,)


def _unpromoted(operand: Strided | Number, common: torch.dtype, promotion: Promotion) -> Conversion:
    """For an input that decides no dtype. A float64 number would drag float32 arithmetic up with it."""
    if isinstance(operand, Strided):
        return (_compute_dtype(operand.dtype, promotion),)
    narrow = common == torch.float32 or common in NARROW_FLOATS
    return (torch.float32 if operand.dtype.is_floating_point and narrow else operand.dtype,)


def promote(schema: Schema, operands: Sequence[Operand], default: torch.dtype) -> tuple[Typing, ...]:
    """Types each output. An input that an output does not name is converted as for the first output that names it."""
    rules = [(output, _promoted_dtype(schema, output, operands, default)) for output in schema.outputs]
    typings = []
    for output, common in rules:
        conversions: list[Conversion] = []
        for position, operand in enumerate(operands[: len(schema.inputs)]):
            rule = next((rule for rule in [(output, common), *rules] if position in rule[0].inputs), None)
            if operand is None:
                conversions.append(())
            elif position in output.conditions and operand.dtype == torch.bool:
                conversions.append((torch.bool,))
            elif rule:
                conversions.append(_promoted(operand, rule[1], rule[0].promotion))
            else:
                conversions.append(_unpromoted(operand, common, output.promotion))
        typings.append(Typing(output.dtype or _result_dtype(common, output.promotion), tuple(conversions)))
    return tuple(typings)
