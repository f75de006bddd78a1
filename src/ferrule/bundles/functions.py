"""One exported function: its parameters from its examples, and its program for a device."""

import functools
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from ferrule.bundles.examples import Source
from ferrule.bundles.parameters import Parameter
from ferrule.bundles.tracing import paths
from ferrule.bundles.tracing.allocations import Allocating
from ferrule.bundles.tracing.inputs import Inputs, concrete, evaluated, inputs_of, symbolic
from ferrule.bundles.tracing.interception import intercepting
from ferrule.bundles.tracing.operator_calls import call_operator
from ferrule.bundles.tracing.paths import Exploration, Path
from ferrule.bundles.tracing.statements import Block, First, refusal_of
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.errors import ArgumentError, ExportError, FerruleError
from ferrule.op.inference import New
from ferrule.op.random_keys import drawing_from
from ferrule.symbolic.expressions import MULTIPROCESSORS, WORKSPACE, Node, Values, evaluate, parts
from ferrule.symbolic.proxies import SymbolicTensor, lies_as
from ferrule.symbolic.symbols import Symbol, every, node_of, require
from ferrule.symbolic.trace import Inexpressible, operator_around
from ferrule.triton_api import sources
from ferrule.triton_api.code import describe

_SOME_WORKSPACE = 1 << 60
_STATE = New((2,), torch.int64)


def _with_options_fixed(given: list[Source]) -> list[Source]:
    varying = {
        name
        for each in given
        for name in each.options
        if any(describe(other.arguments.get(name)) != describe(each.arguments[name]) for other in given)
    }
    return [
        each._replace(
            arguments=each.arguments
            | {name: sources.constexpr(each.arguments[name]) for name in each.options if name not in varying}
        )
        for each in given
    ]


def _tensors_in(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list | dict):
        for item in result.values() if isinstance(result, dict) else result:
            yield from _tensors_in(item)
    elif isinstance(result, torch.Tensor):
        yield result
    elif result is not None and not isinstance(result, sources.constexpr):
        raise Inexpressible(
            f"it returns a value of the type {result.__class__.__name__}, and only tensors can be handed to C++"
        )


def _returned(result: Any, path: Path) -> dict[int, SymbolicTensor]:
    """The new tensors among a result, by the order of their allocation."""
    found: dict[int, SymbolicTensor] = {}
    for tensor in _tensors_in(result):
        if not isinstance(tensor, SymbolicTensor):
            raise Inexpressible("it returns a tensor from elsewhere")
        address = tensor.data_ptr().node
        place = next((at for at, each in enumerate(path.allocated) if each.data_ptr().node is address), None)
        if place is None and WORKSPACE not in parts(address):
            continue  # the caller passed it in
        if place is None or found.setdefault(place, tensor) is not tensor:
            raise Inexpressible("it returns part of a new tensor, or two views of one. Return the whole")
    return found


def signature_of(source: Source) -> object:
    """A key that is equal for examples that one C++ function can serve."""
    inputs = Inputs(source.arguments, source.unsigned)
    return inputs.parameters, inputs.constants


class Function:
    """An exported function. It takes its arguments, a random state if it draws, and the tensors that it returns."""

    def __init__(self, name: str, given: list[Source], tracer: Tracer) -> None:
        self.name, self.sources = name, _with_options_fixed(given)
        self._outputs: list[int] = []
        self._positions: list[int] = []  # of the outputs, among the tensors of a result
        self._real: list[Inputs] = []
        self._traced: list[tuple[Source, Inputs, Block]] = []
        self._draws = False  # whether an example draws random numbers
        try:
            self.inputs = [Inputs(source.arguments, source.unsigned) for source in self.sources]
            outputs = [self._find_outputs(*each, tracer) for each in zip(self.sources, self.inputs, strict=True)]
            for inputs, layouts in zip(self.inputs, outputs, strict=True):
                self._add_parameters(inputs, layouts)
                self._check_alike(self.inputs[0], inputs)
        except ExportError as error:
            raise ExportError(f"{name} cannot be exported: {str(error).rstrip('.')}.") from error.__cause__
        self.parameters = self.inputs[0].parameters

    @property
    def output_count(self) -> int:
        return len(self._outputs)

    @staticmethod
    def _check_alike(first: Inputs, other: Inputs) -> None:
        ours, theirs = ({**each.constants, **{p.name: p for p in each.parameters}} for each in (first, other))
        if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
            raise ExportError(
                f"its examples differ in {name!r}, by a dtype, a rank or a value that is compiled in. Give each kind a "
                "name of its own, as in {'first': example, 'second': other}"
            )

    def _find_outputs(self, source: Source, inputs: Inputs, tracer: Tracer) -> list[New]:
        """Runs an example, for the tensors that it returns and for whether it draws random numbers."""
        returned, example = dict[int, SymbolicTensor](), _completed(inputs, tracer)

        def some_state() -> Any:
            self._draws = True
            return SymbolicTensor(Symbol(WORKSPACE), _STATE.shape, (1,), _STATE.dtype)

        def run() -> None:
            result = source.run(inputs.arguments(list(map(symbolic, inputs.parameters))))
            returned.update(_returned(result, paths.current()))
            self._positions = [[*map(id, _tensors_in(result))].index(id(each)) for each in returned.values()]

        def on_numbers() -> None:
            source.run(inputs.arguments([concrete(each, example) for each in inputs.parameters]))

        def followed(work: Any) -> Any:
            exploration = Exploration([example], tracer, call_operator, launches=False)
            with drawing_from(some_state):
                _check(_explore(work, exploration, [], example), example)
            return evaluated(exploration.calls, example)

        calls = []
        for work in (run, on_numbers):
            try:
                calls.append(followed(work))
            except ExportError as error:
                if isinstance(error.__cause__, FerruleError) and work is run:
                    followed(on_numbers)  # the same error, with the example's sizes in place of their names
                raise
        if calls[0] != calls[1]:
            raise ExportError(
                "it launches something else on its example's numbers than on symbols for them. It may draw a random "
                "number, count its calls, look at `type(n)`, or make a key of a number's text"
            )
        self._outputs = self._outputs or list(returned)

        def numbers(sizes: Any) -> tuple[int, ...]:
            return tuple(evaluate(node_of(each), example) for each in sizes)

        return [New(numbers(each.shape), each.dtype, numbers(each.stride())) for each in returned.values()]

    def _add_parameters(self, inputs: Inputs, outputs: list[New]) -> None:
        taken = {parameter.name for parameter in inputs.parameters}
        if self._draws:
            inputs.add_tensor("own_" * ("random_state" in taken) + "random_state", _STATE.dtype, 0, _STATE.shape, (1,))
        for number, (shape, dtype, strides) in enumerate(outputs):
            name = "out" + str(number) * (len(outputs) > 1)
            inputs.add_tensor(f"returned_{name}" if name in taken else name, dtype, 0, shape, strides)

    def _call(self, source: Source, inputs: Inputs, given: list[Any]) -> Any:
        """Calls the Python function. `given` has a value for each parameter."""

        def state() -> Any:
            if not self._draws:
                raise Inexpressible("it draws random numbers, but no example does. Add one that does")
            found = given[-1 - self.output_count]
            if not (found.shape[0] == 2) & (found.stride(0) == 1):
                raise ArgumentError("random_state must hold a seed and an offset, as two adjacent int64")
            return found

        with drawing_from(state):
            return source.run(inputs.arguments(given))

    def _run(self, source: Source, inputs: Inputs) -> None:
        path, given = paths.current(), list(map(symbolic, self.parameters))
        outputs = given[len(given) - self.output_count :]
        if source.table:
            sizes = (n for p in self.parameters for n in inputs_of(p)[p.is_tensor :] if n.kind is not float)
            why = f"only the sizes and integers of its examples were exported, because {source.table}"
            for node in sizes:
                path.require(node_of(Symbol(node) == inputs.values[node]), why, is_limit=True)
        path.homes = {place: out.data_ptr() for place, out in zip(self._outputs, outputs, strict=True)}
        returned = _returned(self._call(source, inputs, given), path)
        kinds = [(each.dtype, each.ndim) for each in returned.values()]
        if list(returned) != self._outputs or kinds != [(each.dtype, each.ndim) for each in outputs]:
            raise Inexpressible("it does not allocate and return the same tensors as for its first example")
        for parameter, out, (place, x) in zip(
            self.parameters[::-1], outputs[::-1], reversed(returned.items()), strict=False
        ):
            same = every(a == b for a, b in zip(out.shape, x.shape, strict=True))
            require(same, f"{parameter.name} must have the shape {x.shape}")
            require(x.numel() == path.allocated[place].numel(), "it returns part of a new tensor")
            require(
                lies_as(x.shape, out.stride(), x.stride()),
                f"{parameter.name} must have the strides that Python gives it",
            )

    def trace(self, tracer: Tracer) -> Block:
        groups: dict[object, list[tuple[Source, Inputs]]] = {}
        for source, inputs in sorted(zip(self.sources, self.inputs, strict=True), key=lambda pair: not pair[0].table):
            groups.setdefault(source.identity, []).append((source, inputs))
        assumed = [node_of(Symbol(node) >= 0) for each in self.parameters for node in extents_of(each)]
        self._traced = []
        for members in groups.values():
            examples = [_completed(inputs, tracer) for inputs in (*self._real, *(inputs for _, inputs in members))]
            run = functools.partial(self._run, *members[0])
            self._traced.append(
                (*members[0], _explore(run, Exploration(examples, tracer, call_operator), assumed, None))
            )
        blocks = [block for _, _, block in self._traced]
        block: Block = blocks[0] if len(blocks) == 1 else [First(blocks)]
        self.check(block, tracer)
        return block

    def expect(self, values: list[Any]) -> None:
        """A call that is about to be made, with a value for each parameter. It counts as one more example."""
        unsigned = frozenset(each.name for each in self.parameters if each.type == "uint")
        self._real = [Inputs({each.name: value for each, value in zip(self.parameters, values, strict=True)}, unsigned)]

    def run(self, values: list[Any], tracer: Tracer) -> None:
        """Makes the expected call in Python, after it has been traced."""
        example = _completed(self._real[0], tracer)
        source, inputs, _ = next(each for each in self._traced if not refusal_of(each[2], example))
        results = list(_tensors_in(self._call(source, inputs, values)))
        for out, position in zip(reversed(values), reversed(self._positions), strict=False):
            out.copy_(results[position])

    def check(self, block: Block, tracer: Tracer) -> None:
        """Raises if the program refuses any example."""
        for given, verdict in ((self._real, "cannot run this call"), (self.inputs, "cannot be exported")):
            try:
                for inputs in given:
                    _check(block, _completed(inputs, tracer))
            except ExportError as error:
                raise ExportError(f"{self.name} {verdict}: {error}.") from error.__cause__


def extents_of(parameter: Parameter) -> list[Node]:
    return inputs_of(parameter)[1:]


def _completed(inputs: Inputs, tracer: Tracer) -> Values:
    return {**inputs.values, WORKSPACE: _SOME_WORKSPACE, MULTIPROCESSORS: tracer.usual_multiprocessors}


def _explore(run: Any, exploration: Exploration, assumed: list[Node], guide: Values | None) -> Block:
    with intercepting(), Allocating():
        return paths.explore(run, exploration, assumed, guide)


def _check(block: Block, example: Values) -> None:
    if refusal := refusal_of(block, example):
        shown = "" if refusal.shown is None else f" (it is {evaluate(refusal.shown, example)})"
        why = (refusal.why.rstrip(".") or "its arithmetic fails on an example") + shown
        frames = [frame for frame, _ in traceback.walk_tb(refusal.cause.__traceback__ if refusal.cause else None)]
        operator = operator_around(frames[-1]) if frames else ""
        raise ExportError(why if operator in why else f"{operator}: {why}") from refusal.cause
