"""One call of a jit function.

The compiler's own front end evaluates names, expressions and assignments, so they mean here what they mean on a GPU.
Only control flow and calls are replaced: they are taken, not recorded.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.language.core import _unwrap_if_constexpr, base_value, is_builtin
from triton.runtime.jit import JITFunction

from ferrule.triton_api.interpreter import formats, syntax
from ferrule.triton_api.interpreter.faults import Divergent, Fault
from ferrule.triton_api.interpreter.kernel_values import as_tuple
from ferrule.triton_api.interpreter.semantic import Semantic

_RETURNS_CONSTANTS = hasattr(CodeGenerator, "handle_returns")

# For each function that a launch has called: its globals and closure, and the names already looked up there.
Scopes = dict[int, tuple[dict[str, Any], dict[str, Any]]]


class Frame(CodeGenerator):
    visiting_arg_default_value = False
    name_loc_as_prefix = caller_context = cur_node = None

    def __init__(self, fn: JITFunction, values: dict[str, Any], semantic: Semantic, scopes: Scopes) -> None:
        # The base class's constructor would open an IR module.
        self.jit_fn, self.semantic, self.builder, self.scopes = fn, semantic, semantic.builder, scopes
        if id(fn) not in scopes:
            scopes[id(fn)] = fn.get_capture_scope(), {"": fn}  # Holding the function keeps its id unique.
        self.gscope, self.resolved = scopes[id(fn)]
        self.lscope = values
        self.local_defs: dict[str, Any] = {}
        self.pending_annotations: dict[str, Any] = {}
        self.returned = False
        self.result: Any = None
        self.result_is_constant = _RETURNS_CONSTANTS

    def run(self) -> Any:
        self.visit_compound_statement(syntax.body(self.jit_fn.src))
        if self.result_is_constant:
            return _as_value(self.result)
        return None if self.result is None else self._at_run_time(_as_value(self.result))

    def visit(self, node: ast.AST | None) -> Any:
        if node is None:
            return None
        visitor: Any = getattr(self, f"visit_{type(node).__name__}", self.generic_visit)
        return visitor(node)

    def visit_compound_statement(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            try:
                self.visit(statement)
            except Exception as error:
                if not hasattr(error, "__notes__") and not str(self.jit_fn.__module__).startswith("triton.language"):
                    error.add_note(f"in {self.jit_fn.__name__} at `{syntax.headline(statement)}`")
                raise
            if self.returned:
                return

    def dereference_name(self, name: str) -> Any:
        if name in self.lscope:
            return self.lscope[name]
        if name not in self.resolved:
            value = self._define_name_lookup()(name)
            # libdevice's portable functions are empty, and stand for those of a back end.
            if isinstance(value, ModuleType):
                value = self.builder.module_map.get(value.__name__, value)
            elif module := self.builder.module_map.get(getattr(value, "__module__", None)):
                value = getattr(module, value.__name__)
            self.resolved[name] = value
        return self.resolved[name]

    def visit_Return(self, node: ast.Return) -> None:
        self.result, self.returned = self.visit(node.value), True

    def visit_If(self, node: ast.If) -> None:
        condition = self.visit(node.test)
        branch = node.body if self._holds(condition) else node.orelse
        if not isinstance(condition, tl.tensor):
            return self.visit_compound_statement(branch)
        returns, common = syntax.branches(node)
        self.result_is_constant &= not returns
        visible = common.union(self.lscope)
        self.visit_compound_statement(branch)
        self._keep(visible)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.visit(node.test)
        value = self.visit(node.body if self._holds(condition) else node.orelse)
        return self._at_run_time(value) if isinstance(condition, tl.tensor) else value

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        # The inherited method would repeat a deprecation warning on every evaluation.
        decisive, method = (False, "logical_and") if isinstance(node.op, ast.And) else (True, "logical_or")
        result = None
        for operand in node.values:
            value = self.visit(operand)
            if isinstance(value, tl.constexpr | tl.tuple) or not isinstance(value, base_value):
                if bool(value) is decisive:
                    return value
            elif result is None:
                result = value
            else:
                result = self.call_Function(node, self.get_Attribute(result, method), [value], {})
        return value if result is None else result

    def visit_While(self, node: ast.While) -> None:
        while self._holds(self.visit(node.test)):
            self._iterate(node.body)

    def visit_For(self, node: ast.For) -> None:
        call = node.iter
        kind: Any = self.visit(call.func) if isinstance(call, ast.Call) else None
        if not isinstance(call, ast.Call) or not any(kind is known for known in (range, tl.range, tl.static_range)):
            raise TypeError("a for loop must be over range, tl.range or tl.static_range")
        name = self.visit(node.target)
        loop = (tl.range if kind is range else kind)(
            *map(self.visit, call.args), **dict(map(self.visit, call.keywords))
        )
        if kind is tl.static_range:
            for index in range(loop.start.value, loop.end.value, loop.step.value):
                self.lscope[name] = tl.constexpr(index)
                self.visit_compound_statement(node.body)
                if self.returned:
                    return
            return
        bounds = [self.semantic.to_tensor(bound) for bound in (loop.start, loop.end, loop.step)]
        if not all(bound.dtype.is_int() for bound in bounds):
            raise TypeError("the bounds and step of a loop must be integers")
        dtype = functools.reduce(self.semantic.integer_promote_impl, (bound.dtype for bound in bounds))
        start, end, step = map(_integer, bounds)
        if step <= 0 and isinstance(loop.step, tl.tensor) and start != end:
            raise Fault(f"the loop's step is {step}, but a GPU needs a run-time step to be positive. Use a constexpr.")
        for index in range(start, end, step or 1):
            self.lscope[name] = tl.tensor(formats.constant(index, dtype), dtype)
            self._iterate(node.body, name)

    def call_Function(self, node: ast.AST, fn: Any, args: list[Any], kws: dict[str, Any]) -> Any:
        if fn is tl.map_elementwise:
            apply = functools.partial(self.call_JitFunction, _unwrap_if_constexpr(args[0]), kwargs={})
            return self.semantic.map_scalars(
                lambda values: self._at_run_time(apply(values)), args[1:], _unwrap_if_constexpr(kws.get("pack", 1))
            )
        function = getattr(fn, "__func__", fn)
        if not (inspect.isfunction(function) and is_builtin(function)):
            return super().call_Function(node, fn, args, kws)
        # The inherited method inspects the signature on every call, which costs more than most operations.
        if _takes_generator(function):
            kws = {**kws, "_generator": self}
        result = fn(*args, _semantic=self.semantic, **kws)
        return tl.tuple(result) if isinstance(result, tuple) else result

    def call_JitFunction(self, fn: Any, args: Iterable[Any], kwargs: dict[str, Any], caller_context: Any = None) -> Any:
        fn = _unwrap_if_constexpr(fn)
        bound = fn.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = {name: _as_value(value) for name, value in bound.arguments.items()}
        return type(self)(fn, values, self.semantic, self.scopes).run()

    def _iterate(self, body: Sequence[ast.stmt], counter: str = "") -> None:
        before = dict(self.lscope)
        self.visit_compound_statement(body)
        if self.returned:
            raise TypeError("a loop cannot contain a return")
        self._keep(before)
        for name, value in self.lscope.items():
            if value is not before[name] and name != counter and isinstance(before[name], base_value):
                self._verify_loop_carried_variable(name, value, before[name])

    def _keep(self, names: Iterable[str]) -> None:
        self.lscope = {name: self.lscope[name] for name in names if name in self.lscope}

    def _holds(self, condition: Any) -> bool:
        if isinstance(condition, tl.condition):
            condition = condition.condition
        if not isinstance(condition, tl.tensor):
            return bool(_unwrap_if_constexpr(condition))
        return bool(_integer(self.semantic.cast(condition, tl.int1)))

    def _at_run_time(self, value: Any) -> Any:
        if isinstance(value, tl.tuple):
            items = [self._at_run_time(_as_value(item)) for item in value]
            return tl.tuple(items, tl.tuple_type([item.type for item in items], value.type.fields))
        return self.semantic.to_tensor(value) if isinstance(_unwrap_if_constexpr(value), int | float) else value


def _as_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return as_tuple([_as_value(item) for item in value], value)
    if isinstance(value, tl.tuple):
        items = [_as_value(item) for item in value]
        return tl.tuple(items, tl.tuple_type([item.type for item in items], value.type.fields))
    return value if isinstance(value, base_value) else tl.constexpr(value)


def _integer(scalar: tl.tensor) -> int:
    if scalar.handle.data.size != 1:
        if scalar.type.is_block():
            raise Fault("a condition or a loop bound must be a scalar, not a block. Use tl.where or a reduction.")
        raise Divergent
    return int((formats.signed if scalar.dtype.is_int_signed() else formats.unsigned)(scalar.handle).item())


@functools.lru_cache(maxsize=1024)
def _takes_generator(function: Callable[..., Any]) -> bool:
    return "_generator" in inspect.signature(function).parameters
