"""Generates a kernel's entry point, which declares the parameters and their types and then calls `walks`."""

import functools
import linecache
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl

from ferrule.codegen import costs, elements, walks
from ferrule.codegen.dtypes import FP8, saturates, short_name, triton_name
from ferrule.codegen.inspection import with_callees
from ferrule.codegen.promotion import Conversion
from ferrule.codegen.tiles import Tile
from ferrule.codegen.traversal import EXTENTS, Pattern, PointwiseForm
from ferrule.kernel.decorators import jit
from ferrule.math import cast
from ferrule.triton_api import JITCallable, JITFunction
from ferrule.triton_api.code import digest_of

if TYPE_CHECKING:
    import jinja2

_MODULE = "ferrule.generated"


class Parameter(NamedTuple):
    """How an operand reaches the kernel."""

    dtype: torch.dtype | None  # None for a constant
    by_value: bool = False
    negated: bool = False


class OutputSpec(NamedTuple):
    pick: int  # the output's index among the function's return values
    conversions: tuple[Conversion, ...]  # of each input
    rounding: Conversion  # ends with the dtype of the output
    refuses_floats: bool
    rewritten: tuple[str, ...] = ()  # the functions' digests, if `booleans.as_called` must rewrite them


class PointwiseSpec(NamedTuple):
    """The kernel's specification. With the scalar function, it determines the generated code."""

    parameters: tuple[Parameter, ...]  # the inputs, then the outputs
    returned: int
    results: tuple[OutputSpec, ...]
    form: PointwiseForm
    numbers: tuple[str, ...]
    indexed: bool = False  # whether the form's last pattern is that of the element's index


def tile_names(form: PointwiseForm) -> tuple[str, ...]:
    return ("WIDTH", "HEIGHT") if form.tiled else ("TILE",)


@functools.cache
def _template(name: str) -> "jinja2.Template":
    import jinja2

    text = (Path(__file__).parent / f"{name}.py.jinja").read_text()
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(text)


def fill(template: str, /, **values: Any) -> str:
    """`template` is a path from this package, without `.py.jinja`."""
    return _template(template).render(**values)


def converted(expression: str, conversion: Conversion) -> str:
    for dtype in conversion:
        if dtype in FP8:
            expression = f"round_to_fp8({expression}, {short_name(dtype)!r}, SATURATE={saturates(dtype)})"
        else:
            expression = f"cast({expression}, {triton_name(dtype)})"
    return expression


def storage_options(parameter: Parameter) -> str:
    fp8 = f", FP8={short_name(parameter.dtype)!r}" if parameter.dtype and parameter.dtype in FP8 else ""
    return fp8 + ", NEGATED=True" * parameter.negated


def written(value: str, parameter: Parameter, result: OutputSpec) -> str:
    """The text of the arguments of `write`, from the value on."""
    *before, stored = result.rounding
    value = f"not_a_float({value})" if result.refuses_floats else value
    value = converted(value, (*before, torch.float32 if stored in FP8 else stored))
    return value + storage_options(parameter) + (f", SATURATE={saturates(stored)}" if stored in FP8 else "")


def tuple_text(items: Iterable[object]) -> str:
    listed = list(map(str, items))
    return f"({', '.join(listed)}{',' * (len(listed) == 1)})"


def strides_text(tensor: int, pattern: Pattern) -> str:
    if pattern is None:
        return "(IN_ORDER,)"
    return tuple_text(f"stride{tensor}_{axis}" if known is None else known for axis, known in enumerate(pattern))


def number_type(name: str, index_bits: int) -> str:
    return "tl.int32" if name == "aligned" else f"tl.{'u' * name.startswith(('multiplier', 'shift'))}int{index_bits}"


def operand_names(operands: int, outputs: int) -> list[str]:
    return [*(f"in{index}" for index in range(operands - outputs)), *(f"out{index}" for index in range(outputs))]


def declared(name: str, parameter: Parameter) -> str:
    if parameter.dtype is None:
        return f"{name}: tl.constexpr"
    return f"{name}: {triton_name(parameter.dtype)}" if parameter.by_value else name


def render_visit(
    kernel: str,
    parameters: tuple[Parameter, ...],
    returned: int,
    results: tuple[OutputSpec, ...],
    indexed: bool = False,
) -> str:
    """The text of `{kernel}_visit`, which reads a block of each input, calls the scalar function and writes."""
    count = len(parameters) - len(results)
    names = operand_names(len(parameters), len(results))
    reads = {}
    offsets: dict[str, str] = {}
    for name, parameter in zip(names, parameters, strict=True):
        if parameter.dtype is not None and not parameter.by_value:
            offsets[name] = f"{name}, offsets[{len(offsets)}], mask"
    for index, (name, parameter) in enumerate(zip(names[:count], parameters, strict=False)):
        if name in offsets:
            reads[f"x{index}"] = f"read({offsets[name]}, offsets[{len(offsets) - 1}]{storage_options(parameter)})"
    inputs = [f"x{index}" if name in offsets else name for index, name in enumerate(names[:count])]
    position = [f"offsets[{len(offsets)}]"] * indexed

    # Outputs that differ in compute type each get a call. The compiler removes the unused results.
    evaluations = list(dict.fromkeys(result.conversions for result in results))
    writes = []
    for name, parameter, result in zip(names[count:], parameters[count:], results, strict=True):
        value = f"y{evaluations.index(result.conversions)}" + f"[{result.pick}]" * (returned > 1)
        writes.append(f"write({offsets[name]}, {written(value, parameter, result)})")
    return fill(
        "visit",
        name=kernel,
        returned=returned,
        visit_parameters=[
            name if each.dtype else declared(name, each) for name, each in zip(names, parameters, strict=True)
        ],
        reads=reads.items(),
        evaluations=[[*map(converted, inputs, conversions), *position] for conversions in evaluations],
        writes=writes,
    )


def render(function_name: str, spec: PointwiseSpec) -> tuple[str, str]:
    """The kernel's name and text."""
    parameters, returned, results, form, numbers, indexed = spec
    names = operand_names(len(parameters), len(results))
    stem = function_name if function_name.isascii() and function_name != "walk" else "pointwise"
    name = f"{stem}_{'tiled' if form.tiled else 'flat'}"
    return name, fill(
        "pointwise",
        name=name,
        form=form,
        operands=names,
        visit=render_visit(name, parameters, returned, results, indexed),
        unspecialized=[*(name for name, each in zip(names, parameters, strict=True) if each.by_value), *numbers],
        parameters=[
            *map(declared, names, parameters),
            *(f"{name}: {number_type(name, form.index_bits)}" for name in numbers),
            *(f"{name}: tl.constexpr" for name in tile_names(form)),
        ],
        tensor_strides=[strides_text(*pair) for pair in enumerate(form.patterns)],
        divided_axes=range(2 * form.tiled, form.rank - 1),
        extents=[*(name for name in numbers if name in EXTENTS), *tile_names(form)],
    )


def define(name: str, text: str, visible: dict[str, Any]) -> JITFunction:
    """Executes generated source, which may use the names in `visible` and the load and store helpers."""
    label = f"<ferrule {name} {digest_of(text)[:12]}>"
    linecache.cache[label] = len(text), None, text.splitlines(keepends=True), label  # Triton reads source from here
    helpers = [cast, elements.read, elements.write, elements.round_to_fp8, elements.count_of, elements.not_a_float]
    helpers.append(elements.repeat_each)
    scope: dict[str, Any] = {helper.__name__: helper for helper in helpers}
    scope |= {"triton": triton, "tl": tl, "ferrule": SimpleNamespace(jit=jit), "__name__": _MODULE, **visible}
    exec(compile(text, label, "exec"), scope)
    return scope[name]


def build(function: JITFunction, spec: PointwiseSpec) -> JITFunction:
    visible = {"walk_flat": walks.walk_flat, "walk_tiled": walks.walk_tiled, "IN_ORDER": walks.IN_ORDER}
    kernel = define(*render(function.__name__, spec), {**visible, "scalar_function": function})
    kernel.launch_metadata = costs.declaration(function)
    kernel._ferrule_home = function.__module__
    kernel._ferrule_combinable = not spec.form.loops  # a loop steps by the length of its own grid
    return kernel


def with_callees_text(kernel: JITFunction, first: Sequence[JITFunction]) -> list[str]:
    """The source of every function that a kernel calls, down to `ferrule.math` and Triton's own."""
    called = [each for each in with_callees(kernel, JITCallable) if each.__module__ != _MODULE]
    return [each.src for each in sorted(called, key=lambda each: all(each is not other for other in first))]


def listing(function: JITFunction, spec: PointwiseSpec, tile: Tile) -> str:
    name, text = render(function.__name__, spec)
    sides = ", ".join(f"{key}={side}" for key, side in zip(tile_names(spec.form), tile.sides, strict=True))
    heading = f"# {name} runs with {sides} and num_warps={tile.num_warps}. scalar_function is {function.__name__}.\n"
    return "\n\n".join([heading + text, *with_callees_text(build(function, spec), [function])])
