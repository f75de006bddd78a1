"""Adds the launches that compute `store = function(*loads)` at every point of an iteration space."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ferrule.codegen import pdl, tiles
from ferrule.codegen.emit import Parameter
from ferrule.codegen.fallbacks import unmerged
from ferrule.codegen.indexed import emit
from ferrule.codegen.indexed.accesses import Access, Lookup
from ferrule.codegen.indexed.emit import AccessSpec, IndexedSpec, LookupSpec
from ferrule.codegen.operands import Number, Strided
from ferrule.codegen.planner import MAX_PROGRAMS, slot_of
from ferrule.codegen.schema import Limits
from ferrule.codegen.tiles import Tile
from ferrule.codegen.traversal import Traversal, traverse
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.layout import Ints, View, normalize, output_strides
from ferrule.symbolic.symbols import every, pinned
from ferrule.triton_api import JITFunction

FLAT = Limits(prefer_flat=True)
_SCALAR_TILES = Tile((512,), 4), Tile((1024,), 4)  # for wide and for narrow dtypes


@triton.jit
def identity(x: tl.tensor) -> tl.tensor:
    return x


class Transfer(NamedTuple):
    shape: Ints  # of the iteration space, which has elements
    loads: Sequence[Access]
    store: Access
    function: JITFunction = identity  # takes each load in its own dtype. Its result is cast to the store's

    @property
    def stored(self) -> Strided:
        assert isinstance(self.store.operand, Strided)
        return self.store.operand


def parameter_of(operand: Strided | Number, stored: torch.dtype) -> Parameter:
    if isinstance(operand, Strided):
        return Parameter(operand.dtype, negated=operand.negated)
    is_narrowed = operand.dtype == torch.float64 and stored.is_floating_point and stored != torch.float64
    return Parameter(torch.float32 if is_narrowed else operand.dtype, by_value=True)


def argument_of(plan: LaunchPlan, access: Access, parameter: Parameter) -> Any:
    slot = slot_of(access.operand, parameter)
    return plan.call(slot, access.value) if slot and isinstance(access.value, Value) else access.value


def _traversal(transfer: Transfer, strided: Sequence[Access], any_sizes: bool) -> Traversal:
    """Points are visited in the memory order of the tensors that have no lookups."""
    shape, moved = transfer.shape, [x for x in (transfer.store, *transfer.loads) if isinstance(x.operand, Strided)]
    widest = max(each.operand.dtype.itemsize for each in moved if each.operand)
    if any_sizes:
        views, vector = [View(shape, each.strides) for each in strided], tiles.vector_length(widest, FLAT)
        found = unmerged(shape, views, vector, FLAT, MAX_PROGRAMS)
        return found._replace(form=found.form._replace(patterns=(*found.form.patterns, None)))
    dense = output_strides(shape, [View(shape, each.strides) for each in moved if not each.lookups])
    return traverse(normalize(shape, [*(each.strides for each in strided), dense], -1), widest, FLAT, MAX_PROGRAMS)


def _keeps_vectors(lookup: Lookup, step: int, vector: int) -> Any:
    """Whether a vector of points reaches one aligned vector. `step` is the index's stride along the vector."""
    if lookup.stride == 1:  # Only a coordinate is known to be consecutive.
        return lookup.bounds == "constant" and (lookup.size | lookup.number) % vector == 0
    return (step == 0) & (lookup.stride % vector == 0)


def _with_one_path(traversal: Traversal, strided: Sequence[Access], any_sizes: bool) -> Traversal:
    """Compiles in whether vectors move whole. With lookups, the registers of the other paths would cost occupancy.

    Otherwise neighbouring threads take neighbouring points, so that they coalesce wherever the indices allow.
    """
    form, numbers = traversal.form, dict(traversal.numbers)
    aligned = numbers.pop("aligned") == 1 if "aligned" in numbers else traversal.sizes[0] % form.vector == 0
    steps = {id(each): strides[0] for each, strides in zip(strided, traversal.strides, strict=False)}
    lookups = (lookup for each in strided for lookup in each.lookups)
    if not any_sizes and aligned and every(_keeps_vectors(x, steps[id(x.source)], form.vector) for x in lookups):
        # Two vectors for each thread, since a load has to wait for its index.
        return traversal._replace(numbers=numbers, tiles=traversal.tiles[1:])
    return traversal._replace(form=form._replace(vector=1), numbers=numbers, tiles=(_SCALAR_TILES[form.vector > 4],))


def add_transfer(plan: LaunchPlan, transfer: Transfer, *, adds: bool = False, any_sizes: bool = False) -> None:
    """One launch. Points that share a target race to store, or with `adds` they add atomically.

    With `any_sizes` the plan takes no branch on sizes or strides, and is slower.
    """
    accesses = [each for access in (*transfer.loads, transfer.store) for each in access.with_nested()]
    positions = {id(each): at for at, each in reversed(list(enumerate(accesses)))}
    strided = [each for each in accesses if not isinstance(each.operand, Number)]
    traversal = _traversal(transfer, strided, any_sizes)
    if any(each.lookups for each in accesses):
        traversal = _with_one_path(traversal, strided, any_sizes)
    specs, arguments = [], []
    for access in accesses:
        parameter = parameter_of(access.operand, transfer.stored.dtype) if access.operand else None
        arguments += [argument_of(plan, access, parameter)] if parameter else []
        arguments += [number for each in access.lookups for number in (each.size, each.stride, each.number)]
        lookups = (
            LookupSpec(positions[id(each.source)], each.bounds, not any_sizes and bool(each.stride == 1))
            for each in access.lookups
        )
        specs.append(AccessSpec(parameter, tuple(lookups), positions.get(id(access.other))))
    inputs, form = tuple(positions[id(each)] for each in transfer.loads), pinned("the kernel's form", traversal.form)
    kernel = emit.build(transfer.function, IndexedSpec(tuple(specs), inputs, adds, form, tuple(traversal.numbers)))
    sides, warps = traversal.tiles[0]
    plan.launch(
        *(kernel, traversal.grid(sides), *arguments, *traversal.numbers.values(), *sides),
        num_warps=warps,
        enable_fp_fusion=True,
        sanitize_overflow=False,  # `debug` would also check every 32-bit sum and product
        **pdl.options(transfer.stored.device),
    )
