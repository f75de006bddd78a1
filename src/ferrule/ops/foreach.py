"""PyTorch's `_foreach_` operators: the single-tensor operators' kernels, applied over lists.

Each function here takes the list to write, or None, and then PyTorch's arguments.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.codegen.list_binding import bind_lists, in_turn
from ferrule.codegen.lists.calls import ListCalls
from ferrule.codegen.lists.reductions.calls import ReductionCalls
from ferrule.errors import ArgumentError, OperandError
from ferrule.ops import arithmetic, comparisons, copies, extremes, powers, statistics
from ferrule.ops.elementwise import Function
from ferrule.ops.table import Entry, register

Tensors = Sequence[Tensor]
Out = Tensors | None

_GROUP = "Lists of tensors"
_IN_A_GRAPH = "Items that need a gradient have a launch each. In place, each is checked only when it is reached."
_ONE_STORAGE = "Results share a storage. Items that need a gradient have launches of their own."
_BINARY = "Scalar List ScalarList"
# PyTorch's names for the last argument in some overloads.
_SYNONYMS = frozenset({"scalar", "scalars", "weights"})


@functools.cache
def _over_lists(kernel: Any) -> ListCalls:
    return ListCalls(kernel._definition)


def _is_tracked(value: Any) -> bool:
    return any(getattr(each, "requires_grad", False) for each in (value if type(value) in (list, tuple) else [value]))


def _run(kernel: Any, out: Out, *inputs: Any) -> Any:
    if out is not None and torch.is_grad_enabled() and any(map(_is_tracked, inputs)):
        schema = kernel._definition.schema  # The plain operators know how to update a tensor that is in a graph.
        return in_turn(kernel, schema, bind_lists(schema, inputs, {"out0": out}))
    return _over_lists(kernel)(inputs, {"out0": out})


def _function(name: str, core: Function, in_place: bool) -> Function:
    _, *parameters = inspect.signature(core).parameters.values()
    last = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY][-1]

    def function(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            kwargs = {last if key in _SYNONYMS else key: value for key, value in kwargs.items()}
        if not isinstance(self, list | tuple):
            if in_place or core is not pow:
                raise ArgumentError(f"{name} takes a list of tensors, not {type(self).__name__}.")
        elif not self:
            raise OperandError(f"{name}: the list must have at least one tensor.")
        found = core(self if in_place else None, self, *args, **kwargs)
        return self if in_place else tuple(found)

    function.__name__ = function.__qualname__ = name
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def _kernel(function: Function, in_place: bool) -> Function:
    """Adapts the result for ATen, which expects a list, or None from an in-place overload."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        found = function(*args, **kwargs)
        return None if in_place else list(found)

    return kernel


def _entry(forms: str = "default", name: str = "", allocates: bool = True) -> Callable[[Function], Function]:
    """`forms` lists ATen's overloads."""

    def decorate(core: Function) -> Function:
        stem = f"_foreach_{name or core.__name__}"
        function, update = _function(stem, core, False), _function(f"{stem}_", core, True)
        overloads = {f"{stem}_.{form}": _kernel(update, True) for form in forms.split() if form != "ScalarAndTensor"}
        if allocates:
            overloads |= {f"{stem}.{form}": _kernel(function, False) for form in forms.split()}
            register(Entry(stem, _GROUP, f"torch.{stem}", function, overloads, [_IN_A_GRAPH], update))
        else:
            register(Entry(f"{stem}_", _GROUP, f"torch.{stem}_", update, overloads, [_IN_A_GRAPH]))
        return core

    return decorate


def _shared(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        raise OperandError(f"_foreach_{name}: a tensor for all items must be 0-dim, but has {value.ndim} dimension(s).")
    return value


def _number(name: str, value: Any) -> Any:
    """Where an operator has no overload for a tensor, PyTorch takes a 0-dim one as a number."""
    return _shared(name, value).item() if isinstance(value, Tensor) else value


def _integers(tensors: Tensors, numbers: Any) -> Iterable[tuple[Tensor, int]]:
    """The items whose number is an int. Some checks need its value, which is not in a plan's key."""
    if isinstance(numbers, list | tuple):
        return [pair for pair in zip(tensors, numbers, strict=False) if type(pair[1]) is int]
    return [(tensor, numbers) for tensor in tensors] if type(numbers) is int else []


def _scaled(plain: Function, scaled: Function, out: Out, self: Tensors, other: Any, alpha: Any) -> Any:
    return _run(plain, out, self, other) if type(alpha) is int and alpha == 1 else _run(scaled, out, self, other, alpha)


@_entry(f"{_BINARY} Tensor")
def add(out: Out, self: Tensors, other: Any, *, alpha: Any = 1) -> Any:
    return _scaled(arithmetic.add_plain, arithmetic.add_scaled, out, self, _shared("add", other), _number("add", alpha))


@_entry(_BINARY)
def sub(out: Out, self: Tensors, other: Any, *, alpha: Any = 1) -> Any:
    return _scaled(arithmetic.sub_plain, arithmetic.sub_scaled, out, self, _number("sub", other), _number("sub", alpha))


@_entry(f"{_BINARY} Tensor")
def mul(out: Out, self: Tensors, other: Any) -> Any:
    return _run(arithmetic.mul, out, self, _shared("mul", other))


@_entry(f"{_BINARY} Tensor")
def div(out: Out, self: Tensors, other: Any) -> Any:
    return _run(arithmetic.true_divide, out, self, _shared("div", other))


@_entry(f"{_BINARY} ScalarAndTensor")
def pow(out: Out, self: Any, exponent: Any) -> Any:
    base, exponent = _number("pow", self), _number("pow", exponent)
    if isinstance(base, list | tuple):
        for tensor, power in _integers(base, exponent):
            powers.check_cheap_power(tensor, power, power)
        if type(exponent) in (int, float) and exponent in powers.CHEAP_EXPONENTS:
            return _run(powers.cheap_pow, out, base, exponent, exponent)
    return _run(powers.general_pow, out, base, exponent)


def _bounded(name: str, kernel: Function) -> None:
    @_entry(_BINARY, name)
    def core(out: Out, self: Tensors, other: Any) -> Any:
        other = _number(name, other)
        for tensor, bound in _integers(self, other):
            comparisons.check_bound(tensor, bound, None)
        return _run(kernel, out, self, other)


_bounded("clamp_min", comparisons.at_least)
_bounded("clamp_max", comparisons.at_most)
_bounded("maximum", comparisons.at_least)
_bounded("minimum", comparisons.at_most)


@_entry(_BINARY)
def lerp(out: Out, self: Tensors, tensors1: Tensors, weight: Any) -> Any:
    return _run(arithmetic.lerp, out, self, tensors1, _number("lerp", weight))


def _factors(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.ndim:
        return _number(name, value)
    if value.ndim > 1 or not value.is_cpu:
        raise OperandError(f"_foreach_{name}: a tensor of factors must have one dimension, and be on the CPU.")
    return value.tolist()


@_entry("Scalar ScalarList Tensor")
def addcmul(out: Out, self: Tensors, tensor1: Tensors, tensor2: Tensors, value: Any = 1) -> Any:
    return _run(arithmetic.add_product, out, self, tensor1, tensor2, _factors("addcmul", value))


@_entry("Scalar ScalarList Tensor")
def addcdiv(out: Out, self: Tensors, tensor1: Tensors, tensor2: Tensors, value: Any = 1) -> Any:
    return _run(arithmetic.add_quotient, out, self, tensor1, tensor2, _factors("addcdiv", value))


def _unary(name: str, kernel: Function) -> None:
    @_entry(name=name)
    def core(out: Out, self: Tensors) -> Any:
        return _run(kernel, out, self)


_unary("abs", arithmetic.abs)
_unary("neg", arithmetic.neg)
_unary("reciprocal", arithmetic.reciprocal)
_unary("rsqrt", powers.rsqrt)
_unary("sign", arithmetic.sign)
_unary("sqrt", powers.sqrt)


@_entry(allocates=False)
def zero(out: Out, self: Tensors) -> Any:
    return _run(copies.filled, out, self, 0)


@_entry(allocates=False)
def copy(out: Out, self: Tensors, src: Tensors, non_blocking: bool = False) -> Any:
    return _run(copies.overwrite, out, self, src)


@functools.cache
def _reducing(kernel: Any) -> ReductionCalls:
    return ReductionCalls(kernel._definition, kernel._definition.stages)


def _reduction(form: str) -> Callable[[Function], Function]:
    def decorate(core: Function) -> Function:
        name = f"_foreach_{core.__name__}"
        function = _function(name, core, False)
        overloads = {f"{name}.{form}": _kernel(function, False)}
        register(Entry(name, _GROUP, f"torch.{name}", function, overloads, [_ONE_STORAGE]))
        return core

    return decorate


@_reduction("Scalar")
def norm(out: None, self: Tensors, ord: Any = 2, dtype: torch.dtype | None = None) -> Any:
    kernel, order = statistics.norm_of_order("_foreach_norm", _number("norm", ord))
    return _reducing(kernel)((self, *order, None, False, dtype), {})


@_reduction("default")
def max(out: None, self: Tensors) -> Any:
    if torch.is_grad_enabled() and _is_tracked(self):  # For a NaN, max's gradient differs from amax's.
        return map(extremes.max, self)
    return _reducing(extremes.largest)((self,), {})
