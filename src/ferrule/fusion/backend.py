"""The back end for `torch.compile`: each ATen graph becomes one launch plan."""

import functools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ferrule.fusion import (
    decompositions,
    explanations,
    extra_guards,
    folded_views,
    graph_autograd,
    graph_cache,
    importer,
    precompiling,
    regions,
    returned_views,
    rewrites,
    saved_tensors,
    schedules,
    tangents,
)
from ferrule.fusion.explanations import FusionExplanation, Step
from ferrule.fusion.graph import Graph, Node, Region
from ferrule.fusion.graph_cache import Compiled
from ferrule.fusion.schedules import Schedule, Slot
from ferrule.fusion.tangents import Absent
from ferrule.launch.plans import LaunchPlan
from ferrule.locks import Lock
from ferrule.op.plan_cache import expecting_new_sizes
from ferrule.torch_api import aot, capture
from ferrule.torch_api.dynamo import hidden_from_dynamo

_SHARED = "it writes a tensor that shares memory"
_NEW_LAYOUT = "it changes an argument's layout"
_ONE_NODE = "with its aliases, writes, subclasses or effects, autograd would get other edges than in eager"


def scheduled(module: torch.fx.GraphModule) -> tuple[Graph, list[Node | Region]]:
    rewrites.simplify(graph := importer.read(module))
    return graph, regions.schedule(graph)


def fused_schedule(module: GraphModule) -> Schedule:
    return schedules.schedule_of(*scheduled(module))


class _Runner:
    """Runs a captured graph's forward, and its backward for each set of absent tangents."""

    def __init__(self, module: GraphModule) -> None:
        self._break, self._inputs = capture.graph_break_of(module), capture.fake_inputs(module)
        self._lock = Lock()
        self._aten_backward: GraphModule | None = None
        self._backwards: dict[Absent, aot.Boxed] = {}
        self.run_forward: aot.Boxed = self._first_forward

    def take(self, compiled: Compiled, entry: graph_cache.Entry | None, trace: aot.Trace | None = None) -> None:
        """Without a trace the schedules are from the disk cache, and their binaries are likely to be there too."""
        self._compiled, self._entry, self._is_new = compiled, entry, trace is not None
        self._aten_backward = trace.backward if trace else None
        self._complete = (False,) * compiled.tangents
        steps = [Step("torch", ("Python",), reason=self._break.partition("\n")[0])] if self._break else []
        backward = compiled.backwards.get(self._complete)
        explanation = FusionExplanation(compiled.forward.steps + steps, backward.steps if backward else [])
        plan = LaunchPlan(1)
        plan.call(deque.append, plan.call(getattr, explanations.recent, "graphs"), explanation)
        run: Any = plan.call(getattr, self, "run_forward")
        plan.result = plan.call(run, *plan.operands)
        self.forward: aot.Boxed = plan.assemble()

    def backward_plan(self, absent: Absent) -> aot.Boxed | None:
        return self._backwards.get(absent)

    @hidden_from_dynamo
    def backward(self, values: list[Any]) -> list[Any]:
        absent = tangents.absence_of(map(type, values[len(values) - len(self._complete) :]))
        if plan := self._backwards.get(absent):
            return plan(values)
        with self._lock:
            if absent not in self._compiled.backwards:
                self._add_backward(absent)
                precompiling.start(self._compiled.backwards[absent], values)
            elif self._is_new and not self._compiled.convention:
                precompiling.start(self._compiled.backwards[absent], values)
            plan = schedules.plan_for(folded_views.fold(self._compiled.backwards[absent]))
        if len(self._backwards) >= graph_cache.MOST_BACKWARDS:
            self._backwards.clear()
        self._backwards[absent] = plan
        with expecting_new_sizes():
            return plan(values)

    def _first_forward(self, values: list[Any]) -> list[Any]:
        compiled = self._compiled
        precompiling.wait_until_prepared()
        if self._is_new:
            precompiling.start(compiled.forward, values, compiled.backwards.get(self._complete), compiled.convention)
        self.run_forward = plan = schedules.plan_for(folded_views.fold(compiled.forward))
        with expecting_new_sizes():
            return plan(values)

    def _add_backward(self, absent: Absent) -> None:
        compiled = self._compiled
        if self._aten_backward is None:
            assert compiled.unfused and compiled.convention
            with aot.faking(aot.fake_mode(self._inputs)):
                results = schedules.traced(compiled.unfused[0], self._inputs)[1]
                self._aten_backward = schedules.traced(compiled.unfused[1], compiled.convention.passed_back(results))[0]
        if len(compiled.backwards) >= graph_cache.MOST_BACKWARDS:
            compiled.backwards.popitem()
        totals = [*map(compiled.convention.totals.get, compiled.convention.tangents)] if compiled.convention else []
        compiled.backwards[absent] = fused_schedule(tangents.without_absent(self._aten_backward, absent, totals))
        if self._entry:
            self._entry.save(compiled)


def _needs_link(forward: Schedule, convention: aot.Convention, inputs: Sequence[Any]) -> bool:
    """Whether an input that requires grad cannot be reached from the saved tensors, or `output_nodes` needs one."""
    if convention.reaches:
        return True
    saved = set(forward.outputs[convention.outputs :])
    tracked = {Slot(at) for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and each.requires_grad}
    return not tracked <= saved and saved.isdisjoint(forward.outputs[at] for at in convention.tangents)


def _direct(runner: _Runner, compiled: Compiled, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    assert compiled.convention
    if not compiled.backwards:
        return graph_autograd.inference_function(runner.forward)
    if compiled.convention.reaches and capture.compiles_autograd():
        return _eager(module, "compiled autograd cannot trace the nodes of its several outputs")
    needs_link = _needs_link(compiled.forward, compiled.convention, inputs)
    function = graph_autograd.training_function(runner, compiled.convention, len(inputs), needs_link)
    return saved_tensors.protected(function, compiled.fingerprint)


def _shares_memory(values: Sequence[Any], positions: Sequence[int]) -> bool:
    """Whether a tensor at one of the positions is expanded, or shares its storage with another."""
    tensors = {at: x for at, x in enumerate(values) if isinstance(x, torch.Tensor) and x.layout == torch.strided}
    storages = {at: x.untyped_storage() for at, x in tensors.items()}
    counts = Counter(map(id, storages.values()))
    return any(counts[id(storages[at])] > 1 or 0 in tensors[at].stride() for at in positions if at in storages)


def _eager(module: GraphModule, reason: str) -> Callable[..., Any]:
    explanation = FusionExplanation([Step("torch", ("Python",), reason=reason)])

    def call(*values: Any) -> Any:
        explanations.recent.graphs.append(explanation)
        return module(*values)

    return call


def _without_returned_views(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    if not (aot.are_plain(module, inputs) and torch.is_grad_enabled() and (views := returned_views.split_off(module))):
        return None
    rest = _compiled(module, inputs)
    return lambda *values: views(*values, *rest(*values))


def _wrapped(trace: aot.Trace, module: GraphModule, inputs: Sequence[Any], compiled: Compiled) -> Any:
    """For a graph that needs AOTAutograd's wrappers."""
    if trace.changes_layouts():
        return _eager(module, _NEW_LAYOUT)
    wrapped, written, eager = trace.wrapped, trace.written(len(inputs)), _eager(module, _SHARED)
    tracked = sum(getattr(each, "requires_grad", False) for each in capture.fake_outputs(module))
    if (trace.tangent_count > 1 and tracked + len(written) > 1) or trace.changes_edges():
        return (not written and _without_returned_views(module, inputs)) or _eager(module, _ONE_NODE)
    if trace.backward:
        aot.before_backward(trace, graph_autograd.refuse_create_graph)
        if not aot.has_traced_hooks(module):
            wrapped = saved_tensors.protected(wrapped, compiled.fingerprint)

    def unless_shared(*values: Any) -> Any:
        """A functional graph has lost the order of writes, and Dynamo does not guard on what its inputs share."""
        return (eager if _shares_memory(values, written) else wrapped)(*values)

    return torch.compiler.disable(unless_shared) if written else wrapped


def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Any:
    """What `torch.compile(backend="ferrule")` calls for each graph that Dynamo captures."""
    extra_guards.install()
    capture.guard_signs_of_zeros()
    capture.guard_autocast_dtypes(module)
    if aot.are_plain(module, inputs):
        capture.read_sizes_directly(module)
    precompiling.prepare()
    return _compiled(module, inputs)


def _compiled(module: GraphModule, inputs: Sequence[Any]) -> Any:
    runner, entry = _Runner(module), graph_cache.entry_for(module, inputs)
    if entry and (compiled := entry.load()):
        runner.take(compiled, entry)
        return _direct(runner, compiled, module, inputs)

    precompiling.start_workers(inputs)
    run = lambda values: runner.forward(values), functools.partial(runner.backward)
    try:
        trace = aot.trace(module, inputs, decompositions.table(), *run)
    except (RuntimeError, ZeroDivisionError) as error:
        if type(error) not in (RuntimeError, NotImplementedError, ZeroDivisionError):
            raise  # Dynamo acts on its own subclasses
        return _eager(module, "PyTorch cannot trace it: " + str(error).partition("\n")[0])
    if trace.backward:
        aot.guard_divisors(trace.backward)
    convention = aot.convention_of(trace, module, inputs)
    count = trace.tangent_count if convention or aot.keep_tangent_absent(trace) else 0
    entry = entry if convention else None
    backwards: dict[Absent, Schedule] = {(False,) * count: fused_schedule(trace.backward)} if trace.backward else {}
    unfused = (schedules.unfused(trace.forward), schedules.unfused(trace.backward)) if trace.backward else None
    fingerprint = saved_tensors.fingerprint_of(trace.forward)
    compiled = Compiled(convention, count, fused_schedule(trace.forward), backwards, unfused, fingerprint)
    if entry and entry.take_guards():
        entry.save(compiled)
    else:
        entry = None
    runner.take(compiled, entry, trace)
    if convention:
        return _direct(runner, compiled, module, inputs)
    return _wrapped(trace, module, inputs, compiled)
