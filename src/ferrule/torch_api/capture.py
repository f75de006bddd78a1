"""Dynamo's and AOTAutograd's private interfaces. Each function imports them, since that takes seconds."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.torch_api.draws import drop_repeated_draws, keeping_draws


def decompositions_of(operators: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(operators))


def compile_aten(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    decompositions: dict[Any, Callable[..., Any]],
    compilers: tuple[Callable[..., Any], Callable[..., Any]],
    on_backward: Callable[[torch.fx.GraphModule], None],
) -> tuple[Any, list[int]]:
    """Turns Dynamo's graph into functional ATen graphs, for the forward's and the backward's compiler.

    The backward is compiled when it first runs, but `on_backward` sees it at once. Returns the function, and the
    positions of the inputs that it may write.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(*args: Any, **kwargs: Any) -> Any:
        forward, backward = min_cut_rematerialization_partition(*args, **kwargs)
        drop_repeated_draws(forward, backward)
        on_backward(backward)
        return forward, backward

    def forward(*args: Any) -> Any:
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        metadata.bw_donated_idxs = []  # no saved tensor is overwritten, so `retain_graph=True` must stay allowed
        writes = [each.mutates_data or each.mutates_metadata for each in metadata.input_info]
        are_in_step = len(writes) == len(inputs)  # duplicates and subclasses shift the positions
        written.extend(at for at in range(len(inputs)) if (writes[at] if are_in_step else any(writes)))
        return compilers[0](*args)

    written: list[int] = []
    options = {"fw_compiler": forward, "bw_compiler": compilers[1], "partition_fn": partition}
    with config.patch(donated_buffer=False), keeping_draws():
        return aot_autograd(**options, decompositions=decompositions)(module, inputs), written


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks a function that takes its arguments as a list, which it may clear."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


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


def captured(function: Callable[..., Any], backend: Callable[..., Any], most_graphs: int) -> Any:
    """As `torch.compile` with dynamic sizes. But Dynamo notices a changed hook, keeps floats as constants, and does not
    take equal sizes for the same."""
    from torch._dynamo import config, exc, optimize
    from torch._dynamo.types import ConvertFrameReturn
    from torch.fx.experimental import _config as shapes

    context: Any = optimize(backend, dynamic=True)
    if not (convert := getattr(context, "callback", None)):  # under TORCHDYNAMO_DISABLE
        return function

    @functools.wraps(convert)
    def convert_frame(*args: Any, **kwargs: Any) -> Any:
        """Dynamo calls this only to capture. Around every call, the settings would double its host time."""
        with (
            config.patch(skip_nnmodule_hook_guards=False, specialize_float=True, recompile_limit=most_graphs),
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
    return context(_in_own_frame(function))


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
