"""A manifest's program: blocks of statements on numbered registers. docs/reference/formats.md lists the statements."""

from collections import Counter
from typing import Any, NamedTuple

from ferrule.symbolic.expressions import OPERATIONS

Program = list[list[Any]]


class Size(NamedTuple):
    launches: int = 0
    words: int = 0


def blocks_of(statement: list[Any]) -> list[Program]:
    kind, *fields = statement
    return fields if kind == "first" else [block for _, block in fields] if kind == "cases" else []


def size_of(program: Program) -> Size:
    """The most launches and parameter words that one call can need."""
    total = Size()
    for statement in program:
        sizes = [
            Size(1, len(statement[3])) if statement[0] == "launch" else Size(),
            *map(size_of, blocks_of(statement)),
        ]
        total = Size(*(so_far + max(more) for so_far, *more in zip(total, *sizes, strict=True)))
    return total


def operands_of(statement: list[Any]) -> list[int]:
    """The registers that a statement reads directly, outside its inner blocks."""
    kind, *fields = statement
    if kind == "launch":
        return [*fields[1], *fields[2]]
    if kind == "cases":
        return [condition for condition, _ in fields]
    special = {"constant": [], "first": [], "require": fields[::2], "reserve": fields}
    return [each for each in special.get(kind, fields[1:]) if each is not None]


def _inner_reads(statement: list[Any]) -> set[int]:
    inner = (each for block in blocks_of(statement) for each in block)
    return {register for each in inner for register in (*operands_of(each), *_inner_reads(each))}


def read_once(program: Program) -> set[int]:
    """The registers that just one statement of a block reads, and no later inner block. Earlier ones reuse numbers."""
    reads = Counter(each for statement in program for each in operands_of(statement))
    inner, found = set[int](), set[int]()
    for statement in reversed(program):
        inner |= _inner_reads(statement)
        found |= {statement[1]} - inner if statement[0] in OPERATIONS and reads[statement[1]] == 1 else set()
    return found
