"""Isolates trials from the caller's dispatch modes, autograd and other tensors."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from ferrule.launch import activity
from ferrule.launch.tensors import has_memory
from ferrule.torch_api import modes
from ferrule.torch_api.operators import schema_of
from ferrule.torch_api.tensor_kinds import storage_id, tree_leaves, tree_map_only
from ferrule.triton_api import KernelInterface
from ferrule.triton_api.guards import watch
from ferrule.tune.scratch import CannotTuneError, Scratch, within_memory

_MAX_DEPTH = 4
_T = TypeVar("_T")


@contextlib.contextmanager
def outside_callers_modes() -> Iterator[None]:
    """Operators that run inside are hidden from dispatch modes, autocast, autograd and `torch.jit.trace`."""
    with contextlib.ExitStack() as stack:
        if modes.dispatch_mode_count() or modes.pre_dispatch_mode_count():
            stack.enter_context(modes.disable_current_modes())  # its imports take half a second
        if tracing := modes.get_jit_trace():
            modes.set_jit_trace(None)
            stack.callback(modes.set_jit_trace, tracing)
        stack.enter_context(modes.disable_autocast())
        stack.enter_context(torch.no_grad())
        yield


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Wraps all the tensor work of a set of trials."""
    activity.on_trial.append(threading.get_ident())
    try:
        with outside_callers_modes(), within_memory():
            yield
    finally:
        activity.on_trial.remove(threading.get_ident())


class CopyOnWrite(modes.EagerDispatchMode):
    """Runs a user's hook with its PyTorch writes redirected to scratch, including writes to tensors that it closes
    over.

    Without scratch, such a write raises CannotTuneError.
    """

    def __init__(self, scratch: Scratch | None) -> None:
        super().__init__()
        self._scratch = scratch
        self._made: set[int] = set()  # the storages that hooks allocated

    def run(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        modes.push_mode(self)  # `with` would also set flags that all threads share
        try:
            return hook(*args, **kwargs)
        finally:
            modes.pop_mode()

    def has_made(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor.untyped_storage()) in self._made

    def _protect(self, func: Any, tensor: torch.Tensor) -> None:
        if tensor.is_meta or (has_memory(tensor) and self.has_made(tensor)):
            return
        if self._scratch is None or not has_memory(tensor):
            raise CannotTuneError(f"a hook runs {func} on a {type(tensor).__name__} that is no argument")
        self._scratch.add("a tensor that a hook closes over", tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(func)
        given = {**{parameter.name: value for parameter, value in zip(schema.arguments, args, strict=False)}, **kwargs}
        written = [given.get(p.name) for p in schema.arguments if p.alias_info and p.alias_info.is_write]
        for tensor in filter(torch.is_tensor, tree_leaves(written)):
            self._protect(func, tensor)
        if (scratch := self._scratch) and not func.is_view:  # a hook may keep a view, which must alias the original
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: scratch.private(t) if has_memory(t) else t, (args, kwargs)
            )
        result = func(*args, **kwargs)
        if scratch and func.is_view:
            for view in filter(torch.is_tensor, tree_leaves(result)):
                scratch.follow(view)
        if not written and (not func.is_view or func is torch.ops.aten.lift_fresh.default):
            tensors = filter(has_memory, filter(torch.is_tensor, tree_leaves(result)))
            self._made.update(storage_id(tensor.untyped_storage()) for tensor in tensors)
        return result


def without_writes(function: Callable[..., _T], *args: Any) -> _T | None:
    """Calls a user's grid function or heuristic ahead of its launch. None if it would write a tensor."""
    with (
        contextlib.suppress(CannotTuneError),
        contextlib.nullcontext() if activity.is_on_trial() else outside_callers_modes(),
    ):
        result: _T = CopyOnWrite(None).run(function, *args)
        return result
    return None


def _reachable(value: Any, names: set[str], depth: int = 0) -> Iterator[Any]:
    """The objects that a function can reach through the names in its code. The names are added to `names`."""
    yield value
    inner: list[Any] = []
    if isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        inner = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        names.update(value.__code__.co_names)
        inner = [value.__globals__.get(name) for name in value.__code__.co_names]
        inner += [*(watch(cell)[2] for cell in value.__closure__ or ()), *(value.__defaults__ or ())]
    elif isinstance(value, dict | list | tuple):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif hasattr(value, "__dict__") and not (inspect.ismodule(value) or isinstance(value, type | KernelInterface)):
        if callable(value):
            yield from _reachable(type(value).__call__, names, depth + 1)
        inner = [member for name, member in vars(value).items() if name in names]
    for item in inner if depth < _MAX_DEPTH else ():
        yield from _reachable(item, names, depth + 1)


def check_hook(hook: Callable[..., Any]) -> None:
    """Raises CannotTuneError for a hook that may write the caller's memory where CopyOnWrite would not see it."""
    names: set[str] = set()
    found = list(_reachable(hook, names))
    bypasses = "numpy" in names or any(isinstance(value, KernelInterface) for value in found)
    if any(isinstance(value, np.ndarray) or (bypasses and isinstance(value, torch.Tensor)) for value in found):
        raise CannotTuneError(
            f"the hook {getattr(hook, '__name__', type(hook).__name__)} closes over an array or a tensor that it may "
            "write outside PyTorch. Have it take that from the kernel's arguments"
        )
