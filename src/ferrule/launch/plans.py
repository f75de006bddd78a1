"""A launch plan: the allocations and launches of one call, as data that the C extension runs and an export prints.

A size in a plan is a number, or a symbol for an expression of the operands' sizes. A plan with symbols is *general*.
"""

import array
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ferrule.launch.layers import TUNER, GridFormula, base_function, native, role_of
from ferrule.launch.signature import bind
from ferrule.symbolic import trace
from ferrule.symbolic.expressions import OPERATIONS, Node, parts, variable
from ferrule.symbolic.symbols import Symbol, is_symbol, node_of
from ferrule.symbolic.trace import Inexpressible
from ferrule.torch_api.devices import device_getter, direct_allocator

# A plan holds while each function returns the value beside it.
Condition = tuple[Callable[[], Any], Any]
Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]

# `enum Source` in csrc/plans.c, and `enum Opcode` in csrc/programs.c.
_CONSTANT, _OPERAND, _NUMBER, _RESULT = range(_SOURCE_COUNT := 4)
_OPCODES = {name: at for at, name in enumerate(["emit", "require", "constant", *OPERATIONS], -3)}


class Value:
    """A placeholder for a run-time value of the plan: an operand, or the result of a step."""


@dataclass(eq=False)
class Allocate(Value):
    shape: Sequence[Any]
    strides: Sequence[Any]
    dtype: torch.dtype
    device: torch.device
    zeroed: bool


@dataclass(eq=False)
class Launch(Value):
    """If `grid` is a function, it may depend on the config and the plan's sizes alone, and a config's hook may only
    set block shapes, whatever the sizes. For a general plan the function must not branch on the config."""

    kernel: Any
    grid: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(eq=False)
class Call(Value):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass
class Program:
    """A general plan's variables, in the order of `Sizes` in csrc/operators.c, and its conditions on them."""

    inputs: list[Node] = field(default_factory=list)
    conditions: Iterable[Node] = ()


class LaunchPlan:
    """A step's arguments, and the plan's result, are constants, values, symbols or tuples of these."""

    def __init__(self, operand_count: int) -> None:
        self.operands = [Value() for _ in range(operand_count)]
        self.steps: list[Allocate | Launch | Call] = []
        self.result: Any = None
        self.written: list[int] = []  # the operands whose version counters advance
        self.conditions: list[Condition] = []

    def _add(self, step: Allocate | Launch | Call) -> Value:
        self.steps.append(step)
        return step

    def allocate(
        self,
        shape: Sequence[Any],
        strides: Sequence[Any],
        dtype: torch.dtype,
        device: torch.device,
        *,
        zeroed: bool = False,
    ) -> Value:
        """PyTorch's allocator ties the memory to the current stream, or to the graph that is being captured."""
        return self._add(Allocate(tuple(shape), tuple(strides), dtype, device, zeroed))

    def launch(self, kernel: Any, grid: Any, /, *arguments: Any, **keywords: Any) -> None:
        self._add(Launch(kernel, grid, arguments, keywords))

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Value:
        return self._add(Call(function, arguments, keywords))

    def assemble(self, program: Program | None = None, refusals: tuple[type[Exception], ...] = ()) -> native.Plan:
        """`refusals` are the errors after which nothing has been written, so that the call may be planned again."""
        assembler = _Assembler(self)
        result = assembler.reference(self.result)
        code = _encode(program, assembler.numbers) if program else b""
        assert program or not assembler.numbers
        return native.Plan(
            *(len(self.operands), tuple(assembler.listing), tuple(assembler.constants), result, tuple(self.written)),
            *(tuple(dict.fromkeys(assembler.conditions)), code, len(assembler.numbers), refusals),
        )


def _empty_strided(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def allocator(device: torch.device) -> tuple[Allocator, list[Condition]]:
    """Inductor's allocator skips the dispatcher and so takes half the time, but it knows only the current GPU."""
    direct = direct_allocator(device.type)
    if direct and device.type == "cuda" and (current_device := device_getter())() == device.index:
        return direct, [(current_device, device.index)] if torch.cuda.device_count() > 1 else []
    return direct if direct and device.type == "cpu" else functools.partial(_empty_strided, device), []


def formula_of(launch: Launch) -> Any:
    """Runs a grid function on symbols for the integers that a config sets. Any other grid is returned as it is."""
    kernel, grid = launch.kernel, launch.grid
    if not callable(grid) or isinstance(grid, GridFormula):
        return grid
    fn = base_function(kernel)
    if kernel is not fn and (role_of(kernel) != TUNER or kernel.fn is not fn):
        raise Inexpressible("its grid is a function, which may read a heuristic's value")
    passed = bind(fn, launch.arguments, launch.keywords, partial=True)
    settings = [each for config in getattr(kernel, "configs", ()) for each in config.kwargs.items()]
    tuned = {name: variable(f"config {name}") for name, _ in settings}
    meta = passed | {name: Symbol(node) for name, node in tuned.items()}
    unknown = {name for name, each in passed.items() if isinstance(each, Value)}
    unknown |= {name for name, each in settings if type(each) is not int}
    sizes = list(map(node_of, grid({name: each for name, each in meta.items() if name not in unknown})))
    inputs = dict.fromkeys(part for size in sizes for part in parts(size) if part.operation == "input")
    read = {name: node for name, node in tuned.items() if node in inputs}
    held = [node for node in inputs if node not in read.values()]
    code = _encode(Program([*held, *read.values()]), sizes)
    return GridFormula(code, len(sizes), tuple(map(Symbol, held)), tuple(read))


def _varies(value: Any) -> bool:
    if type(value) is int:
        return False
    return any(map(_varies, value)) if isinstance(value, tuple) else isinstance(value, Value) or is_symbol(value)


class _Assembler:
    """Reduces each step to calls whose function and arguments are references."""

    def __init__(self, plan: LaunchPlan) -> None:
        self.listing: list[tuple[bytes, tuple[str, ...], bool]] = []
        self.constants: list[Any] = []
        self.numbers: dict[Node, int] = {}
        self.conditions = list(plan.conditions)
        self._references = {each: at * _SOURCE_COUNT + _OPERAND for at, each in enumerate(plan.operands)}
        for step in plan.steps:
            self._references[step] = self._references[self._lower(step)]

    def _lower(self, step: Allocate | Launch | Call) -> Value:
        if isinstance(step, Call):
            return self._call(step.function, step.arguments, step.keywords)
        if isinstance(step, Launch):
            grid = formula_of(step) if trace.active() else step.grid
            launch = self._call(step.kernel.__getitem__, [grid], {}) if _varies(grid) else step.kernel[grid]
            return self._call(launch, step.arguments, step.keywords, by_config=callable(grid))
        allocate, conditions = allocator(step.device)
        self.conditions += conditions
        tensor = self._call(allocate, (step.shape, step.strides, step.dtype), {})
        return self._call(torch.Tensor.zero_, [tensor], {}) if step.zeroed else tensor

    def _call(
        self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any], by_config: bool = False
    ) -> Value:
        references = array.array("i", map(self.reference, (function, *arguments, *keywords.values())))
        self._references[result := Value()] = len(self.listing) * _SOURCE_COUNT + _RESULT
        self.listing.append((references.tobytes(), tuple(keywords), by_config))
        return result

    def reference(self, value: Any) -> int:
        if not _varies(value):
            self.constants.append(value)
            return (len(self.constants) - 1) * _SOURCE_COUNT + _CONSTANT
        if is_symbol(value):
            if value.node.kind is bool:
                return self.reference(bool(value))
            return self.numbers.setdefault(value.node, len(self.numbers)) * _SOURCE_COUNT + _NUMBER
        if isinstance(value, tuple):
            items = self._call(None, value, {})
            value = self._call(tuple.__new__, (type(value), items), {}) if hasattr(value, "_fields") else items
        return self._references[value]


def _encode(program: Program, numbers: Iterable[Node]) -> bytes:
    """Each instruction is an opcode and three registers. The conditions come first, so a wrong plan ends early.

    They go from the last to the first, since a kind's plans share their checks and differ in their tiles.
    """
    registers, code = {node: at for at, node in enumerate(program.inputs)}, array.array("q")

    def emit(operation: str, *operands: int) -> None:
        code.extend((_OPCODES[operation], *operands, *[0] * (3 - len(operands))))

    def register(node: Node) -> int:
        for part in list(parts(node, registers)):
            if part.kind is float or part.operation in ("input", "reciprocal"):
                raise Inexpressible(f"{part.text()} is no integer expression of the sizes")
            emit(part.operation, *([part.value] if part.is_constant else map(registers.__getitem__, part.operands)))
            registers[part] = len(registers)
        return registers[node]

    for condition in reversed(list(program.conditions)):
        emit("require", register(condition))
    for number in list(map(register, numbers)):
        emit("emit", number)
    return code.tobytes()
