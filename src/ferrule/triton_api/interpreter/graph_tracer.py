"""Turns jit functions into graphs, by running the compiler's front end against a recorder."""

import ast
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton import knobs
from triton.runtime.jit import JITFunction

from ferrule.triton_api.graphs import Graph, UntranslatableError
from ferrule.triton_api.interpreter import formats, syntax
from ferrule.triton_api.interpreter.faults import Unsupported, explain
from ferrule.triton_api.interpreter.frame import Frame, Scopes, _as_value
from ferrule.triton_api.interpreter.kernel_values import _constant
from ferrule.triton_api.interpreter.recorder import Recorder, Symbol, graph_of
from ferrule.triton_api.interpreter.semantic import Semantic


def is_unknown(value: Any) -> bool:
    return isinstance(value, tl.tensor) and isinstance(value.handle, Symbol)


class _Semantic(Semantic):
    def reduction(self, *arguments: Any, **options: Any) -> Any:
        raise UntranslatableError("an operation across elements")

    associative_scan = reduction

    def map_scalars(self, function: Callable[[list[tl.tensor]], Any], inputs: Sequence[tl.tensor], pack: int) -> Any:
        if pack != 1:
            raise UntranslatableError("tl.map_elementwise with pack above 1")
        lead = inputs[0]
        for value in inputs:
            lead, _ = self.broadcast_impl_value(lead, value)
        found = function([tl.tensor(value.handle, value.dtype) for value in inputs])
        results = [found] if isinstance(found, tl.tensor) else found
        blocks = [self.wrap_tensor(each.handle, each.dtype, list(map(int, lead.shape))) for each in results]
        return blocks[0] if len(blocks) == 1 else tl.tuple(blocks)


class _Frame(Frame):
    """Traces both sides of a run-time branch, and selects. That is safe, as scalar functions have no side effects."""

    def visit_compound_statement(self, statements: Sequence[ast.stmt]) -> None:
        for at, statement in enumerate(statements):
            if isinstance(statement, ast.If) and syntax.branches(statement)[0]:
                return self._branch(statement, statements[at + 1 :])
            super().visit_compound_statement([statement])
            if self.returned:
                return None
        return None

    def visit_If(self, node: ast.If) -> None:
        self._branch(node, ())

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if is_unknown(condition := self.visit(node.test)):
            return self._either(condition, self.visit(node.body), self.visit(node.orelse))
        return super().visit_IfExp(node)

    def _branch(self, node: ast.If, rest: Sequence[ast.stmt]) -> None:
        """Where a side may return, `rest` has the statements that follow, which become part of both."""
        condition = self.visit(node.test)
        self.result_is_constant &= not (isinstance(condition, tl.tensor) and syntax.branches(node)[0])
        if not is_unknown(condition):
            return self.visit_compound_statement([*(node.body if self._holds(condition) else node.orelse), *rest])
        before, ends = self.lscope, []
        for side in (node.body, node.orelse):
            self.lscope, self.returned = dict(before), False
            self.visit_compound_statement([*side, *rest])
            ends.append((self.lscope, self.returned, self.result))
        (taken, returned, result), (other, _, other_result) = ends
        if returned != self.returned:
            raise UntranslatableError("a return on only one side of a branch")
        if returned:
            self.result = self._either(condition, result, other_result)
        else:
            self.lscope = {name: self._either(condition, taken[name], other[name]) for name in taken if name in other}
        return None

    def _either(self, condition: tl.tensor, taken: Any, other: Any) -> Any:
        if condition.type.is_block():
            raise TypeError("a condition must be a scalar, not a block. Use tl.where")
        if taken is other:
            return taken
        taken, other = self._at_run_time(_as_value(taken)), self._at_run_time(_as_value(other))
        if isinstance(taken, tl.tuple) and isinstance(other, tl.tuple):
            return _as_value(tuple(self._either(condition, *pair) for pair in zip(taken, other, strict=True)))
        if not isinstance(taken, tl.tensor) or not isinstance(other, tl.tensor) or taken.type != other.type:
            raise UntranslatableError("a branch whose sides give different types")
        return self.semantic.where(self.semantic.cast(condition, tl.int1), taken, other)


class Tracer:
    """Values are Triton's own, so that they can be passed to jit functions."""

    def __init__(self) -> None:
        self._recorder = Recorder(debug=bool(knobs.runtime.debug))
        self._semantic = _Semantic(self._recorder)
        self._scopes: Scopes = {}

    @staticmethod
    def _shaped(handle: Any, dtype: tl.dtype, shape: Sequence[int]) -> tl.tensor:
        return tl.tensor(handle, tl.block_type(dtype, list(map(int, shape))) if len(shape) else dtype)

    def unknown(self, name: str, dtype: tl.dtype, shape: Sequence[int] = ()) -> tl.tensor:
        """An input of the graph."""
        return self._shaped(Symbol("input", dtype, (), name), dtype, shape)

    def known(self, number: float, dtype: tl.dtype, shape: Sequence[int] = ()) -> tl.tensor:
        return self._shaped(formats.constant(number, dtype), dtype, shape)

    def pointer(self, name: str, dtype: tl.dtype) -> tl.tensor:
        """A pointer whose loads become the graph's input of this name, and whose stores become its output."""
        kind = tl.pointer_type(dtype)
        return tl.tensor(Symbol("pointer", kind, (), name), kind)

    def constexpr(self, value: Any) -> Any:
        return _constant(value)

    def converted(self, value: tl.tensor, dtype: tl.dtype) -> tl.tensor:
        return self._semantic.cast(value, dtype)

    def call(self, fn: JITFunction, *arguments: Any) -> Any:
        return _Frame(fn, {}, self._semantic, self._scopes).call_JitFunction(fn, arguments, {})

    def graph(self, values: Mapping[str, tl.tensor]) -> Graph:
        """A graph whose outputs are `values` and everything stored since the last graph."""
        stores, self._recorder.stores = self._recorder.stores, {}
        return graph_of(stores | {name: value.handle for name, value in values.items()})


@contextlib.contextmanager
def tracing(name: str) -> Iterator[Tracer]:
    """Yields a tracer. A mistake in a traced function raises the LaunchError that the interpreter would."""
    try:
        with np.errstate(all="ignore"):
            yield Tracer()
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, UntranslatableError | Unsupported):
            cause = cause.__cause__
        if cause is None:
            raise explain(name, error) from error
        place = next(iter(getattr(error, "__notes__", ())), "")
        raise UntranslatableError(f"{cause} {place}".strip()) from None
