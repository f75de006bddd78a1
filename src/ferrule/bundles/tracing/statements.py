"""What tracing leaves: a tree of conditions with launches at its leaves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ferrule.bundles.tracing.expressions import FALSE, Node, Values, evaluate

if TYPE_CHECKING:
    from ferrule.bundles.tracing.binaries import Binary


@dataclass(frozen=True)
class Require:
    """Unless the condition holds, the block refuses the call."""

    condition: Node
    why: str = ""  # empty where a later alternative has the last word
    shown: Node | None = None  # an integer to name beside the reason
    is_limit: bool = False  # Python would have run such a call
    cause: BaseException | None = None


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
class Launch:
    binary: "Binary"
    grid: tuple[Node, ...]
    words: tuple[Node, ...]


@dataclass(frozen=True)
class Result:
    value: Node


Statement = Require | Cases | First | Reserve | Launch | Result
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
    """What stops this call, if anything. A binary that is still being compiled does not."""
    for statement in block:
        refusal = None
        if isinstance(statement, Require) and not evaluate(statement.condition, example):
            refusal = statement
        elif isinstance(statement, Launch):
            refusal = statement.binary.refusal
        elif isinstance(statement, Cases):
            refusal = refusal_of(next(inner for when, inner in statement.cases if evaluate(when, example)), example)
        elif isinstance(statement, First):
            refusals = [refusal_of(inner, example) for inner in statement.blocks]
            refusal = refusals[-1] if all(refusals) else None
        if refusal:
            return refusal
    return None
