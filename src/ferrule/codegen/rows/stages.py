"""The scalar functions of a reduction or scan, and the schema that follows from their parameters."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ferrule.codegen import inspection
from ferrule.codegen.schema import (
    MAX_OPERANDS,
    Input,
    Limits,
    Output,
    Promotion,
    Schema,
    declared_input,
    declared_output,
    output_count,
)
from ferrule.errors import SettingError
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING

# Parameters that the kernel supplies.
INDEX, COUNT = "index", "count"
# The options that every call takes after the inputs.
REDUCTION_OPTIONS = {"dim": None, "keepdim": False, "dtype": None}
SCAN_OPTIONS = {"dim": MISSING, "reverse": False, "dtype": None}
OPTION_COUNT = 3

_T = TypeVar("_T")


@dataclass(frozen=True)
class Stage:
    function: JITFunction
    named: tuple[str, ...]  # the parameters after those that receive the previous stage's values
    returned: int


@dataclass(frozen=True)
class Stages:
    """An operator's functions. In a scan, `then` holds the user's `finalize`, since that sees every element."""

    is_scan: bool
    combine: JITFunction
    identity: tuple[bool | int | float, ...]
    map: Stage | None
    finalize: Stage | None
    then: Stage | None
    schema: Schema
    full_outputs: int  # the number of leading outputs that have the inputs' shape

    @property
    def functions(self) -> list[JITFunction]:
        return [self.combine, *(stage.function for stage in (self.map, self.finalize, self.then) if stage)]

    @property
    def vector_map(self) -> JITFunction | None:
        return self.map and getattr(self.map.function, "_ferrule_vector_map", None)

    @property
    def row_map(self) -> JITFunction | None:
        return self.map and getattr(self.map.function, "_ferrule_row_map", None)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.schema.inputs[:-OPTION_COUNT]

    def without_options(self, values: Sequence[_T]) -> tuple[_T, ...]:
        """Drops the options from a sequence that has one value for each input, option and output."""
        return (*values[: len(self.inputs)], *values[len(self.schema.inputs) :])

    @property
    def uses_index(self) -> bool:
        return any(INDEX in stage.named for stage in (self.map, self.then) if stage)


def vector_map_of(map: JITFunction) -> Callable[[JITFunction], JITFunction]:
    """Declares a quicker way to map a vector's elements and combine them, such as two passes in place of an online one.

    The function takes the map's arguments, with tensors as [rows, vectors, lanes], and gives a state for each vector.
    """

    def declare(function: JITFunction) -> JITFunction:
        map._ferrule_vector_map = function
        return function

    return declare


def row_map_of(map: JITFunction) -> Callable[[JITFunction], JITFunction]:
    """Declares a quicker way to reduce whole rows that are held in registers, for a map of one tensor.

    The function takes the rows as a tuple of [rows, vectors, lanes] chunks, a mask of each chunk's vectors, and the
    row length. It gives each row's state, as [rows, 1].
    """

    def declare(function: JITFunction) -> JITFunction:
        map._ferrule_row_map = function
        return function

    return declare


def _identity(identity: Any, combine: JITFunction) -> tuple[bool | int | float, ...]:
    values = tuple(identity) if isinstance(identity, tuple | list) else (identity,)
    if not values or any(type(value) not in (bool, int, float) for value in values):
        raise ValueError(
            f"identity must be a number, or a tuple with one for each part of the state, not {identity!r}."
        )
    if len(combine.params) != 2 * len(values):
        raise ValueError(
            f"identity gives the state {len(values)} part(s), so the function must take {2 * len(values)} parameters "
            f"(one state, then the other), not {len(combine.params)}."
        )
    output_count(combine, {"identity": len(values)})
    return values


def _stage(option: str, function: JITFunction | None, leading: int, returned: int | None = None) -> Stage | None:
    if function is None:
        return None
    if len(function.params) < leading:
        raise ValueError(f"{option} must first take the {leading} value(s) of the step before it.")
    try:
        count = output_count(function, {} if returned is None else {"identity": returned})
    except ValueError as error:
        raise ValueError(f"in {option}, {error}") from None
    return Stage(function, tuple(function.arg_names[leading:]), count)


def _declared(stage: Stage, tensors: bool) -> list[Input]:
    declarations = stage.function.signature.parameters
    return [
        declared_input(parameter, declarations[parameter.name], None if tensors else False, None)
        for parameter in stage.function.params
        if parameter.name in stage.named and parameter.name not in (INDEX, COUNT)
    ]


def _inputs(first: list[Input], finalize: Stage | None, then: Stage | None, options: dict[str, Any]) -> list[Input]:
    """A name that several functions take is one input, which the first of them declares."""
    found = {each.name: each for each in first}
    if finalize and INDEX in finalize.named:
        raise ValueError(f"finalize sees whole rows, so it cannot take {INDEX!r}.")
    for each in _declared(finalize, tensors=False) if finalize else ():
        if (role := found.setdefault(each.name, each).role) == "tensor":
            raise ValueError(f"finalize sees whole rows, so it cannot take the tensor {each.name!r}.")
        if role == "any":
            found[each.name] = Input(each.name, "number", None, found[each.name].default)
    for each in _declared(then, tensors=True) if then else ():
        found.setdefault(each.name, each)
    if taken := [name for name in found if name in options or name == "out"]:
        raise ValueError(f"{taken[0]!r} is an option of every call, so give the parameter another name.")
    if not any(each.role in ("any", "tensor") for each in found.values()):
        raise ValueError("it needs an input that can be a tensor.")
    return list(found.values())


def _outputs(methods: Any, inputs: Sequence[Input], counts: Sequence[int], indexed: bool) -> tuple[Output, ...]:
    if methods is None:
        if indexed:
            raise ValueError(f"it takes {INDEX!r}, so give promotion_methods: (0, 'ALWAYS_LONG') for an index.")
        deciding = tuple(position for position, each in enumerate(inputs) if each.role in ("any", "tensor"))
        return tuple(Output(index, deciding, Promotion.DEFAULT, assumed=True) for index in range(counts[0]))
    if not isinstance(methods, list | tuple) or len(methods) not in counts:
        wanted = " or ".join(map(str, counts))
        raise ValueError(f"promotion_methods must be a list of {wanted}, one for each output, not {methods!r}.")
    return tuple(declared_output(index, method, inputs) for index, method in enumerate(methods))


def _stages(
    name: str, is_scan: bool, combine: JITFunction, identity: Any, methods: Any, given: Sequence[Any]
) -> Stages:
    values = _identity(identity, combine)
    parts = len(values)
    mapping, finalize = _stage("map", given[0], 0, parts), _stage("finalize", given[1], parts)
    reduced = finalize.returned if finalize else parts
    then = _stage("finalize" if is_scan else "then", given[2], reduced)
    for function in filter(None, (combine, *given)):
        inspection.require_elementwise(function)

    plain = [Input(each, "tensor", None, MISSING) for each in (["x"] if parts == 1 else combine.arg_names[:parts])]
    options = SCAN_OPTIONS if is_scan else REDUCTION_OPTIONS
    inputs = _inputs(_declared(mapping, tensors=True) if mapping else plain, finalize, then, options)
    full = then.returned if then else parts * is_scan
    counts = [full, full + reduced] if then and not is_scan else [full or reduced]
    outputs = _outputs(methods, inputs, counts, bool(mapping and INDEX in mapping.named))
    if len(inputs) + len(outputs) > MAX_OPERANDS:
        raise ValueError(f"it has {len(inputs) + len(outputs)} inputs and outputs, and the limit is {MAX_OPERANDS}.")
    inputs += [Input(option, "constant", None, default) for option, default in options.items()]
    schema = Schema(name, tuple(inputs), outputs, len(outputs), Limits())
    return Stages(is_scan, combine, values, mapping, finalize, then, schema, full)


def make_stages(
    name: str | None, is_scan: bool, combine: Any, identity: Any, promotion_methods: Any, **functions: Any
) -> Stages:
    """`functions` has `map`, `finalize` and `then`, as the user named them."""
    found = {}
    for option, value in {"the combine function": combine, **functions}.items():
        found[option] = inspection.scalar_function(value)
        if found[option] is None and (value is not None or value is combine):
            what = f"the plain function {value.__name__}" if inspect.isfunction(value) else repr(value)
            raise SettingError(
                f"ferrule.{'scan' if is_scan else 'reduction'}: {option} needs @triton.jit, but is {what}."
            )
    combine, mapping, finalize = found["the combine function"], found["map"], found["finalize"]
    name = combine.__name__ if name is None else name
    if not isinstance(name, str) or not name:
        raise SettingError(f"{combine.__name__}: name must be a string, not {name!r}.")
    given = (mapping, None, finalize) if is_scan else (mapping, finalize, found["then"])
    try:
        return _stages(name, is_scan, combine, identity, promotion_methods, given)
    except ValueError as error:
        raise SettingError(f"{name}: {error}") from None
