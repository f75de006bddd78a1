"""What fixes a kernel's machine code. A kernel works on one tile of two axes, and no size is part of it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ferrule.triton_api.graphs import Graph

# How many running states a row has when vectors lie along it. It is the same on every machine, and so is the order of
# combining. Such a tile is at least as wide.
ROW_LANES = 32
# An input with the pattern (None, 1) is transposed in squares of this side, so neither side of its tile is shorter.
BLOCK = 8

# A counter has no memory: its value at a place is that place's offset.
Role = Literal["read", "write", "counter"]
# Along each axis of the tile the stride is 0, 1 or, as None, known at run time.
Pattern = tuple[int | None, int | None]


def named(stem: str, parts: Sequence[Any]) -> dict[str, Any]:
    return {f"{stem}{part}": value for part, value in enumerate(parts)}


class Port(NamedTuple):
    """One buffer. It is the input or output of the graphs that has its name."""

    name: str
    itemsize: int
    role: Role
    pattern: Pattern
    alias: str = ""  # the output that an input is, element for element


class Combining(NamedTuple):
    """The parts of a state are named `state0`, `state1`, and so on."""

    map: Graph | None  # None reads states from the ports of those names
    identity: Graph
    combine: Graph  # of `left0`, ... and `right0`, ...
    finalize: Graph | None  # None writes states to the ports `merged0`, ...
    is_scan: bool


class Program(NamedTuple):
    """An operator for some dtypes and constants. With `combining`, rows lie along the first axis."""

    elementwise: Graph | None  # may read what `finalize` gives, or the state of a scan
    combining: Combining | None = None

    def graphs(self) -> list[Graph]:
        return [each for each in (self.elementwise, *(self.combining or ())) if isinstance(each, Graph)]

    def inputs(self) -> set[str]:
        """The names that it reads from ports, or from its own earlier stages."""
        names = {name for graph in self.graphs() for name in graph.input_names()}
        if self.combining and not self.combining.map:
            names.update(self.combining.identity.output_types())
        return names

    def outputs(self) -> tuple[list[str], list[str]]:
        """The names that it gives for each row, and for each element."""
        rows: dict[str, str] = {}
        if (combining := self.combining) and not combining.is_scan:
            states = list(combining.identity.output_types().values())
            rows = combining.finalize.output_types() if combining.finalize else named("merged", states)
        return list(rows), list(self.elementwise.output_types() if self.elementwise else ())


class Schedule(NamedTuple):
    vectors: int  # how many of the machine's vectors a step takes. With 0 it takes one element
    autoscheduler: str = ""  # its name and flags
    estimates: tuple[int, int] = (1, 1)  # the size of tile that an autoscheduler plans for


class Kernel(NamedTuple):
    program: Program
    ports: tuple[Port, ...]
    vector_axis: int
    schedule: Schedule
