"""A manifest's program: blocks of statements on numbered registers. docs/bundles.md lists the statements."""

from typing import Any, NamedTuple

Program = list[list[Any]]


class Size(NamedTuple):
    launches: int = 0
    words: int = 0


def blocks_of(statement: list[Any]) -> list[Program]:
    kind, *fields = statement
    return fields if kind == "first" else [block for _, block in fields] if kind == "cases" else []


def size_of(program: Program) -> Size:
    """At most, for one call."""
    total = Size()
    for statement in program:
        sizes = [
            Size(1, len(statement[3])) if statement[0] == "launch" else Size(),
            *map(size_of, blocks_of(statement)),
        ]
        total = Size(*(so_far + max(more) for so_far, *more in zip(total, *sizes, strict=True)))
    return total


def operands_of(statement: list[Any]) -> list[int]:
    """The registers that it reads itself, and not within its blocks."""
    kind, *fields = statement
    if kind == "launch":
        return [*fields[1], *fields[2]]
    if kind == "cases":
        return [condition for condition, _ in fields]
    special = {"constant": [], "first": [], "require": fields[::2], "reserve": fields}
    return [each for each in special.get(kind, fields[1:]) if each is not None]
