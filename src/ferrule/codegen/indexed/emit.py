"""Generates the kernel that loads through accesses, calls a scalar function, and stores through an access."""

import functools
from typing import NamedTuple

import torch

from ferrule.codegen import emit, walks
from ferrule.codegen.emit import OutputSpec, Parameter
from ferrule.codegen.indexed import lookups
from ferrule.codegen.indexed.accesses import ASSERTING, Bounds
from ferrule.codegen.traversal import PointwiseForm
from ferrule.triton_api import JITFunction


class LookupSpec(NamedTuple):
    source: int  # the position of the access that yields the index
    bounds: Bounds
    unit: bool  # whether the stride is 1. Then its size and number are whole vectors, and otherwise its stride is


class AccessSpec(NamedTuple):
    parameter: Parameter | None
    lookups: tuple[LookupSpec, ...]
    other: int | None


class IndexedSpec(NamedTuple):
    """With the scalar function, it determines the generated code."""

    accesses: tuple[AccessSpec, ...]  # each after those that it depends on. The last is the store
    inputs: tuple[int, ...]  # the accesses that the function takes
    adds: bool
    form: PointwiseForm  # has a pattern for each access but the numbers, and last one for the iteration space itself
    numbers: tuple[str, ...]


class _Visit:
    """The statements for one block of points, and the parameters that they use, in the order of `planner`."""

    def __init__(self, vector: int) -> None:
        self.parameters: dict[str, Parameter] = {}
        self.statements: list[str] = []
        # They come after the store, since a barrier follows each and would hold up the loads.
        self.assertions: list[str] = []
        self._vector, self._strided = vector, 0

    def _look_up(self, name: str, axis: str, lookup: LookupSpec) -> None:
        size, stride, number = names = [f"{axis}_{each}" for each in ("size", "stride", "number")]
        self.parameters |= dict.fromkeys(names, Parameter(torch.int64, by_value=True))
        whole = f"round_down({{}}, {self._vector})".format
        size, number, scaled = (
            (whole(size), whole(number), "") if lookup.unit else (size, number, f" * {whole(stride)}")
        )
        present = f"{axis}_inside" + f" & ({axis} != {number})" * (lookup.bounds == "skip")
        self.statements += [
            f"{axis}, {axis}_inside = bounded(x{lookup.source}, {size}, {number}, {lookup.bounds!r})",
            f"{name}_offsets = {name}_offsets + {axis}{scaled}",
            f"{name}_mask = both({name}_mask, {present})",
        ]
        if lookup.bounds in ASSERTING:
            self.assertions.append(f"assert_in_range({axis}_inside, mask)")

    def locate(self, name: str, access: AccessSpec) -> str:
        """Returns the text of the pointer, the offsets and the mask."""
        if access.parameter:
            self.parameters[name] = access.parameter
        self.statements += [f"{name}_offsets = offsets[{self._strided}]", f"{name}_mask = mask"]
        self._strided += 1
        for at, lookup in enumerate(access.lookups):
            self._look_up(name, f"{name}_axis{at}", lookup)
        return f"{name}, {name}_offsets, {name}_mask"

    def load(self, at: int, access: AccessSpec) -> None:
        name, parameter = f"in{at}", access.parameter
        if parameter and parameter.by_value:
            self.parameters[name] = parameter
            self.statements.append(f"x{at} = {name}")
            return
        place = self.locate(name, access)
        if parameter:
            self.statements.append(f"x{at} = read({place}, block{emit.storage_options(parameter)})")
        else:
            self.statements.append(f"x{at} = tl.broadcast({name}_offsets, block)[0]")
        if any(access.other is not None or each.bounds in ("skip", "constant") for each in access.lookups):
            other = "0" if access.other is None else f"x{access.other}"
            self.statements.append(f"x{at} = tl.where({name}_mask, x{at}, cast({other}, x{at}.dtype))")


def render(function_name: str, spec: IndexedSpec) -> tuple[str, str]:
    """The kernel's name and text."""
    *loads, store = spec.accesses
    assert store.parameter and store.parameter.dtype
    visit = _Visit(spec.form.vector)
    for at, access in enumerate(loads):
        visit.load(at, access)
    place = visit.locate("out0", store)
    result = f"scalar_function({', '.join(f'x{at}' for at in spec.inputs)})"
    value = emit.written("y", store.parameter, OutputSpec(0, (), (store.parameter.dtype,), False))
    ending = [
        f"y = tl.broadcast({result}, block)[0]",
        "out0_offsets = tl.broadcast(out0_offsets, block)[0]",
        f"{'add_atomically' if spec.adds else 'write'}({place}, {value})",
    ]
    # Given an aligned pointer, Triton would hand each thread consecutive points even where it cannot vectorize.
    unspecialized = [name for name, each in visit.parameters.items() if each.by_value or spec.form.vector == 1]
    name = f"{function_name.strip('_')}_{'scatter' if store.lookups else 'gather' if len(loads) > 1 else 'copy'}"
    return name, emit.fill(
        "indexed/entry",
        name=name,
        form=spec.form,
        operands=list(visit.parameters),
        aligned="aligned" if "aligned" in spec.numbers else int(any(each.lookups for each in spec.accesses)),
        statements=[*visit.statements, *ending, *visit.assertions],
        asserts=bool(visit.assertions),
        unspecialized=[*unspecialized, *spec.numbers],
        parameters=[
            *(emit.declared(*pair) for pair in visit.parameters.items()),
            *(f"{name}: {emit.number_type(name, spec.form.index_bits)}" for name in spec.numbers),
        ],
        tensor_strides=[emit.strides_text(*pair) for pair in enumerate(spec.form.patterns)],
    )


@functools.lru_cache(maxsize=4096)
def build(function: JITFunction, spec: IndexedSpec) -> JITFunction:
    helpers = walks.walk_flat, walks.round_down, lookups.both, lookups.bounded
    visible = {each.__name__: each for each in (*helpers, lookups.assert_in_range, lookups.add_atomically)}
    kernel = emit.define(
        *render(function.__name__, spec), {**visible, "IN_ORDER": walks.IN_ORDER, "scalar_function": function}
    )
    kernel._ferrule_home = function.__module__
    return kernel
