"""Logits that are computed only if they are read.

The head returns a `DeferredLogits`, and the model's own code goes on with it. Casts, reshapes and the steps of a soft
cap are noted, and `cross_entropy` becomes `linear_cross_entropy`. Any other use computes the logits as eager would
have, so a loss that is not recognized is only slower.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ferrule.errors import OperandError, UnsupportedError
from ferrule.ops.linear_losses import linear_cross_entropy
from ferrule.torch_api.dynamo import hidden_from_dynamo
from ferrule.torch_api.modes import disable_torch_function
from ferrule.torch_api.tensor_kinds import make_wrapper_subclass, tree_map_only

_PROPERTIES = "shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_cuda", "is_cpu", "is_meta"
_METHODS = "size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__"
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {getattr(Tensor, name) for name in _METHODS}
_METADATA |= {torch.is_floating_point, torch.is_complex, torch.numel}
_LAYOUT = {Tensor.float, Tensor.view, Tensor.reshape, Tensor.contiguous}
_ARITHMETIC = {Tensor.div: "div", Tensor.__truediv__: "div", Tensor.mul: "mul", torch.tanh: "tanh", Tensor.tanh: "tanh"}
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16}


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of each row's bits. Version counters miss writes through `.data` and those of fused optimizers."""
    rows = tensor.detach().contiguous()
    size = rows.element_size()
    is_aligned = not (rows.shape[-1] * size % 8 or rows.storage_offset() * size % 8)
    words = rows.view(-1, rows.shape[-1]).view(_WORDS[8 if is_aligned else size])
    return words.sum(-1, dtype=words.dtype)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@functools.cache
def _unread() -> "weakref.WeakSet[Projection]":
    """The projections whose logits someone still holds. Before an optimizer's step they get copies of the weights."""

    def copy_weights(*_: Any) -> None:
        copies: dict[Tensor, Tensor] = {}
        for projection in () if torch.compiler.is_compiling() else list(found):
            projection.copy_weights(copies)

    found = weakref.WeakSet[Projection]()
    register_optimizer_step_pre_hook(copy_weights)
    return found


class Projection:
    """One call of the head, with all that is needed to make it later."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, on_read: Callable[[], None]) -> None:
        self.operands: tuple[Tensor, ...] = (hidden, weight) if bias is None else (hidden, weight, bias)
        self.device, self.autocast, self.has_grad = (
            hidden.device,
            _autocast_dtype(hidden.device),
            torch.is_grad_enabled(),
        )
        self.is_open = True  # until the model's forward returns
        self.has_loss = self.is_read = False
        self.nodes: list[weakref.ref[_Node]] = []
        self._checksums, self._on_read = [_checksum(each) for each in self.operands], on_read
        _unread().add(self)

    def copy_weights(self, copies: dict[Tensor, Tensor]) -> None:
        """Frozen weights need no copy. `copies` is shared with other projections."""
        _unread().discard(self)
        hidden, *weights = self.operands
        with torch.inference_mode(False), torch.enable_grad():
            copies |= {each: each.clone() for each in weights if each.requires_grad and each not in copies}
        self.operands = (hidden, *(copies.get(each, each) for each in weights))

    def logits(self) -> Tensor:
        hidden, weight = self.operands[:2]
        dtype = self.autocast if self.autocast and hidden.dtype != torch.float64 else hidden.dtype
        return _Node(
            self, None, (), torch.empty((*hidden.shape[:-1], len(weight)), dtype=dtype, device="meta")
        ).tensor()

    def check(self) -> None:
        for before, operand in zip(self._checksums, self.operands, strict=True):
            if operand.device != self.device or not torch.equal(before, _checksum(operand)):
                raise OperandError(
                    "ferrule.accelerate: these logits were not computed in the forward, and the head's weights or its "
                    "input have changed since. Read them before that change, as with `output.logits.detach()`."
                )

    def linear(self, *operands: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            return functional.linear(*operands)

    def read(self) -> None:
        """Computes every live tensor that derives from these logits, so that later writes alias as in eager."""
        self.check()
        with torch.inference_mode(False), torch.set_grad_enabled(self.has_grad):
            for reference in self.nodes:
                if node := reference():
                    node.compute()
        self.is_read = True
        _unread().discard(self)
        self._on_read()


class _Step(NamedTuple):
    function: Callable[..., Tensor]
    args: tuple[Any, ...]


class _Node:
    """The logits after some steps. It is apart from the tensor so that autograd can hold it without a cycle."""

    def __init__(self, projection: Projection, parent: "_Node | None", steps: tuple[_Step, ...], meta: Tensor) -> None:
        self.projection, self.parent, self.steps, self.meta = projection, parent, steps, meta
        self.value: Any = None
        self.grad_fn: Any = None  # the value's, before any write to it
        projection.nodes.append(weakref.ref(self))

    def tensor(self) -> Tensor:
        result: Tensor = _Defer.apply(self, *self.projection.operands)
        return result

    def compute(self) -> None:
        if self.value is None:
            if self.parent is None:
                self.value = self.projection.linear(*self.projection.operands)
            else:
                self.value = self.steps[-1].function(self.parent.value, *self.steps[-1].args)
            self.parent, self.grad_fn = None, self.value.grad_fn

    def then(self, step: _Step) -> "_Node | None":
        """None unless the step keeps each token's logits in a row of their own."""
        if any(isinstance(each, Tensor | torch.dtype) for each in step.args):
            return None
        if step.function in _LAYOUT:
            meta = step.function(self.meta, *step.args)
        elif step.function in _ARITHMETIC and all(type(each) in (int, float) for each in step.args):
            meta = self.meta
        else:
            return None
        is_kept = meta.shape[-1:] == self.meta.shape[-1:] and meta.is_contiguous()
        return _Node(self.projection, self, (*self.steps, step), meta) if is_kept else None

    def loss(self, target: Tensor, **options: Any) -> Tensor | None:
        """`cross_entropy`, or None if `linear_cross_entropy` would not give the same."""
        projection = self.projection
        arithmetic = [(_ARITHMETIC[each.function], *each.args) for each in self.steps if each.function in _ARITHMETIC]
        cap: Any = arithmetic[0][-1] if len(arithmetic) == 3 else None
        others = [options.pop(name, None) for name in ("weight", "size_average", "reduce")]
        if (
            (arithmetic and not (arithmetic == [("div", cap), ("tanh",), ("mul", cap)] and 0 < cap < torch.inf))
            or not projection.is_open
            or projection.autocast != _autocast_dtype(projection.device)
            or (type(target), target.dtype, self.meta.ndim) != (Tensor, torch.int64, 2)
            or target.shape != self.meta.shape[:1]
            or any(each is not None for each in others)
        ):
            return None
        hidden, weight, *biases = projection.operands
        dtype = torch.promote_types(self.meta.dtype, torch.float32) if projection.autocast else self.meta.dtype
        projection.has_loss = True
        rows = hidden.reshape(len(target), weight.shape[1])
        return linear_cross_entropy(
            rows, weight, target, bias=next(iter(biases), None), softcap=cap, dtype=dtype, **options
        )


class _Defer(torch.autograd.Function):
    """The backward serves custom autograd functions, which take the tensor itself and not its value."""

    @staticmethod
    def forward(ctx: Any, node: _Node, *operands: Tensor) -> Tensor:
        ctx.node, meta = node, node.meta
        tensor: Any = make_wrapper_subclass(DeferredLogits, meta.shape, dtype=meta.dtype, device=operands[0].device)
        tensor.node = node
        return tensor  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        node, wanted = ctx.node, ctx.needs_input_grad[1:]
        if node.value is not None and node.value.grad_fn is not node.grad_fn:
            raise UnsupportedError(
                "ferrule.accelerate: the logits were changed in place, and given to a custom autograd function. "
                "Give it `logits.clone()`."
            )
        node.projection.check()
        leaves = [each.detach().requires_grad_(at) for each, at in zip(node.projection.operands, wanted, strict=True)]
        with torch.enable_grad():
            value = node.projection.linear(*leaves)
            for function, args in node.steps:
                value = function(value, *args)
        found = iter(torch.autograd.grad(value, [each for each in leaves if each.requires_grad], grad))
        return None, *(next(found) if each else None for each in wanted)


def _value_of(tensor: "DeferredLogits") -> Any:
    if not tensor.node.projection.is_read:
        tensor.node.projection.read()
    return tensor.node.value


def _without_reading(function: Any, node: _Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    if node.projection.is_read or node.projection.has_grad != torch.is_grad_enabled():
        return None
    if function is functional.cross_entropy:
        return node.loss(*args, **kwargs)
    following = None if kwargs else node.then(_Step(function, args))
    return following.tensor() if following else None


class DeferredLogits(Tensor):
    node: _Node

    @classmethod
    @hidden_from_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], DeferredLogits):
            node = args[0].node
            if function in _METADATA and (not node.projection.is_read or function is Tensor.__hash__):
                with disable_torch_function():
                    return function(*args, **kwargs)
            if function in (Tensor.retain_grad, Tensor.register_hook) and node.projection.has_loss:
                raise UnsupportedError(
                    "ferrule.accelerate: the model's loss does not pass through its logits, so they would miss its "
                    "gradient. Call the model without `labels`, and compute the loss from the logits."
                )
            if (result := _without_reading(function, node, tuple(args[1:]), kwargs)) is not None:
                return result
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(DeferredLogits, _value_of, (args, kwargs or {}))
        return function(*args, **kwargs)
