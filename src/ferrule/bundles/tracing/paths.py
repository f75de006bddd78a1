"""Follows a function down every branch that its symbols allow, by running it once for each."""

import contextlib
import math
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch

from ferrule.bundles.tracing.reachability import Sampler
from ferrule.bundles.tracing.refusal import Require
from ferrule.bundles.tracing.statements import Block, Cases, First, PathResult, Reserve, Statement, is_refusal
from ferrule.errors import FerruleError
from ferrule.symbolic import expressions, trace
from ferrule.symbolic.expressions import FALSE, TRUE, WORKSPACE, Node, Values, apply, constant, evaluate, negation
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.symbolic.symbols import Symbol, node_of, value_of
from ferrule.symbolic.trace import Inexpressible, Trace, package_of

MAX_PATHS = 4096
MAX_DEPTH = 100
_MOST_LISTED = 8
_LONGEST_REASON = 600
# A power of two is compiled in up to this many times the largest that an example has.
_HEADROOM = 8
WORKSPACE_ALIGNMENT = 256


class _Refused(BaseException):
    """The path has ended in a refusal, which is recorded."""


class _TooLarge(BaseException):
    pass


class _Decision(NamedTuple):
    subject: Node
    options: list[tuple[Node, Any]]  # mutually exclusive conditions, each with the subject's value
    otherwise: Require | None  # None if they cover every case
    taken: int = 0


@dataclass
class Exploration:
    """The state that all paths of one function share."""

    examples: list[Values]
    tracer: Any  # only carried here, for `interception` to find
    intercept: Callable[..., Any]  # traces a call of an operator
    launches: bool = True  # if False, only find the tensors that the function allocates and returns
    calls: list[Any] = field(default_factory=list)  # if not `launches`, its calls of kernels and operators
    paths: int = 0
    sampler: Sampler = field(init=False)

    def __post_init__(self) -> None:
        self.sampler = Sampler(self.examples)


class Path(Trace):
    """One run. With a `guide` example, it takes only that example's branches, and requires them."""

    def __init__(self, exploration: Exploration, conditions: list[Node], guide: Values | None = None) -> None:
        super().__init__()
        self.exploration, self.conditions, self.guide = exploration, dict.fromkeys(conditions), guide
        self.workspace_end = constant(0)
        self.allocated: list[Any] = []
        self.homes: dict[int, Any] = {}  # the addresses of the allocations that the caller supplies
        self.depth = 0
        self._script: list[_Decision] = []
        self._decisions: list[_Decision] = []
        self._between: list[Block] = [[]]  # before, between and after the decisions that are not scripted

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier run has already recorded this part of the path."""
        return len(self._decisions) < len(self._script)

    def record(self, statement: Statement) -> None:
        if self.conversions:
            raise self.conversions[0][2]
        if not self.is_replaying:
            self._between[-1].append(statement)

    def note(self, *call: Any) -> None:
        if not self.exploration.launches:
            self.exploration.calls.append(call)

    def allocate(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        """A new tensor. It lies in the workspace, unless the function returns it."""
        if (address := self.homes.get(len(self.allocated))) is None:
            start = value_of(self.workspace_end)
            blocks = (math.prod(shape) * dtype.itemsize + WORKSPACE_ALIGNMENT - 1) // WORKSPACE_ALIGNMENT
            address, self.workspace_end = Symbol(WORKSPACE) + start, node_of(start + blocks * WORKSPACE_ALIGNMENT)
            self.record(Reserve(self.workspace_end))
        tensor = SymbolicTensor(address, shape, strides, dtype)
        tensor.origin = self.origin
        self.allocated.append(tensor)
        return tensor

    def fill(self, tensor: Any, value: Any) -> Any:
        from ferrule.ops.copies import filled

        return filled(tensor, value, out=tensor)

    def copy(self, tensor: Any, source: Any) -> Any:
        from ferrule.ops.copies import copy_

        return copy_(tensor, source)

    def intercept(self, table: Any, *call: Any) -> Any:
        return self.exploration.intercept(table, *call)

    def examples(self) -> list[Values]:
        """The examples that meet this path's conditions."""
        return [each for each in self.exploration.examples if all(evaluate(c, each) for c in self.conditions)]

    def _equalities(self) -> Values:
        known: Values = dict.fromkeys(self.conditions, True)
        for each in self.conditions:
            if each.operation in ("equal", "real_equal") and each.operands[1].is_constant:
                node, value = each.operands[0], each.operands[1].value
                if value or node.kind is not float:  # 0.0 equals -0.0, but is another number
                    known[node] = node.kind(value)
        return known

    def known(self, node: Node) -> Any:
        """The node's value if the branches so far fix it, and otherwise None."""
        return node.value if node.is_constant else evaluate(node, self._equalities())

    def is_possible(self, condition: Node) -> bool:
        known = self.known(condition)
        return self.exploration.sampler.is_possible(condition, self.conditions) if known is None else bool(known)

    def require(self, condition: Node, why: str = "", shown: Node | None = None, *, is_limit: bool = False) -> None:
        known = self.known(condition)
        if not known:
            self.record(Require(condition if known is None else FALSE, why, shown, is_limit))
            if known is not None:
                raise _Refused
            self.conditions[condition] = None

    def _decide(self, subject: Node, make: Callable[[], _Decision]) -> Any:
        if self.is_replaying:
            decision = self._script[len(self._decisions)]
            if decision.subject is not subject:
                raise Inexpressible("it takes other branches when it is run again, as it would with a cache")
        else:
            decision = make()
            if not decision.options:
                self.record(decision.otherwise or Require(FALSE))
                raise _Refused
            self._between.append([])
        self._decisions.append(decision)
        if self.depth + sum(len(each.options) > 1 for each in self._decisions) > MAX_DEPTH:
            raise _TooLarge(f"it branches on its arguments more than {MAX_DEPTH} times in a row, as a loop would")
        condition, value = decision.options[decision.taken]
        self.conditions[condition] = None
        return value

    def holds(self, condition: Node) -> bool:
        if (known := self.known(condition)) is not None:
            return bool(known)

        def make() -> _Decision:
            both = (condition, True), (negation(condition), False)
            if self.guide is not None:
                return _Decision(condition, [each for each in both if evaluate(each[0], self.guide)], Require(FALSE))
            options = [each for each in both if self.is_possible(each[0])]
            why = f"no variant was exported for this outcome of {condition.text()}"
            return _Decision(condition, options, None if len(options) == 2 else Require(FALSE, why))

        return bool(self._decide(condition, make))

    def _seen(self, node: Node) -> list[Any]:
        """The node's values in the examples that agree with the constants so far or, if none does, in all."""
        fixed = {each: value for each, value in self._equalities().items() if each not in self.conditions}
        examples = self.exploration.examples
        agreeing = [each for each in examples if all(evaluate(k, each) == v for k, v in fixed.items())]
        return list(dict.fromkeys(v for each in agreeing or examples if (v := evaluate(node, each)) is not None))

    def listed(self, node: Node) -> list[Any] | None:
        """The values to compile for, if there is a short list of them."""
        if self.guide is not None:
            return [value for value in [evaluate(node, self.guide)] if value is not None]
        values = self.exploration.sampler.values(node, self.conditions)
        if values is None or len(values) <= _MOST_LISTED:
            return None if values is None else sorted(values)
        if all(value > 0 and value.bit_count() == 1 for value in values):
            most = _HEADROOM * max([1, *(evaluate(node, each) or 0 for each in self.exploration.examples)])
            return sorted(value for value in values if value <= most)
        return None

    def pin(self, node: Node, name: str, *, as_in_examples: bool = False) -> Any:
        """A value for the node, with a path for each. Without a short list, the examples' values are used."""
        if (known := self.known(node)) is not None:
            return node.kind(known)
        if node.kind is bool and node.operands and not as_in_examples:
            return self.holds(node)

        def make() -> _Decision:
            values = None if (as_in_examples or not node.operands) and self.guide is None else self.listed(node)
            values = self._seen(node) if values is None else values
            equal = "real_equal" if node.kind is float else "equal"
            options = [(apply(equal, node, constant(node.kind(value))), node.kind(value)) for value in values]
            options = [each for each in options if self.guide is not None or self.is_possible(each[0])]
            is_whole = not self.is_possible(_none_of([condition for condition, _ in options]))
            why = f"{name} is compiled in, and this branch has it only as {', '.join(str(v) for _, v in options)}"
            why = why if options else f"{name} is compiled in, and this branch has none of its values"
            shown = None if node.kind is float else node
            return _Decision(
                node, options, Require(FALSE, why if self.guide is None else "", shown, bool(options) and not is_whole)
            )

        return self._decide(node, make)

    def typical(self, node: Node) -> Any:
        return evaluate(node, self.guide or self.exploration.examples[0])

    def branch(self, work: Callable[[], object], guide: Values | None = None) -> Block:
        """Explores work that does not affect the code after it, so that their branches add up and do not multiply."""
        start = Path(self.exploration, list(self.conditions), self.guide if guide is None else guide)
        start.workspace_end, start.depth = self.workspace_end, self.depth + len(self._decisions) // 4 + 1
        start.origin = self.origin
        return start.explore(work)

    def aside(self, work: Callable[[], object]) -> None:
        """Traces work with `branch`, and appends its statements to this path."""
        if self.exploration.launches and not self.is_replaying:
            self.first_of([self.branch(work)])

    def first_of(self, blocks: list[Block]) -> None:
        """Appends alternatives, of which a call takes the first that does not refuse it."""
        for statement in blocks[0] if len(blocks) == 1 else [First(blocks)]:
            self.record(statement)

    def merged(self, work: Callable[[], Node], default: Node) -> Node:
        """The result of every path through `work`, as one expression. One that refuses gives the default."""

        def fold(block: Block) -> Node:
            value = default
            for statement in reversed(block):
                if isinstance(statement, PathResult):
                    value = statement.value
                elif isinstance(statement, Require):
                    value = apply("select", statement.condition, value, default)
                elif isinstance(statement, Cases):
                    for condition, inner in reversed(statement.cases):
                        value = apply("select", condition, fold(inner), value)
            return value

        with self.unguided():
            return expressions.without_division_by_zero(fold(self.branch(lambda: current().record(PathResult(work())))))

    @contextlib.contextmanager
    def unguided(self) -> Iterator[None]:
        """Ignores the guide, for branches that need no more binaries and so may all be taken."""
        guide, self.guide = self.guide, None
        try:
            yield
        finally:
            self.guide = guide

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self.exploration.paths += 1
        if self.exploration.paths > MAX_PATHS:
            raise _TooLarge(f"its arguments lead down more than {MAX_PATHS} paths. Assert what rules some out")
        try:
            try:
                with self.activated():
                    yield
            finally:
                if self.conversions:
                    raise self.conversions[0][2]
        except _Refused:
            pass
        except Inexpressible as error:
            self._between[-1].append(Require(FALSE, f"C++ cannot follow it: {error}", is_limit=True))
        except Exception as error:
            self._between[-1].append(Require(FALSE, _raised(error), cause=error))

    def explore(self, work: Callable[[], object], script: list[_Decision] | None = None) -> Block:
        """Explores every path through `work`. Each run starts from a copy of this path."""
        run = Path(self.exploration, list(self.conditions), self.guide)
        run.workspace_end, run.depth, run._script = self.workspace_end, self.depth, script or []
        run.origin = self.origin or object()
        with run._running():
            work()
            if run.made_text:
                raise run.made_text
        block = run._between.pop()
        for position in reversed(range(len(run._script), len(run._decisions))):
            decision = run._decisions[position]
            others = (decision._replace(taken=taken) for taken in range(1, len(decision.options)))
            blocks = [block, *(self.explore(work, [*run._decisions[:position], other]) for other in others)]
            block = run._between.pop() + _joined(decision, blocks)
        return block


def _none_of(conditions: list[Node]) -> Node:
    result = TRUE
    for condition in conditions:
        result = apply("bit_and", result, negation(condition))
    return result


def _raised(error: Exception) -> str:
    """The text of an error. A bare `assert` has no message, so its file and line are given."""
    steps = list(traceback.walk_tb(error.__traceback__))
    if any(package_of(frame) == "triton" and frame.f_code.co_name == "run" for frame, _ in steps):
        return "it uses a kernel's `run` or `warmup`, or a `kernel[grid]` made earlier. Write `kernel[grid](...)`"
    frame, line = steps[-1]
    place = "" if str(error) else f" at {os.path.basename(frame.f_code.co_filename)}, line {line}"
    lines = str(error).strip().splitlines() or [""]
    kind = "" if isinstance(error, FerruleError) else type(error).__name__ + ": " * bool(lines[0])
    return kind + lines[0][:_LONGEST_REASON] + place


def _joined(decision: _Decision, blocks: list[Block]) -> Block:
    """A branch that only refuses becomes a requirement, so that assertions do not nest."""
    cases = [(condition, block) for (condition, _), block in zip(decision.options, blocks, strict=True)]
    cases += [(_none_of([condition for condition, _ in cases]), [decision.otherwise])] if decision.otherwise else []
    if len(cases) == 2:
        for (condition, kept), (_, other) in (cases, cases[::-1]):
            if len(other) == 1 and isinstance(refusal := other[0], Require) and is_refusal(refusal):
                return [Require(condition, refusal.why, refusal.shown, refusal.is_limit, refusal.cause), *kept]
    return [Cases([*cases[:-1], (TRUE, cases[-1][1])])]


def active() -> Path | None:
    return found if isinstance(found := trace.active(), Path) else None


def current() -> Path:
    return cast(Path, trace.current())


def explore(work: Callable[[], object], exploration: Exploration, assumed: list[Node], guide: Values | None) -> Block:
    assumed = [*assumed, apply("less", constant(0), expressions.MULTIPROCESSORS)]
    try:
        return Path(exploration, assumed, guide).explore(work)
    except _TooLarge as error:
        return [Require(FALSE, str(error))]
