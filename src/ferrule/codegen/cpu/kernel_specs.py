"""The specification of a Halide kernel. A kernel processes one 2-D tile, and is specialized on no size."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ferrule.triton_api.graphs import Graph

# The number of accumulators per row when vectorizing along it. It is the same on every machine, so the order of
# combining is too. Such a tile is at least this wide.
ROW_LANES = 32
# An input with the pattern (None, 1) is transposed in squares of this side, so neither side of its tile is shorter.
BLOCK = 8

# A counter is a buffer without memory: its value at each element is that element's offset.
Role = Literal["read", "write", "counter"]
# The stride along each tile axis: 0, 1, or None if it is known only at run time.
Pattern = tuple[int | None, int | None]


def named(stem: str, parts: Sequence[Any]) -> dict[str, Any]:
    return {f"{stem}{part}": value for part, value in enumerate(parts)}


class Port(NamedTuple):
    """One buffer argument, bound by name to an input or output of the graphs."""

    name: str
    itemsize: int
    role: Role
    pattern: Pattern
    alias: str = ""  # the output that this input aliases, element for element


class Combining(NamedTuple):
    """The parts of a state are named `state0`, `state1`, and so on."""

    map: Graph | None  # if None, states are read from the ports of those names
    identity: Graph
    combine: Graph  # takes `left0`, ... and `right0`, ...
    finalize: Graph | None  # if None, states are written to the ports `merged0`, ...
    is_scan: bool


class ScalarProgram(NamedTuple):
    """An operator, traced for fixed dtypes and constants. With `combining`, rows lie along the first axis."""

    elementwise: Graph | None  # may read the results of `finalize`, or a scan's state
    combining: Combining | None = None

    def graphs(self) -> list[Graph]:
        return [each for each in (self.elementwise, *(self.combining or ())) if isinstance(each, Graph)]

    def inputs(self) -> set[str]:
        """The names that the program reads, from ports or from its earlier stages."""
        names = {name for graph in self.graphs() for name in graph.input_names()}
        if self.combining and not self.combining.map:
            names.update(self.combining.identity.output_types())
        return names

    def outputs(self) -> tuple[list[str], list[str]]:
        """The names of the per-row outputs, and of the per-element outputs."""
        rows: dict[str, str] = {}
        if (combining := self.combining) and not combining.is_scan:
            states = list(combining.identity.output_types().values())
            rows = combining.finalize.output_types() if combining.finalize else named("merged", states)
        return list(rows), list(self.elementwise.output_types() if self.elementwise else ())


class Schedule(NamedTuple):
    vectors: int  # SIMD vectors per loop iteration; 0 means scalar
    autoscheduler: str = ""  # its name and flags
    estimates: tuple[int, int] = (1, 1)  # the tile size that an autoscheduler plans for


class KernelSpec(NamedTuple):
    program: ScalarProgram
    ports: tuple[Port, ...]
    vector_axis: int
    schedule: Schedule
