"""Version counters, forward-mode levels and saved tensors.

launch/csrc/routes.c reads `Tensor._version` and the entry `_current_level` of `FORWARD_AD` by name.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

FORWARD_AD = vars(forward_ad)
DUAL_LEVEL = "_current_level"  # the key in FORWARD_AD, for a guard to watch
# The context attributes that `save_for_backward`, `set_materialize_grads` and `mark_non_differentiable` set.
TO_SAVE, MATERIALIZE_GRADS, NON_DIFFERENTIABLE = "to_save", "materialize_grads", "non_differentiable"
_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__

increment_versions = torch._C._increment_version
set_versions = torch._C._autograd._unsafe_set_version_counter
# Whether the running backward pass retains its graph, so that the saved tensors may be read again.
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
# This thread's pack and unpack hooks, or None.
current_saved_tensors_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
# A context manager, in which views are not tracked and writes advance no version.
below_inplace_or_view = torch._C._AutoDispatchBelowADInplaceOrView
graph_task = torch._C._current_graph_task_id  # of the running backward pass
after_backward: Callable[[Callable[[], Any]], None] = torch.autograd.Variable._execution_engine.queue_callback
will_run = torch._C._will_engine_execute_node
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def may_be_requested(node: Any) -> bool:
    """Whether the running backward may have a result of this node among its `inputs`.

    The engine does not tell, so this reads the arguments of each thread's call to it.
    """
    if node is None or torch.autograd._is_checkpoint_valid():
        return False
    is_known = False
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is _ENGINE_CALL and len(arguments := frame.f_locals["args"]) > 3:
                is_known = True
                for each in arguments[3]:
                    if (each.grad_fn if isinstance(each, torch.Tensor) else each.node) is node:
                        return True
            frame = frame.f_back
    return not is_known


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the Python that serves `setup_context` and `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def function_from(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], on_hook: Callable[[Any], None] | None = None
) -> Callable[..., Any]:
    """The `bare_apply` of a new autograd function. Autograd calls `backward` directly, as a method of the context.

    `on_hook` gets the context whenever a hook is registered on the node, or on one of its results.
    """

    def noting(register: Any, context: Any, hook: Any) -> Any:
        assert on_hook
        on_hook(context)
        return register(context, hook)

    def traceable(*arguments: Any) -> Any:
        """Compiled autograd calls the class's `backward`, which has to be a Python function."""
        return backward(*arguments)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(traceable)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward
    for method in ("_register_hook_dict", "register_prehook", "register_hook") if on_hook else ():
        original = getattr(function._backward_cls, method)
        setattr(function._backward_cls, method, lambda context, hook, to=original: noting(to, context, hook))
    return bare_apply(function)


def saved_other(product: torch.Tensor) -> torch.Tensor:
    """The second factor of a multiplication, as autograd saved it."""
    node: Any = product.grad_fn
    saved: torch.Tensor = node._saved_other
    return saved
