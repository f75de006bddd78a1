"""AOTAutograd's private interfaces. Each function imports them, since that takes seconds."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from ferrule.torch_api import dependencies
from ferrule.torch_api.autograd import MATERIALIZE_GRADS
from ferrule.torch_api.capture import fake_outputs, is_known
from ferrule.torch_api.draws import drop_repeated_draws, keeping_draws
from ferrule.torch_api.modes import are_transforms_active, disable_autocast

Boxed = Callable[[list[Any]], list[Any]]
_PLAIN_INPUTS = (torch.Tensor, torch.nn.Parameter, torch.SymInt, int)
_OWN_MEMORY = ("non_alias", "unsafe_view_alias")  # the types of outputs that no wrapper makes again as views
# What makes AOTAutograd's wrappers do more than pass values on, by the names in its metadata.
_NEEDING_WRAPPERS = (
    *("num_mutated_inp_runtime_indices", "num_intermediate_bases", "num_graphsafe_rng_states", "tokens"),
    *("num_tensors_saved_with_no_vc_check", "num_opaque_objects_saved_for_bw", "is_rng_op_functionalized"),
    *("num_backward_tokens", "indices_of_inputs_that_requires_grad_with_mutations_in_bw"),
)


class Convention(NamedTuple):
    """How to call graphs that need none of AOTAutograd's wrappers.

    The forward returns the outputs, the saved tensors and the saved sizes. The backward takes the sizes, the saved
    tensors and the tangents, and returns a gradient for each input.
    """

    outputs: int
    sizes: int
    tangents: dict[int, torch.memory_format]  # by output
    untracked: list[int]  # the outputs that are tensors and have no tangent
    detached: list[int]  # the inputs that require grad, and that no output reaches
    reaches: dict[int, dependencies.Reach]  # by output, if several have tangents
    totals: dict[int, int]  # as from `dependencies.totals_in`

    def passed_back(self, results: Sequence[Any]) -> list[Any]:
        """The backward's inputs for the forward's results, with outputs standing in for their tangents."""
        end = len(results) - self.sizes
        tangents = [torch.empty_like(results[at], memory_format=layout) for at, layout in self.tangents.items()]
        return [*results[end:], *results[self.outputs : end], *tangents]


@dataclass
class Trace:
    """What AOTAutograd made of one of Dynamo's graphs."""

    forward: Any = None
    backward: GraphModule | None = None
    wrapped: Any = None  # the function that AOTAutograd returned
    function: Any = None  # its autograd function, if there is a backward
    metadata: Any = None
    reaches: dict[int, dependencies.Reach] = field(default_factory=dict)

    @property
    def tangent_count(self) -> int:
        inputs = self.backward.graph.find_nodes(op="placeholder") if self.backward else []
        return sum(node.name.startswith("tangents_") for node in inputs)

    def written(self, count: int) -> list[int]:
        """The positions of the inputs that it may write, among the `count` that Dynamo passes."""
        writes = [each.mutates_data or each.mutates_metadata for each in self.metadata.input_info]
        are_in_step = len(writes) == count  # duplicates and subclasses shift the positions
        return [at for at in range(count) if (writes[at] if are_in_step else any(writes))]

    def changes_edges(self) -> bool:
        """Whether its node would lead to an input that gets no gradient, or skip a view that another output uses."""
        if self.backward is None:
            return False
        gradients: Any = self.backward.graph.output_node().args[0]
        wanted = sum(each.requires_grad for each in self.metadata.input_info)
        views = {at for at, each in enumerate(self.metadata.output_info) if each.output_type.name not in _OWN_MEMORY}
        uses_view = any(views.intersection(each.outputs) for each in self.reaches.values())
        return uses_view or sum(each is not None for each in gradients) < wanted

    def changes_layouts(self) -> bool:
        return any(each.mutates_metadata for each in self.metadata.input_info)


def _without_duplicates(module: GraphModule) -> None:
    """Common subexpression elimination. The partitioner's own takes -0.0 for 0.0, and imports all of Inductor."""
    calls = [node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    if any(node.target._schema.is_mutable for node in calls):
        return
    # Two results must not come to share memory.
    kept, pending = set(), list(module.graph.output_node().all_input_nodes)
    while pending:
        kept.add(node := pending.pop())
        pending += node.all_input_nodes[:1] if _may_alias(node) else []
    first: dict[str, torch.fx.Node] = {}
    for node in module.graph.nodes:
        if node.op != "call_function" or node in kept or not _is_repeatable(node):
            continue
        key = repr((node.target, node.args, node.kwargs, node.meta.get("recompute"), node.meta.get("ac_graph_id")))
        if first.setdefault(key, node) is not node:
            node.replace_all_uses_with(first[key])
            module.graph.erase_node(node)


def _may_alias(node: torch.fx.Node) -> bool:
    target: Any = node.target
    return not isinstance(target, torch._ops.OpOverload) or target.is_view or "unsafe" in target.name()


def _is_repeatable(node: torch.fx.Node) -> bool:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return getattr(target, "__module__", None) == "_operator"
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return target.namespace in ("aten", "prims") and not is_random and "empty" not in target.name()


def trace(
    module: GraphModule,
    inputs: Sequence[Any],
    decompositions: dict[Any, Callable[..., Any]],
    forward: Boxed,
    backward: Boxed,
) -> Trace:
    """Turns Dynamo's graph into functional ATen graphs. Its `wrapped` runs them by the two given functions."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        dependencies.remove_marks(joint)
        _without_duplicates(joint)
        with config.patch(cse=False):
            halves = min_cut_rematerialization_partition(joint, *args, **kwargs)
        drop_repeated_draws(*halves)
        found.backward = halves[1]
        return halves

    def compile_forward(aten: GraphModule, _: Any) -> Boxed:
        found.forward, found.metadata = aten, torch._guards.TracingContext.get().fw_metadata
        found.metadata.bw_donated_idxs = []  # no saved tensor is overwritten, so `retain_graph=True` must stay allowed
        return forward

    found, earlier = Trace(), set(torch.autograd.Function.__subclasses__())
    for function in (forward, backward):
        vars(function)["_boxed_call"] = True
    options = {"fw_compiler": compile_forward, "bw_compiler": lambda *_: backward, "partition_fn": partition}
    settings = config.patch(donated_buffer=False, guess_tangent_strides_as_outputs=False)
    with settings, keeping_draws(), dependencies.reading(module) as found.reaches:
        found.wrapped = aot_autograd(**options, decompositions=decompositions)(module, inputs)
    made = (each for each in torch.autograd.Function.__subclasses__() if each not in earlier)
    found.function = next((each for each in made if "metadata" in vars(each)), None)
    return found


def has_traced_hooks(module: GraphModule) -> bool:
    """Whether hooks on saved tensors become part of the graphs."""
    return hasattr(module, "saved_tensors_hooks_pack_0")


def are_plain(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether no subclass, transform or traced hook on saved tensors is involved."""
    is_watched = are_transforms_active() or has_traced_hooks(module)
    is_watched = is_watched or torch._guards.TracingContext.get().fakify_first_call
    return not is_watched and all(type(each) in _PLAIN_INPUTS for each in inputs)


def _makes_subclasses(module: GraphModule) -> bool:
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    return any(map(is_traceable_wrapper_subclass, fake_outputs(module)))


def convention_of(found: Trace, module: GraphModule, inputs: Sequence[Any]) -> Convention | None:
    """None if the graphs need AOTAutograd's wrappers: for writes, aliases, subclasses or effects."""
    metadata, outputs = found.metadata, found.metadata.output_info
    if not are_plain(module, inputs) or _makes_subclasses(module) or len(metadata.input_info) != len(inputs):
        return None
    if any(getattr(metadata, name, None) for name in _NEEDING_WRAPPERS) or metadata.grad_enabled_mutation is not None:
        return None
    if found.written(len(inputs)) or any(x.output_type.name not in _OWN_MEMORY for x in outputs):
        return None
    if found.backward is None:
        return Convention(len(outputs), 0, {}, [], [], {}, {})
    if not torch.is_grad_enabled():  # the function itself turns it on
        return None
    tracked = [at for at, each in enumerate(outputs) if each.requires_grad]
    formats: list[Any] = [getattr(each.memory_format, "memory_format", None) for each in metadata.subclass_tangent_meta]
    if None in formats or not len(tracked) == len(formats) == found.tangent_count:
        return None
    if list(found.reaches) != tracked:
        return None
    reached = {at for each in found.reaches.values() for at in each.inputs}
    return Convention(
        len(outputs),
        metadata.num_symints_saved_for_bw,
        dict(zip(tracked, formats, strict=True)),
        [at for at, each in enumerate(outputs) if issubclass(each.raw_type, torch.Tensor) and at not in tracked],
        [at for at, each in enumerate(metadata.input_info) if each.requires_grad and at not in reached],
        found.reaches if len(tracked) > 1 else {},
        dependencies.totals_in(found.backward),
    )


def keep_tangent_absent(found: Trace) -> bool:
    """Has AOTAutograd's own autograd function pass on a gradient of None. False if its wrappers forbid that.

    They do for effects, and for subclasses, whose function has other metadata than the graphs have.
    """
    metadata = found.metadata
    if metadata.num_backward_tokens or metadata.num_graphsafe_rng_states or metadata.is_rng_op_functionalized:
        return False
    if getattr(found.function, "metadata", None) is not metadata:
        return False

    def forward(context: Any, *inputs: Any, original: Any = found.function.forward) -> Any:
        setattr(context, MATERIALIZE_GRADS, False)
        return original(context, *inputs)

    found.function.forward = staticmethod(forward)
    return True


def guard_divisors(backward: GraphModule) -> None:
    """Eager's formulas divide by sizes in C++, where a zero raises nothing. Such a size now needs its own capture."""
    for node in backward.graph.find_nodes(op="call_function", target=operator.truediv):
        if isinstance(divisor := node.args[1], torch.fx.Node):
            is_known(divisor.meta["val"] != 0)


def before_backward(found: Trace, check: Callable[[], None]) -> None:
    """Has AOTAutograd's own autograd function call `check`, in the grad mode that autograd set."""

    def backward(*arguments: Any, original: Any = found.function.backward) -> Any:
        check()
        return original(*arguments)

    found.function.backward = staticmethod(backward)


def node_for_size(graph: torch.fx.Graph, size: int | torch.SymInt) -> Any:
    """Adds the arithmetic that computes it from the graph's own sizes. The partitioner saves every symbol."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
        return int(size)
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    known = {x.meta["val"].node.expr: x for x in graph.nodes if isinstance(x.meta.get("val"), torch.SymInt)}
    if size.node.expr not in known:
        count, symbols = len(graph.nodes), {name: torch.fx.Proxy(node, tracer) for name, node in known.items()}
        known[size.node.expr] = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr).node
        for node in list(graph.nodes)[count:]:
            node.meta["val"] = size if node is known[size.node.expr] else 0
    return known[size.node.expr]


def fake_mode(inputs: Sequence[Any] = ()) -> Any:
    """The mode of these fake tensors, or else a new one for plain sizes."""
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    modes = (each.fake_mode for each in inputs if isinstance(each, FakeTensor))
    return next(modes, None) or FakeTensorMode(allow_non_fake_inputs=True)


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Runs an ATen graph's operators on fake tensors. It adds no guards: those of the graph's trace hold already."""
    from torch._dispatch.python import enable_python_dispatcher

    with mode, torch.no_grad(), disable_autocast(), contextlib.ExitStack() as stack:
        if mode.shape_env:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(enable_python_dispatcher())
        yield
