"""Adds the launches that compute `store = function(*loads)` at every point of an iteration space."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ferrule.codegen import tiles
from ferrule.codegen.emit import Parameter
from ferrule.codegen.fallbacks import unmerged
from ferrule.codegen.indexed import emit
from ferrule.codegen.indexed.accesses import Access, Lookup
from ferrule.codegen.indexed.emit import AccessSpec, IndexedSpec, LookupSpec
from ferrule.codegen.operands import Number, Strided
from ferrule.codegen.planner import MAX_PROGRAMS, slot_of
from ferrule.codegen.schema import Limits
from ferrule.codegen.traversal import Traversal, traverse
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.layout import Ints, View, normalize, output_strides
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api import JITFunction

FLAT = Limits(prefer_flat=True)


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


def _traversal(transfer: Transfer, accesses: Sequence[Access], any_sizes: bool) -> Traversal:
    """Points are visited in the memory order of the tensors that have no lookups."""
    shape = transfer.shape
    strides = [each.strides for each in accesses if not isinstance(each.operand, Number)]
    moved = [each for each in (transfer.store, *transfer.loads) if isinstance(each.operand, Strided)]
    widest = max(each.operand.dtype.itemsize for each in moved if each.operand)
    if any_sizes:
        found = unmerged(
            shape, [View(shape, x) for x in strides], tiles.vector_length(widest, FLAT), FLAT, MAX_PROGRAMS
        )
        return found._replace(form=found.form._replace(patterns=(*found.form.patterns, None)))
    dense = output_strides(shape, [View(shape, each.strides) for each in moved if not each.lookups])
    return traverse(normalize(shape, [*strides, dense], leader=-1), widest, FLAT, MAX_PROGRAMS)


def _lookup_spec(lookup: Lookup, source: int, vector: int, any_sizes: bool) -> LookupSpec:
    if any_sizes:
        return LookupSpec(source, lookup.bounds, False, False)
    if lookup.stride == 1:  # Only coordinates are known to be consecutive.
        aligned = lookup.bounds == "constant" and (lookup.size | lookup.number) % vector == 0
        return LookupSpec(source, lookup.bounds, True, bool(aligned))
    return LookupSpec(source, lookup.bounds, False, bool(lookup.stride % vector == 0))


def add_transfer(plan: LaunchPlan, transfer: Transfer, *, adds: bool = False, any_sizes: bool = False) -> None:
    """One launch. Points that share a target race to store, or with `adds` they add atomically.

    With `any_sizes` the plan takes no branch on sizes or strides, and is slower.
    """
    accesses = [each for access in (*transfer.loads, transfer.store) for each in access.with_nested()]
    positions = {id(each): at for at, each in reversed(list(enumerate(accesses)))}
    traversal = _traversal(transfer, accesses, any_sizes)
    specs, arguments = [], []
    for access in accesses:
        parameter = parameter_of(access.operand, transfer.stored.dtype) if access.operand else None
        arguments += [argument_of(plan, access, parameter)] if parameter else []
        arguments += [number for each in access.lookups for number in (each.size, each.stride, each.number)]
        lookups = (
            _lookup_spec(each, positions[id(each.source)], traversal.form.vector, any_sizes) for each in access.lookups
        )
        specs.append(AccessSpec(parameter, tuple(lookups), positions.get(id(access.other))))
    inputs, form = tuple(positions[id(each)] for each in transfer.loads), pinned("the kernel's form", traversal.form)
    kernel = emit.build(transfer.function, IndexedSpec(tuple(specs), inputs, adds, form, tuple(traversal.numbers)))
    # Two vectors for each thread where a load waits for an index, so that as many bytes are in flight.
    sides, warps = traversal.tiles[any(each.lookups for each in accesses)]
    plan.launch(
        *(kernel, traversal.grid(sides), *arguments, *traversal.numbers.values(), *sides),
        num_warps=warps,
        enable_fp_fusion=True,
        sanitize_overflow=False,  # `debug` would also check every 32-bit sum and product
    )
