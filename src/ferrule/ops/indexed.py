"""The two operators behind all indexing: a load through indices, and a store. Each is the other's backward."""

import dataclasses
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.codegen.indexed.accesses import Access, direct, integer
from ferrule.codegen.indexed.padded_rows import add_padded_rows
from ferrule.codegen.indexed.planner import Transfer, add_transfer
from ferrule.codegen.indexed.scattering import add_scatter
from ferrule.codegen.operands import Strided
from ferrule.codegen.schema import Input, Schema
from ferrule.errors import DimensionError, OperandError, UnsupportedError
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.backward_rules import Backward, is_tracked, overwrite
from ferrule.op.inference import New
from ferrule.op.layout import Ints, View, broadcast
from ferrule.op.recording import is_exporting
from ferrule.op.sharding import Axes, Labels, broadcast_labels
from ferrule.ops import indexed_reference
from ferrule.ops.addressing import Addressing, ending_at
from ferrule.ops.arithmetic import mul
from ferrule.ops.copies import copy_
from ferrule.ops.elementwise import USUAL
from ferrule.ops.half_precision import widened
from ferrule.ops.row_sums import add_row_sums
from ferrule.ops.sorting import sort_and_topk
from ferrule.ops.sorting.planner import MAX_LENGTH
from ferrule.ops.variadic import DescribedCall, FixedArity, Variadic
from ferrule.triton_api.guards import MISSING

# Both operators take the addressing's constant options first, and then the tensor that is addressed.
_INPUT = 1
_LOAD_INDICES, _STORE_INDICES = 3, 6
_VALUES, _ALPHA, _ADDS, _START = range(2, _STORE_INDICES)


@dataclasses.dataclass
class IndexedCall(DescribedCall):
    addressing: Addressing
    first_index: int

    @property
    def indices(self) -> Sequence[Any]:
        return self.described[self.first_index : -1]

    def tensor(self, position: int) -> Strided:
        operand = self.described[position]
        assert isinstance(operand, Strided)
        return operand

    def whole_axes(self) -> list[int]:
        """The axes of the values that run along a whole axis of the input."""
        sizes, (shape, axes, *_) = self.tensor(_INPUT).view.shape, self.addressing
        return [at for at, axis in enumerate(axes) if axis is not None and sizes[axis] == shape[at]]

    def access(self, value: Value, tensor: Strided, values: list[Value]) -> Access:
        return self.addressing.access(
            value, tensor, list(zip(values[self.first_index : -1], self.indices, strict=True))
        )


@dataclasses.dataclass
class Indexing:
    """An operator's rules, and the load and the store that follow them.

    load(options, input, other, *indices)    `other` is a number for masked elements, or None
    store(options, input, values, alpha, adds, start, *indices)
                                             The result starts as a "copy" of the input, or as "zeros" of its shape, or
                                             it is the input, "in place". `values` may be a number, and `alpha` None
    """

    name: str
    address: Callable[..., Addressing]  # takes the name, the options, the input and the indices
    input_name: str = "input"
    check_values: Callable[[str, Ints, Strided, Strided], None] | None = None  # also takes the shape and the input
    strides: Callable[[Ints, Sequence[View]], Ints | None] | None = None  # of a new result, from the input's view
    always_ordered: bool = False  # whether PyTorch's sums are deterministic in every mode
    sums_rows: bool = False  # whether every store adds whole rows into a matrix
    load_backward: Callable[..., Tensor] | None = None  # in place of `summed`, with its arguments
    # Whether ints take the place of the indices. A graph can keep each one symbolic, unlike those in the options.
    takes_amounts: bool = False
    counts_indices: Callable[[Any], bool] = lambda options: False  # whether the backward needs their frequencies

    def __post_init__(self) -> None:
        leading = [Input("dim", "constant", None, MISSING), Input(self.input_name, "tensor", None, MISSING)]
        self.load = self._operator("load", _Load, [*leading, Input("value", "number", None, None)], self._load_rule)
        leading += [Input("src", "any", None, MISSING), Input("alpha", "number", None, None)]
        leading += [Input(name, "constant", None, MISSING) for name in ("adds", "start")]
        self.store = self._operator("store", _Store, leading, self._store_rule)

    def _operator(self, kind: str, definition: Any, leading: list[Input], rule: Any) -> Variadic:
        indices, measured = range(len(leading), sys.maxsize), (_INPUT if kind == "load" else _VALUES,)
        backward = Backward(rule, lambda wanted: indices, recordable=True, measured=measured)
        listed = Input("index", "constant" if self.takes_amounts else "tensor", None, MISSING)
        return Variadic(self.name, f"ops.{self.name}.{kind}", partial(definition, self), leading, listed, backward)

    def summed(self, options: Any, shape: Sequence[int], values: Tensor, *indices: Tensor) -> Any:
        """Adds the values into zeros."""
        return self.store(options, values.new_empty(()).expand(shape), values, None, True, "zeros", *indices)

    def placed(self, options: Any, shape: Sequence[int], values: Tensor, *indices: Tensor) -> Any:
        """As `summed`, but without atomics, for indices that do not repeat."""
        return self.store(options, values.new_empty(()).expand(shape), values, None, False, "zeros", *indices)

    def _load_rule(self, grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> list[Any]:
        return [(self.load_backward or self.summed)(saved[0], saved[_INPUT].shape, grads[0], *saved[_LOAD_INDICES:])]

    def _store_rule(self, grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> list[Any]:
        options, _, values, alpha, adds, _, *indices = saved
        [grad], found = grads, []
        if _INPUT in wanted:
            found.append(grad if adds else self.store(options, grad, 0, None, False, "copy", *indices))
        if _VALUES in wanted:
            loaded = self.load(options, grad, None, *indices)
            found.append(_covering(loaded if alpha is None else mul(loaded, alpha), values.shape))
        return found


def _covering(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """`scatter` reads only a corner of a larger source. Where the values were broadcast, autograd sums."""
    if len(shape) <= grad.ndim and all(
        (a == b) | (a == 1) for a, b in zip(shape[::-1], grad.shape[::-1], strict=False)
    ):
        return grad
    whole = grad.new_zeros(shape)
    if grad.numel():
        copy_(whole[tuple(map(slice, grad.shape or (1,)))], grad)
    return whole


@triton.jit
def _scaled(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    x = widened(x)
    return x & fm.cast(alpha, x.dtype) if x.dtype == tl.int1 else x * fm.cast(alpha, x.dtype)


def _sort(keys: Tensor, stable: bool) -> Any:
    """ferrule's sort takes half of PyTorch's time on few keys, but has a limit on their number."""
    return (sort_and_topk.sort if len(keys) <= MAX_LENGTH else torch.sort)(keys, stable=stable)


class _Indexed(FixedArity[IndexedCall]):
    first_index: int

    def __init__(self, rules: Indexing, family: Variadic, schema: Schema) -> None:
        super().__init__(family, schema)
        self.rules = rules

    def _inferred(self, values: tuple[Any, ...], shape_of: Callable[[Addressing], Ints]) -> IndexedCall:
        described, device = self.describe(values)
        input, out = described[_INPUT], described[-1]
        assert isinstance(input, Strided)
        if input.dtype not in USUAL:
            raise UnsupportedError(f"{self.name} is not implemented for {input.dtype}. Convert it.")
        if out and out.dtype != input.dtype:
            raise OperandError(f"{self.name}: the output must have the dtype {input.dtype}, not {out.dtype}.")
        first_index = len(values) - 1 if self.rules.takes_amounts else self.first_index
        amounts, indices = values[self.first_index : first_index], described[first_index:-1]
        addressing = self.rules.address(self.name, values[0], input, *amounts, *indices)
        for dim in addressing.dims if indices and input.view.shape else ():
            if input.view.shape[dim] == 0 and 0 not in addressing.shape[addressing.span.start : addressing.span.stop]:
                raise DimensionError(f"{self.name}: every index is out of range for dimension {dim}, which is empty.")
        outputs = [New(shape_of(addressing), input.dtype)]
        return IndexedCall(self.name, self.operand_names, values, device, outputs, described, addressing, first_index)

    def layouts(self, call: IndexedCall) -> list[New]:
        [new], strides = call.outputs, self.rules.strides
        return [new._replace(strides=strides and strides(tuple(new.shape), [call.tensor(_INPUT).view])).with_strides()]

    def _axes(self, call: IndexedCall, free: Collection[int]) -> tuple[list[Labels], Labels]:
        """The labels of the inputs and of the values, which may be sharded along their `free` axes."""
        shape, axes, _, span, *_ = call.addressing
        labels = tuple(axis if axis in free else None for axis in range(len(shape)))
        inputs: list[Labels] = [(None,) * getattr(each, "ndim", 0) for each in call.inputs]
        if free:
            inputs[_INPUT] = tuple(labels[axes.index(x)] if x in axes else None for x in range(len(inputs[_INPUT])))
            for at in range(call.first_index, len(inputs)):
                inputs[at] = broadcast_labels(call.values[at].shape, shape[: span.stop], labels[: span.stop])
        return inputs, labels

    def plan(self, call: IndexedCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        """On the CPU the indices are checked first, since that takes no wait for a device."""
        addressing, sizes = call.addressing, call.tensor(_INPUT).view.shape or (1,)
        if call.device.type == "cpu" and 0 not in addressing.shape:
            for index, dim in zip(operands[call.first_index : -1], addressing.dims, strict=False):
                plan.call(indexed_reference.check_range, self.name, index, dim, sizes[dim], addressing.bounds == "wrap")
        super().plan(call, shrink, plan, operands)


class _Load(_Indexed):
    first_index = _LOAD_INDICES

    def infer(self, values: tuple[Any, ...]) -> IndexedCall:
        return self._inferred(values, lambda addressing: addressing.shape)

    def launches(self, call: IndexedCall, plan: LaunchPlan, values: list[Value], any_sizes: bool = False) -> None:
        shape, source = call.addressing.shape, call.access(values[_INPUT], call.tensor(_INPUT), values)
        if other := call.described[_VALUES]:
            source = source._replace(other=Access(values[_VALUES], other))
        store = direct(values[-1], self.output(call), len(shape))
        if any_sizes or not self.rules.takes_amounts or not add_padded_rows(plan, source, store):
            add_transfer(plan, Transfer(shape, [source], store), any_sizes=any_sizes)

    def axes(self, call: IndexedCall) -> Axes:
        """Indices may be sharded too, unless the backward counts them. Only constant padding takes an empty shard."""
        shape, axes, _, span, bounds, _ = call.addressing
        free = call.whole_axes() if not self.rules.takes_amounts or bounds == "constant" else []
        if call.indices and not self.rules.counts_indices(call.values[0]):
            free += [axis for axis in span if axes[axis] is None]
        inputs, labels = self._axes(call, free)
        return Axes(inputs, [labels], [shape])

    def in_pytorch(self, call: IndexedCall, *values: Any) -> None:
        (_, input, other, *_, out), indices = values, values[call.first_index : -1]
        out.data.copy_(indexed_reference.load(call.addressing, input, other, indices))


class _Store(_Indexed):
    first_index = _STORE_INDICES

    def infer(self, values: tuple[Any, ...]) -> IndexedCall:
        call = self._inferred(values, lambda addressing: tuple(values[_INPUT].shape))
        if isinstance(source := call.described[_VALUES], Strided) and self.rules.check_values:
            self.rules.check_values(self.name, call.addressing.shape, call.tensor(_INPUT), source)
        if isinstance(out := call.described[-1], Strided) and out.negated:
            raise UnsupportedError(f"{self.name} cannot write a lazily negated tensor. Call resolve_neg() on it.")
        return call

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args[_START] != "in place" or not is_tracked(args):
            return super().resolve(key, args, kwargs)
        overwrite(self.name, [kwargs["out"]], [self(*args[:_START], "copy", *args[_START + 1 :])])
        return kwargs["out"]

    def aliasable(self, call: IndexedCall, output: int) -> Collection[int]:
        return (_INPUT,)

    def axes(self, call: IndexedCall) -> Axes:
        """A source that is larger than the indices, as `scatter` allows, is not sharded."""
        shape, source = call.addressing.shape, tuple(getattr(call.values[_VALUES], "shape", ()))
        fits = len(source) <= len(shape) and broadcast(source, shape) == shape
        inputs, labels = self._axes(call, call.whole_axes() if fits else ())
        if fits:
            inputs[_VALUES] = broadcast_labels(source, shape, labels)
        return Axes(inputs, [inputs[_INPUT]], [call.outputs[0].shape])

    def fill(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        if outputs[0] is None and arguments[_START] == "in place":  # a DTensor that has been gathered
            arguments = [*arguments[:_START], "copy", *arguments[_START + 1 :]]
        return super().fill(arguments, outputs)

    def launches(self, call: IndexedCall, plan: LaunchPlan, values: list[Value], any_sizes: bool = False) -> None:
        out, shape, start = self.output(call), call.addressing.shape, call.values[_START]
        transfer = None if 0 in shape else self._transfer(call, values)
        sums_rows = self.rules.sums_rows and start != "copy" and not any_sizes
        if transfer and sums_rows and add_row_sums(plan, transfer, start == "zeros"):
            return
        if start != "in place":
            rank = len(out.view.shape)
            first = integer(0) if start == "zeros" else direct(values[_INPUT], call.tensor(_INPUT), rank)
            add_transfer(plan, Transfer(out.view.shape, [first], direct(values[-1], out, rank)), any_sizes=any_sizes)
        if transfer:
            ordered, sort = self.rules.always_ordered, sort_and_topk.sort if is_exporting() else _sort
            add_scatter(plan, transfer, sort, adds=call.values[_ADDS], always_ordered=ordered, any_sizes=any_sizes)

    def _transfer(self, call: IndexedCall, values: list[Value]) -> Transfer:
        shape, source, alpha = call.addressing.shape, call.described[_VALUES], call.described[_ALPHA]
        strides = ending_at(source.view, len(shape), len(shape)) if isinstance(source, Strided) else ()
        load, store = Access(values[_VALUES], source, strides), call.access(values[-1], self.output(call), values)
        if alpha:
            return Transfer(shape, [load, Access(values[_ALPHA], alpha)], store, _scaled)
        return Transfer(shape, [load], store)

    def in_pytorch(self, call: IndexedCall, *values: Any) -> None:
        (_, input, source, alpha, adds, start, *_, out), indices = values, values[call.first_index : -1]
        out, shape = out.data, call.addressing.shape
        if start != "in place":
            out.zero_() if start == "zeros" else out.copy_(input)
        if 0 not in shape:
            source = source if isinstance(source, Tensor) else out.new_empty(()).fill_(source)
            source = source.as_strided(shape, ending_at(View(source.shape, source.stride()), len(shape), len(shape)))
            source = source if alpha is None else source * (alpha if out.is_floating_point() else out.new_tensor(alpha))
            indexed_reference.store(call.addressing, out, source, indices, adds)
