"""Elementwise plans that hold for any sizes. An export takes them for calls that are unlike its examples."""

import math
from collections.abc import Sequence
from typing import Any

from ferrule.codegen import tiles
from ferrule.codegen.operands import Operand, Strided
from ferrule.codegen.planner import Planner, PointwisePlan
from ferrule.codegen.results import Results
from ferrule.codegen.schema import Limits
from ferrule.codegen.traversal import PointwiseForm, Traversal, divisor_numbers
from ferrule.op.layout import Ints, View, spread_strides
from ferrule.symbolic.proxies import lies_as, row_major
from ferrule.symbolic.symbols import every, require

# Well within the contiguous kernel's 32-bit indices.
_MOST_CONTIGUOUS = 2**29


def _views(operands: Sequence[Operand]) -> list[View]:
    return [each.view for each in operands if isinstance(each, Strided)]


def _flat(planner: Planner, operands: Sequence[Operand], results: Results, exact: bool, count: Any) -> PointwisePlan:
    flat = View((count,), (1,))
    vectors = [x._replace(view=flat) if isinstance(x, Strided) and x.view.shape else x for x in operands]
    return planner.plan(vectors, results._replace(shape=flat.shape), exact)


def contiguous(planner: Planner, operands: Sequence[Operand], results: Results, exact: bool) -> PointwisePlan:
    count, views = math.prod(results.shape), [each for each in _views(operands) if each.shape]
    require(every(lies_as(*each, row_major(each.shape)) & (math.prod(each.shape) == count) for each in views))
    require((count > 1) & (count < _MOST_CONTIGUOUS))
    return _flat(planner, operands, results, exact, count)


def unmerged(shape: Ints, views: Sequence[View], vector: int, limits: Limits, max_programs: int) -> Traversal:
    """No axis is merged, and every stride is an argument."""
    sizes = tuple(reversed(shape)) or (1,)
    strides = tuple(spread_strides(each, len(sizes))[::-1] for each in views)
    patterns = tuple((None,) * len(sizes) if each.shape else () for each in views)
    form = PointwiseForm(False, len(sizes), patterns, vector, 64, True)
    numbers = {"count": math.prod(sizes)}
    for axis, size in enumerate(sizes[:-1]):
        numbers |= divisor_numbers(axis, size, 64)
    for tensor, pattern in enumerate(patterns):
        numbers |= {f"stride{tensor}_{axis}": strides[tensor][axis] for axis in range(len(pattern))}
    numbers |= {"aligned": 0} if form.rank > 1 else {}
    return Traversal(form, numbers, tiles.flat_tiles(vector, limits), sizes, max_programs, strides)


def strided(planner: Planner, operands: Sequence[Operand], results: Results, exact: bool) -> PointwisePlan:
    spec, flat = _flat(planner, operands, results, exact, 2)
    views = _views(operands) + [View(results.shape, row_major(results.shape))] * spec.indexed
    traversal = unmerged(results.shape, views, spec.form.vector, planner.schema.limits, flat.max_programs)
    return PointwisePlan(spec._replace(form=traversal.form, numbers=tuple(traversal.numbers)), traversal)
