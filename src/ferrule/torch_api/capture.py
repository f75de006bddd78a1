"""Dynamo's private interfaces. Each function imports them, since that takes seconds."""

import contextlib
import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from ferrule.torch_api.dynamo import current_callback, skipped_by_dynamo
from ferrule.torch_api.modes import are_transforms_active, dispatch_mode_count, is_jit_tracing

# What the bytecode of `read_sizes_directly` calls.
tensor_size, tensor_stride = torch.Tensor.size, torch.Tensor.stride
_until_captured = contextlib.ExitStack()  # Dynamo makes one capture at a time


def decompositions_of(operators: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(operators))


@functools.lru_cache(maxsize=4096)
def _copy_for(owner: Any, code: types.CodeType) -> types.CodeType:
    return code.replace()


def _in_own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo counts captures by code object, and has one for all partials, built-in modules and PyTorch's decorators.

    Here only callables of the same function or class share one, so that a model's equal layers are captured once.
    """
    inner = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    if inner is function and isinstance(function, types.FunctionType | types.MethodType):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    owner: Any = getattr(inner, "__code__", None) or type(inner)
    call.__code__ = _copy_for(owner, call.__code__)
    return call


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A capture makes so many objects that the garbage collector would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _with_short_entry(function: Callable[..., Any], callback: Any, compiled: Any) -> Callable[..., Any]:
    """Dynamo's wrapper, `compiled`, serves tracers, stances and nested calls. Others only need its callback set."""
    from torch._dynamo import eval_frame
    from torch.fx._symbolic_trace import is_fx_symbolic_tracing

    set_callback, ordinary = torch._C._dynamo.eval_frame.set_eval_frame, eval_frame.DynamoStance()
    tracing_context = torch._guards.TracingContext.try_get

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_fx_symbolic_tracing() or are_transforms_active():  # Dynamo would refuse, or give the function up
            return function(*args, **kwargs)
        is_traced = dispatch_mode_count() or is_jit_tracing() or tracing_context()
        if is_traced or current_callback() is not None or vars(eval_frame._stance) != vars(ordinary):
            return compiled(*args, **kwargs)
        set_callback(callback)
        try:
            return function(*args, **kwargs)
        finally:
            set_callback(None)

    return skipped_by_dynamo(call)


def captured(
    function: Callable[..., Any], backend: Callable[..., Any], most_graphs: int, on_capture: Callable[[], None]
) -> Any:
    """As `torch.compile` with dynamic sizes. But Dynamo keeps floats as constants, and does not take equal sizes for
    the same."""
    from torch._dynamo import config, exc, optimize
    from torch._dynamo.types import ConvertFrameReturn
    from torch.fx.experimental import _config as shapes

    context: Any = optimize(backend)
    if not (convert := getattr(context, "callback", None)):  # under TORCHDYNAMO_DISABLE
        return function

    @functools.wraps(convert)
    def convert_frame(*args: Any, **kwargs: Any) -> Any:
        """Dynamo calls this only to capture. Around every call, the settings would double its host time."""
        on_capture()
        with (
            config.patch(specialize_float=True, recompile_limit=most_graphs),
            config.patch(assume_static_by_default=False, record_runtime_overhead=False),
            config.patch(fake_tensor_cache_enabled=False),  # with symbolic sizes it costs more than it saves
            _without_collections(),
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            try:
                return convert(*args, **kwargs)
            except (exc.TorchRuntimeError, exc.InternalTorchDynamoError, exc.BackendCompilerFailed) as error:
                # AOTAutograd refuses some aliased inputs in these words. Any other failure there is the fuser's own.
                if isinstance(error, exc.BackendCompilerFailed) and "does not yet handle" not in str(error):
                    raise
                # Only this call is eager, so that it raises, or catches, eager's own error.
                return ConvertFrameReturn(apply_to_code=False)

    context.callback = convert_frame
    compiled = context(_in_own_frame(function))
    return _with_short_entry(compiled._torchdynamo_orig_callable, convert_frame, compiled)


def _has_float_zero(value: Any) -> bool:
    if type(value) in (tuple, list, frozenset, set):
        return any(map(_has_float_zero, value))
    return isinstance(value, float | complex) and not (value.real and (isinstance(value, float) or value.imag))


def _beside_guards(kinds: Sequence[str], add: Callable[[Any, Any], None]) -> None:
    """When Dynamo builds a guard of one of these kinds, `add` gets the builder and a guard on the same source."""
    from torch._dynamo.guards import GuardBuilder, install_guard

    makers = [getattr(GuardBuilder, each) for each in kinds]
    for guard in list(torch._guards.TracingContext.get().guards_context.dynamo_guards):
        if guard.inner_create_fn() in makers:
            install_guard(guard.originating_source.make_guard(add))


def guard_signs_of_zeros() -> None:
    """Call it from a back end. Dynamo compares constants with `==`, which takes -0.0 for 0.0."""

    def same_signs(builder: Any, guard: Any) -> None:
        if _has_float_zero(value := builder.get(guard)):
            text = repr(value)
            check = lambda found: repr(found) == text  # noqa: E731
            builder.get_guard_manager(guard).add_lambda_guard(check, [f"repr({guard.name}) == {text!r}"], None)

    _beside_guards(["CONSTANT_MATCH", "EQUALS_MATCH"], same_signs)


def build_all_guards() -> None:
    """Call it from a back end. Dynamo's shortcuts miss a module's first hook, and a parameter's new dtype or shape."""
    from torch._dynamo import config
    from torch._dynamo.callback import callback_handler

    if _end_of_capture not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_end_of_capture)
    shortcuts = (
        "skip_nnmodule_hook_guards",
        "skip_tensor_guards_with_matching_dict_tags",
        "use_recursive_dict_tags_for_guards",
    )
    _until_captured.enter_context(config.patch(dict.fromkeys(shortcuts, False)))


def _end_of_capture(_: Any) -> None:
    _until_captured.close()


def for_guarded_objects(visit: Callable[[Any], None]) -> None:
    """Has Dynamo pass each object, class or function that the frame has read, once it builds the guards."""
    _beside_guards(
        ["TYPE_MATCH", "ID_MATCH", "CLASS_MATCH", "CLOSURE_MATCH"], lambda builder, guard: visit(builder.get(guard))
    )


def traced_code() -> list[types.CodeType]:
    """Of the frame that is being captured, and of the functions that it has inlined."""
    return list(torch._guards.TracingContext.get().traced_code)


def autocast_dtypes() -> tuple[torch.dtype, ...]:
    return torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")


def guard_autocast_dtypes(module: torch.fx.GraphModule) -> None:
    """An `autocast` without a dtype takes the current one, on which Dynamo guards only while autocast is on."""
    dtypes = autocast_dtypes()
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    if any(node.target is torch.amp.autocast_mode._enter_autocast for graph in graphs for node in graph.nodes):
        guard_on(lambda _: autocast_dtypes() == dtypes, f"autocast's dtypes == {dtypes}")


def guard_on(holds: Callable[[Any], bool], description: str) -> None:
    """Call it from a back end. `holds` gets the frame's locals."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, [description], None)

    install_guard(GlobalStateSource().make_guard(add))


def skip_frame(reason: str) -> NoReturn:
    """Call it from a back end, to have the frame run eagerly."""
    from torch._dynamo.exc import SkipFrame

    raise SkipFrame(reason)


def read_sizes_directly(module: torch.fx.GraphModule) -> None:
    """For plain tensors. Dynamo's bytecode would read each dynamic size through five Python functions."""
    from torch._dynamo.bytecode_transformation import create_call_function
    from torch._dynamo.source import TensorPropertySource

    def reconstruct(source: Any, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, f"tensor_{source.prop.method_name()}"))
        codegen(source.base)
        codegen.extend_output([codegen.create_load_const(source.idx), *create_call_function(2, False)])

    arguments: list[Any] = [node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder")]
    tensors = {each.source for each in arguments if each and each.is_tensor}
    for argument in filter(None, arguments):
        if (
            type(source := argument.source) is TensorPropertySource
            and source.idx is not None
            and source.base in tensors
        ):
            argument.reconstruct = functools.partial(reconstruct, source)


def compiles_autograd() -> bool:
    from torch._dynamo import compiled_autograd, config

    return bool(config.compiled_autograd or compiled_autograd.compiled_autograd_enabled)


def fake_inputs(module: torch.fx.GraphModule) -> list[Any]:
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def fake_outputs(module: torch.fx.GraphModule) -> list[Any]:
    return [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]


def graph_break_of(module: torch.fx.GraphModule) -> str | None:
    """Why Dynamo ended this graph before the function's end, if it did."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return str(reason.reason) if reason and reason.graph_break else None


def expression_of(size: int | torch.SymInt) -> Any:
    """A hashable value that is equal for sizes that are known to be. Comparing these adds no guard."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if getattr(expression, "is_Integer", False) else expression


def is_known(condition: Any) -> bool:
    """Whether it holds in the captured call, which adds a guard. False if it depends on data."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def example_of(size: int | torch.SymInt) -> int | None:
    """The size in the call that was captured, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def without_python(operator: Any) -> Any:
    """An ATen overload's C function. Any other callable is returned as it is."""
    return operator._op if type(operator) is torch._ops.OpOverload else operator
