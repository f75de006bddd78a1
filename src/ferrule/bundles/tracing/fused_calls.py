"""A fused function's call on symbols. It is captured for each example, and the capture's guards become conditions.

Views and arithmetic on sizes run on PyTorch's fake tensors, whose sizes are then read as the export's symbols.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.bundles.tracing.paths import current
from ferrule.bundles.tracing.statements import Block, refusal_of
from ferrule.fusion import backend, decompositions, region_kernels
from ferrule.fusion.graph import Node, Region
from ferrule.fusion.region_specs import spec_of
from ferrule.fusion.schedules import replaced
from ferrule.op import bridge
from ferrule.op.random_keys import KEY_BOUND, draw_key, drawing_from
from ferrule.symbolic.expressions import Values, evaluate
from ferrule.symbolic.proxies import DEVICE, SymbolicTensor, allocate, lies_as
from ferrule.symbolic.symbols import Symbol, every, node_of, pinned, require
from ferrule.symbolic.trace import Inexpressible
from ferrule.torch_api.inference_graphs import InferenceGraph, Layout, data_dependence_errors
from ferrule.torch_api.tensor_kinds import base_of

_OTHER_LAYOUT = "a fused kernel lays out its result otherwise than for the examples"


def _examples() -> list[Values]:
    path = current()
    if not (examples := path.examples() if path.guide is None else [path.guide]):
        raise Inexpressible("no example reaches its fused function on this branch")
    return examples


def _is_operator(step: Node) -> bool:
    return step.target is torch.ops.ferrule.call.default


def _is_key(step: Node) -> bool:
    is_draw = step.target is torch.ops.aten.randint.default and step.args[0] == KEY_BOUND
    return is_draw and not step.tensor.shape


class _Capture:
    """The steps for tensors like an example's, and a fake value for each node."""

    def __init__(self, function: Callable[..., Any], layouts: Sequence[Layout]) -> None:
        try:
            self.traced = traced = InferenceGraph(function, layouts, decompositions.table())
        except data_dependence_errors():
            raise Inexpressible("a branch or a size in its fused function depends on a tensor's data") from None
        if traced.module.graph.find_nodes(op="get_attr"):
            raise Inexpressible("its fused function reads a tensor from elsewhere. Pass it as an argument")
        if traced.writes_inputs:
            raise Inexpressible("its fused function writes to an argument. Return the new value")
        self.graph, self.steps = backend.scheduled(traced.module)
        self.fakes: dict[Node, Any] = dict(zip(self.graph.inputs, traced.inputs, strict=True))
        for step in self.steps:
            if isinstance(step, Region):
                self.fakes |= {node: traced.empty(node.tensor) for node in step.outputs}
            elif _is_key(step):
                self.fakes[step] = traced.empty(step.tensor)
            elif step.kind == "free" or _is_operator(step):
                self.fakes[step] = traced.call(step.target, *self.faked((step.args, step.kwargs)))
            elif step.kind != "input":
                why = step.reason or "it makes a tensor that PyTorch or the caller needs"
                raise Inexpressible(f"it is not fused whole: {step.name} is left to PyTorch, because {why}")

    def faked(self, value: Any) -> Any:
        return replaced(Node, self.fakes.__getitem__, value)


def _into(outputs: Sequence[SymbolicTensor], spec: Any, inputs: Sequence[Any], guide: Values | None) -> Block:
    """Traces a region so that it writes to `outputs`. A first run finds which of its allocations are its results."""
    path, function, places = current(), region_kernels.function_for(spec), dict[int, int]()

    def find_places() -> None:
        addresses = [node_of(each.data_ptr()) for each in function(*inputs)]
        allocated = (node_of(each.data_ptr()) for each in current().allocated)
        places.update({place: addresses.index(each) for place, each in enumerate(allocated) if each in addresses})

    def run() -> None:
        current().homes = {place: outputs[at].data_ptr() for place, at in places.items()}
        for at, result in enumerate(function(*inputs)):
            if at in places.values():
                is_placed = node_of(result.data_ptr()) is node_of(outputs[at].data_ptr())
                require(is_placed & lies_as(result.shape, result.stride(), outputs[at].stride()), _OTHER_LAYOUT)

    trial = path.branch(find_places, guide or _examples()[0])
    return trial if refusal_of(trial, guide or _examples()[0]) else path.branch(run, guide)


def _launch(spec: Any, inputs: Sequence[Any], outputs: Sequence[SymbolicTensor]) -> None:
    """The single-pass row kernel has too many branches to trace, so only calls planned like an example get it."""
    blocks = [_into(outputs, spec, inputs, each) for each in _examples()] if spec.at_once else []
    blocks.append(_into(outputs, spec._replace(at_once=None), inputs, None))
    current().first_of([block for place, block in enumerate(blocks) if block not in blocks[:place]])


class _Run:
    """Gives each fake tensor's storage a symbolic tensor, and so each view of it an address."""

    def __init__(self, capture: _Capture, tensors: Sequence[SymbolicTensor]) -> None:
        self._capture, self._size = capture, capture.traced.reader(tensors)
        self._bases: dict[Any, Any] = {
            x.untyped_storage(): y for x, y in zip(capture.traced.inputs, tensors, strict=True)
        }

    def _layout(self, fake: torch.Tensor) -> tuple[list[Any], list[Any]]:
        return list(map(self._size, fake.shape)), list(map(self._size, fake.stride()))

    def _tensor(self, fake: torch.Tensor) -> Any:
        if (storage := fake.untyped_storage()) not in self._bases:
            whole = base_of(fake)
            shape, strides = self._layout(whole)
            self._bases[storage] = allocate(shape, whole.dtype, strides)
        base = self._bases[storage]
        address = base.data_ptr() + self._size(fake.storage_offset()) * fake.itemsize
        view = SymbolicTensor(address, *self._layout(fake), fake.dtype)
        view.origin = base.origin
        return view

    def _symbolic(self, value: Any) -> Any:
        fakes = replaced(torch.Tensor, self._tensor, self._capture.faked(value))
        return replaced(torch.SymInt, self._size, fakes)

    def results(self) -> Any:
        for step in self._capture.steps:
            if isinstance(step, Region):
                operands = self._symbolic((step.inputs, step.outputs))
                current().aside(functools.partial(_launch, spec_of(step), *operands))
            elif _is_key(step):
                self._bases[self._capture.fakes[step].untyped_storage()] = draw_key("dropout", DEVICE, None)
            elif _is_operator(step):
                bridge.fill(*self._symbolic((*step.args[:4], step)))
        return self._capture.traced.restructured(self._symbolic(self._capture.graph.outputs))


def _layouts(tensors: Sequence[SymbolicTensor], example: Values) -> tuple[Layout, ...]:
    def numbers(sizes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(evaluate(node_of(each), example) for each in sizes)

    return tuple(Layout(numbers(each.shape), numbers(each.stride()), each.dtype) for each in tensors)


def call_fused(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Number arguments are compiled in, since the captured graph holds them as constants."""
    path, tensors = current(), list[SymbolicTensor]()
    arguments = replaced(Symbol, functools.partial(pinned, "a fused function's number"), (args, kwargs))
    replaced(SymbolicTensor, tensors.append, arguments)

    def flat(*inputs: Any) -> Any:
        remaining = iter(inputs)
        positional, keywords = replaced(SymbolicTensor, lambda _: next(remaining), arguments)
        return function(*positional, **keywords)

    known, constants = path.exploration.tracer.captures, repr(replaced(SymbolicTensor, lambda _: None, arguments))
    candidates = list(dict.fromkeys(_layouts(tensors, each) for each in _examples()))
    for layouts in candidates:
        if (key := (function, constants, layouts)) not in known:
            with path.suspended(), drawing_from(None):
                known[key] = _Capture(flat, layouts)
        conditions = known[key].traced.conditions(tensors)
        if layouts is candidates[-1]:
            for text, condition in conditions.items():
                path.require(node_of(condition), f"its fused function was captured only for {text}", is_limit=True)
        elif not every(conditions.values()):
            continue
        return _Run(known[key], tensors).results()
