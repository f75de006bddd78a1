"""Replaces the compiler's IR builder, and records the operations on one element. Constants are folded."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import TensorHandle

from ferrule.triton_api.graphs import Graph, Node, UntranslatableError
from ferrule.triton_api.interpreter import builder_operations, formats, libdevice
from ferrule.triton_api.interpreter.builder import Builder

# Loops are unrolled, and a compiler's time grows faster than the code.
_MAX_OPERATIONS = 4000
_RESHAPES = ("create_broadcast", "create_expand_dims", "create_reshape", "create_addptr", "create_unsplat")


class Symbol:
    """A run-time value. A block is one symbol too, since its elements all go through the same operations."""

    def __init__(self, operation: str, dtype: tl.dtype, operands: Sequence[Any] = (), detail: int | str = "") -> None:
        self.operation, self.dtype, self.operands, self.detail = operation, dtype.scalar, operands, detail

    @property
    def data(self) -> Any:
        raise UntranslatableError("a loop whose length is known only at run time")

    def set_attr(self, name: str, value: Any) -> None:
        """Hints change no result."""


Handle: TypeAlias = Symbol | TensorHandle


def type_name(dtype: tl.dtype) -> str:
    if not dtype.is_int() and not dtype.is_standard_floating():
        raise UntranslatableError(f"the type {dtype}")
    return f"i{dtype.int_bitwidth}" if dtype.is_int() else str(dtype.name)


def graph_of(outputs: Mapping[str, Handle]) -> Graph:
    """The graph of the outputs, with dead code and common subexpressions eliminated."""
    numbers: dict[Node, int] = {}
    seen: dict[int, int] = {}
    pending = list(outputs.values())
    while pending:
        handle = pending[-1]
        if not isinstance(handle, Symbol):
            node = Node("constant", type_name(handle.dtype), (), int(formats.unsigned(handle).item()))
        elif missing := [each for each in handle.operands if id(each) not in seen]:
            pending += missing
            continue
        else:
            operands = tuple(seen[id(each)] for each in handle.operands)
            node = Node(handle.operation, type_name(handle.dtype), operands, handle.detail)
        seen[id(pending.pop())] = numbers.setdefault(node, len(numbers))
    return Graph(tuple(numbers), tuple((name, seen[id(handle)]) for name, handle in outputs.items()))


class Recorder:
    """A pointer is a symbol that has its tensor's name, and stands for the one element that is being visited."""

    def __init__(self, debug: bool) -> None:
        self._concrete = Builder(debug, sanitize_overflow=debug)
        self._recorded = 0
        self.stores: dict[str, Handle] = {}

    def __getattr__(self, name: str) -> Any:
        if name in _RESHAPES:
            return lambda value, *shape: value
        if not name.startswith("create_"):
            return getattr(self._concrete, name)
        if name not in builder_operations.OPERATIONS or name.startswith("create_dot"):
            raise UntranslatableError(f"the operation {name.removeprefix('create_')}")
        return functools.partial(self._operate, name.removeprefix("create_"), builder_operations.OPERATIONS[name])

    def _symbol(self, operation: str, dtype: tl.dtype, operands: Sequence[Handle], detail: int | str) -> Symbol:
        self._recorded += 1
        if self._recorded > _MAX_OPERATIONS:
            raise UntranslatableError(f"more than {_MAX_OPERATIONS} operations for each element")
        return Symbol(operation, dtype, operands, detail)

    def _operate(self, name: str, compute: Callable[..., TensorHandle], *arguments: Any) -> Handle:
        operands = [each for each in arguments if isinstance(each, Handle)]
        if not any(isinstance(each, Symbol) for each in operands):
            return compute(*arguments)
        if name == "select" and not isinstance(operands[0], Symbol):
            return operands[1 if operands[0].data.item() else 2]
        options = arguments[len(operands) :]
        dtype = tl.int1 if "cmp" in name else operands[-1].dtype
        if options and isinstance(options[0], tl.dtype):
            dtype, options = options[0].scalar, options[1:]
        if dtype.is_ptr():  # Triton reads booleans as bytes
            return Symbol("pointer", dtype, (), operands[0].detail)
        if name == "fp_to_fp" and options[0] == ir.ROUNDING_MODE.RTZ:
            raise UntranslatableError("a conversion that rounds towards zero")
        flag = options[0] == ir.PROPAGATE_NAN.ALL if name == "clampf" else name == "int_cast" and options[0]
        return self._symbol(name, dtype, operands, int(flag))

    def create_splat(self, block: tl.block_type, value: Handle) -> Handle:
        return value

    def create_load(self, pointer: Symbol, *ignored: Any, **hints: Any) -> Symbol:
        return Symbol("input", pointer.dtype.element_ty, (), pointer.detail)

    def create_store(self, pointer: Symbol, value: Handle, *ignored: Any) -> None:
        self.stores[str(pointer.detail)] = value

    create_masked_load, create_masked_store = create_load, create_store

    def create_assume(self, condition: Handle) -> None:
        """A hint."""

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, values: Sequence[Handle], result: tl.dtype, pure: bool
    ) -> Handle:
        if any(isinstance(each, Symbol) for each in values):
            return self._symbol("extern", result, values, symbol)
        return libdevice.call(symbol, values, result.scalar)
