"""Connects Python to the C extension: the layers that the fast path may run, and the node that each layer keeps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ferrule.hardware.runtime import current_gpu_index
from ferrule.launch import arguments, tensors
from ferrule.launch.signature import native_signature
from ferrule.locks import Lock
from ferrule.symbolic import trace
from ferrule.torch_api import autograd, modes
from ferrule.torch_api.dynamo import hidden_from_dynamo
from ferrule.triton_api import STOCK_HEURISTICS_RUN, STOCK_JIT_RUN, JITFunction, TensorDescriptor, is_stock
from ferrule.triton_api.guards import MISSING
from ferrule.triton_api.host_math import STOCK_CDIV, cdiv
from ferrule.triton_api.references import as_jit_callable

try:
    from ferrule.launch import _native as native
except ImportError as error:
    raise ImportError(
        f"ferrule's C extension cannot be loaded ({error}). Install ferrule again with this Python; "
        "building it needs a C compiler and Python.h."
    ) from error

__all__ = ["HEURISTICS", "JIT", "TUNER", "Node", "Table", "base_function", "native", "node_of", "register", "role_of"]

# In the order of `enum Role` in csrc/native.h.
JIT, TUNER, HEURISTICS = range(3)
MAX_ENTRIES = native.MAX_ENTRIES

_lock = Lock()
# Triton's own jit functions and heuristics are taken over when they sit beneath one of ferrule's layers.
_roles = {run: role for run, role in ((STOCK_JIT_RUN, JIT), (STOCK_HEURISTICS_RUN, HEURISTICS)) if is_stock(run)}
_node_classes: dict[int, Callable[[Any], "Node"]] = {}


class GridFormula(NamedTuple):
    """A grid function as a program, which the C extension evaluates. Its inputs are the numbers, then the arguments."""

    code: bytes
    rank: int
    numbers: tuple[Any, ...]
    names: tuple[str, ...]  # of the kernel's arguments

    def __call__(self, arguments: dict[str, Any]) -> tuple[int, ...]:
        return native.evaluate_formula(self, arguments)


class Table(native.Node):
    """A fast-path table of entries by cache key. The C extension calls `miss` for any call without a valid entry."""

    resolve: Callable[..., Any]

    @hidden_from_dynamo
    def miss(self, *call: Any) -> Any:
        return self.trace(*call) if trace.active() else self.resolve(*call)

    def trace(self, *call: Any) -> Any:
        """In place of `resolve`, for a call on symbols."""
        return trace.current().intercept(self, *call)

    def remember(self, key: bytes | None, entry: native.Entry) -> native.Entry:
        if key is not None:
            if self.size() >= MAX_ENTRIES:
                self.forget()
            self.keep(key, entry)
        return entry


class Node(Table):
    """A layer's table."""

    def __init__(self, layer: Any, fn: JITFunction, key_positions: tuple[int, ...] = ()) -> None:
        super().__init__(layer, *native_signature(fn), key_positions)
        self.name: str = fn.__name__

    def resolve(
        self, layer: Any, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        """Return an entry for the native launcher to carry on with, or else the call's result."""
        raise NotImplementedError

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the layer starts with no node


def register(role: int, run: Callable[..., Any], node_class: Callable[[Any], Node] | None = None) -> None:
    _roles[run] = role
    if node_class:
        _node_classes[role] = node_class


def role_of(layer: Any) -> int | None:
    """None for a layer that overrides `run`, which the fast path can only call."""
    return _roles.get(getattr(layer.run, "__func__", None))


def node_of(layer: Any, role: int) -> Any:
    with _lock:
        node = vars(layer).get("_ferrule_node")
        if node is None or not node.serves(layer):
            node = layer._ferrule_node = _node_classes[role](layer)
        return node


def base_function(layer: Any) -> JITFunction:
    """The jit function at the bottom of a stack of decorators."""
    inner = layer
    while inner is not None and not isinstance(as_jit_callable(inner), JITFunction):
        inner = getattr(inner, "fn", None)
    if inner is None:
        raise TypeError(f"Expected a kernel, not {layer!r}. Put @ferrule.jit or @triton.jit directly on the function.")
    return as_jit_callable(inner)


native.configure(
    missing=MISSING,
    roles=_roles,
    attach=hidden_from_dynamo(node_of),
    accessors=hidden_from_dynamo(tensors.packed_accessors),
    read_object=hidden_from_dynamo(arguments.read_object),
    constant_token=hidden_from_dynamo(arguments.constant_token),
    known_tokens=arguments.known_tokens,
    current_device=hidden_from_dynamo(current_gpu_index),
    deterministic=modes.is_deterministic,
    interceptors=tensors.INTERCEPTORS,
    grad_enabled=torch.is_grad_enabled,
    advance_versions=autograd.increment_versions,
    advance_unread=tensors.advance_versions,
    descriptor_type=TensorDescriptor,
    formula_type=GridFormula,
    cdiv=cdiv,
    stock_cdiv=STOCK_CDIV,
)
native.divide_natively(type(cdiv))
