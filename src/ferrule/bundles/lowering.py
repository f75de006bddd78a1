"""From a traced tree to a manifest's program: the statements that docs/reference/formats.md lists."""

import functools
import operator
from typing import Any

from ferrule.bundles.functions import Function, extents_of
from ferrule.bundles.parameters import Parameter
from ferrule.bundles.programs import Program, size_of
from ferrule.bundles.tracing.inputs import inputs_of
from ferrule.bundles.tracing.launch_records import Binary
from ferrule.bundles.tracing.refusal import Require
from ferrule.bundles.tracing.statements import (
    BinaryLaunch,
    Block,
    Cases,
    First,
    Reserve,
    Statement,
    is_refusal,
    statements,
)
from ferrule.errors import ExportError
from ferrule.symbolic.expressions import MULTIPROCESSORS, TRUE, WORKSPACE, Node, parts, word_of
from ferrule.symbolic.symbols import Symbol, node_of

# The runtime keeps a call on the stack.
MAX_LAUNCHES, MAX_WORDS, MAX_REGISTERS = 256, 8192, 16384


def _nodes(statement: Statement) -> list[Node]:
    if isinstance(statement, Require):
        return [statement.condition, *filter(None, [statement.shown])]
    if isinstance(statement, BinaryLaunch):
        return [*statement.grid, *statement.words]
    if isinstance(statement, Cases):
        return [condition for condition, _ in statement.cases]
    return [statement.end] if isinstance(statement, Reserve) else []


def measured(parameters: list[Parameter], blocks: list[Block]) -> list[Parameter]:
    """The parameters, with `is_measured` set on each tensor whose sizes or strides a program reads."""
    used: set[Node] = set()
    for node in (node for block in blocks for statement in statements(block) for node in _nodes(statement)):
        used.update(list(parts(node, used)))
    return [each._replace(is_measured=not used.isdisjoint(extents_of(each))) for each in parameters]


def limits(block: Block) -> list[str]:
    """Descriptions of the calls that Python would run and this program refuses."""
    refusals = (each.binary.refusal if isinstance(each, BinaryLaunch) else each for each in statements(block))
    return list(
        dict.fromkeys(each.why for each in refusals if isinstance(each, Require) and each.is_limit and each.why)
    )


class Lowering:
    """Collects the records of all the programs that it lowers."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self.images: dict[str, bytes] = {}
        self._numbers: dict[Binary, int] = {}

    def _record(self, binary: Binary) -> int:
        if binary not in self._numbers:
            record = binary.record()
            if record not in self.records:
                self.records.append(record)
            self._numbers[binary], self.images[record["binary"]] = self.records.index(record), binary.image
        return self._numbers[binary]

    def program(self, function: Function, parameters: list[Parameter], block: Block) -> Program:
        inputs = [WORKSPACE, MULTIPROCESSORS, *(node for each in parameters for node in inputs_of(each))]
        signs: Block = [
            Require(
                node_of(functools.reduce(operator.or_, map(Symbol, extents_of(each))) >= 0),
                f"{each.name} has a negative size or stride",
            )
            for each in parameters
            if each.is_measured
        ]
        program = self._block(signs + block, {node: number for number, node in enumerate(inputs)})
        size = size_of(program)
        if size.launches > MAX_LAUNCHES or size.words > MAX_WORDS:
            raise ExportError(
                f"{function.name} cannot be exported: one call may make {size.launches} launches with {size.words} "
                f"arguments, past the limits of {MAX_LAUNCHES} and {MAX_WORDS}. Export it in parts."
            )
        return program

    def _block(self, block: Block, outer: dict[Node, int]) -> Program:
        registers, program = dict(outer), Program()

        def register(node: Node) -> int:
            for part in list(parts(node, registers)):
                if len(registers) >= MAX_REGISTERS:
                    raise ExportError(f"One call would take over {MAX_REGISTERS} operations to plan. Prune the store.")
                operands = [word_of(part.value)] if part.is_constant else [registers[each] for each in part.operands]
                program.append([part.operation, registers.setdefault(part, len(registers)), *operands])
            return registers[node]

        for statement in block:
            if isinstance(statement, BinaryLaunch) and statement.binary.refusal:
                statement = statement.binary.refusal
            if isinstance(statement, Require) and statement.condition is not TRUE:
                shown = None if statement.shown is None else register(statement.shown)
                program.append(["require", register(statement.condition), statement.why.rstrip("."), shown])
            elif isinstance(statement, Cases):
                conditions = [register(condition) for condition, _ in statement.cases]
                blocks = [self._block(inner, registers) for _, inner in statement.cases]
                program.append(["cases", *map(list, zip(conditions, blocks, strict=True))])
            elif isinstance(statement, First):
                program.append(["first", *(self._block(inner, registers) for inner in statement.blocks)])
            elif isinstance(statement, Reserve):
                program.append(["reserve", register(statement.end)])
            elif isinstance(statement, BinaryLaunch):
                grid, words = list(map(register, statement.grid)), list(map(register, statement.words))
                program.append(["launch", self._record(statement.binary), grid, words])
            if is_refusal(statement):
                break
        return program
