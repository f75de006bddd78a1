"""The result of tracing: a tree of conditions with launches at its leaves."""

from collections.abc import Iterator
from dataclasses import dataclass

from ferrule.bundles.tracing.launch_records import Binary
from ferrule.bundles.tracing.refusal import Require
from ferrule.symbolic.expressions import FALSE, Node, Values, evaluate


@dataclass(frozen=True)
class Cases:
    """The block of the first condition that holds. The last always does."""

    cases: list[tuple[Node, "Block"]]


@dataclass(frozen=True)
class First:
    """The first block that does not refuse."""

    blocks: list["Block"]


@dataclass(frozen=True)
class Reserve:
    end: Node  # the workspace has at least this many bytes


@dataclass(frozen=True)
class BinaryLaunch:
    binary: Binary
    grid: tuple[Node, ...]
    words: tuple[Node, ...]


@dataclass(frozen=True)
class PathResult:
    value: Node


Statement = Require | Cases | First | Reserve | BinaryLaunch | PathResult
Block = list[Statement]


def is_refusal(statement: Statement) -> bool:
    return isinstance(statement, Require) and statement.condition is FALSE


def statements(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, Cases | First):
            for inner in statement.blocks if isinstance(statement, First) else (case[1] for case in statement.cases):
                yield from statements(inner)


def refusal_of(block: Block, example: Values) -> Require | None:
    """The requirement that refuses this call, or None. A binary that is still compiling refuses nothing."""
    for statement in block:
        refusal = None
        if isinstance(statement, Require) and not evaluate(statement.condition, example):
            refusal = statement
        elif isinstance(statement, BinaryLaunch):
            refusal = statement.binary.refusal
        elif isinstance(statement, Cases):
            refusal = refusal_of(next(inner for when, inner in statement.cases if evaluate(when, example)), example)
        elif isinstance(statement, First):
            refusals = [refusal_of(inner, example) for inner in statement.blocks]
            refusal = refusals[-1] if all(refusals) else None
        if refusal:
            return refusal
    return None
