"""Version counters, forward-mode levels and saved tensors.

launch/csrc/routes.c reads `Tensor._version` and the entry `_current_level` of `FORWARD_AD` by name.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

FORWARD_AD = vars(forward_ad)
DUAL_LEVEL = "_current_level"  # the key in FORWARD_AD, for a guard to watch
# The context attributes that `save_for_backward` and `set_materialize_grads` set.
TO_SAVE, MATERIALIZE_GRADS = "to_save", "materialize_grads"

increment_versions = torch._C._increment_version
set_versions = torch._C._autograd._unsafe_set_version_counter
# Whether the running backward pass retains its graph, so that the saved tensors may be read again.
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
# This thread's pack and unpack hooks, or None.
current_saved_tensors_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
# A context manager, in which views are not tracked and writes advance no version.
below_inplace_or_view = torch._C._AutoDispatchBelowADInplaceOrView


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the Python that serves `setup_context` and `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def function_from(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `bare_apply` of a new autograd function. Autograd calls `backward` directly, as a method of the context."""

    def traceable(*arguments: Any) -> Any:
        """Compiled autograd calls the class's `backward`, which has to be a Python function."""
        return backward(*arguments)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(traceable)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward
    return bare_apply(function)


def saved_other(product: torch.Tensor) -> torch.Tensor:
    """The second factor of a multiplication, as autograd saved it."""
    node: Any = product.grad_fn
    saved: torch.Tensor = node._saved_other
    return saved
