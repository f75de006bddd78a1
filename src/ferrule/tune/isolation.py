"""Isolates trials from the caller's dispatch modes, autograd and other tensors."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from ferrule.bytecode import closure_of, globals_of, names_in
from ferrule.launch import activity
from ferrule.launch.tensors import has_memory
from ferrule.torch_api import modes
from ferrule.torch_api.operators import schema_of
from ferrule.torch_api.tensor_kinds import storage_id, tree_leaves, tree_map_only
from ferrule.triton_api import KernelInterface
from ferrule.tune.scratch import CannotTuneError, Scratch, within_memory

_LIBRARIES = sys.stdlib_module_names | {"ferrule", "numpy", "torch", "triton"}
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


def rewind(states: Iterable[tuple[torch.Generator, torch.Tensor]]) -> None:
    for generator, state in states:
        if not torch.equal(generator.get_state(), state):
            generator.set_state(state)


@contextlib.contextmanager
def _rewinding(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
    """Puts back the state of any generator that this operator may draw from."""
    generators = []
    if torch.Tag.nondeterministic_seeded in func.tags:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        generators = given or [torch.default_generator, *torch.cuda.default_generators]
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        yield
    finally:
        rewind(states)


class CopyOnWrite(modes.EagerDispatchMode):
    """Runs a user's hook with its PyTorch writes redirected to scratch, and its random draws undone.

    That includes writes to tensors that it closes over. Without scratch, such a write raises CannotTuneError.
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
        with _rewinding(func, args, kwargs):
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


def _is_users(module: object) -> bool:
    """False for a library's module, whose functions reach tensors only through their arguments."""
    return str(module).partition(".")[0] not in _LIBRARIES


def _reachable(hook: Callable[..., Any]) -> tuple[list[Any], set[str]]:
    """The objects that a hook can reach through the names in its code and its helpers', and those attribute names."""
    found: dict[int, Any] = {}
    names, namespaces, pending = {"__call__"}, list[Mapping[str, Any]](), list[Any]([hook])
    while pending:
        if id(value := pending.pop()) not in found:
            found[id(value)] = value
            if isinstance(value, functools.partial):
                pending += [value.func, value.args, value.keywords]
            elif inspect.ismethod(value):
                pending += [value.__func__, value.__self__]
            elif isinstance(value, staticmethod | classmethod):
                pending.append(value.__func__)
            elif inspect.isfunction(value):
                pending += [*closure_of(value).values(), value.__defaults__, value.__kwdefaults__]
                if _is_users(value.__globals__.get("__name__")):
                    names |= names_in(value.__code__).attributes
                    pending += globals_of(value).values()
            elif isinstance(value, dict | list | tuple):
                pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, type):
                namespaces += [vars(base) for base in value.__mro__ if _is_users(base.__module__)]
            elif inspect.ismodule(value):
                namespaces += [vars(value)] * _is_users(value.__name__)
            elif hasattr(value, "__dict__") and not isinstance(value, KernelInterface):
                namespaces.append(vars(value))
                pending.append(type(value))
        if not pending:  # a helper that was found later may name more of an earlier object
            members = (each[name] for each in namespaces for name in names & each.keys())
            pending += [member for member in members if id(member) not in found]
    return list(found.values()), names


def check_hook(hook: Callable[..., Any]) -> None:
    """Raises CannotTuneError for a hook that may write the caller's memory where CopyOnWrite would not see it."""
    found, names = _reachable(hook)
    bypasses = "numpy" in names or any(isinstance(value, KernelInterface) for value in found)
    if any(isinstance(value, np.ndarray) or (bypasses and isinstance(value, torch.Tensor)) for value in found):
        raise CannotTuneError(
            f"the hook {getattr(hook, '__name__', type(hook).__name__)} closes over an array or a tensor that it may "
            "write outside PyTorch. Have it take that from the kernel's arguments"
        )
