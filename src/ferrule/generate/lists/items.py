"""Puts every item through the checks of the operator's own call, before any of them runs."""

from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from ferrule.errors import FerruleError
from ferrule.generate import gradients, writes
from ferrule.generate.calls import BaseCalls
from ferrule.generate.lists.arguments import Lists, at_index
from ferrule.generate.operands import Operand, describe, tensor_behind
from ferrule.generate.results import Results
from ferrule.launch.tensors import is_intercepted

_Known = dict[tuple[Operand, ...], tuple[tuple[Operand, ...], Results]]


class Item(NamedTuple):
    operands: tuple[Operand, ...]  # ends with the outputs as they will be
    results: Results
    differentiated: bool
    resizes: bool

    def has_work(self) -> bool:
        return 0 not in self.results.shape and self.results.device.type != "meta"


def _check(calls: BaseCalls, values: tuple[Any, ...], known: _Known) -> Item:
    schema = calls.schema
    present = {at: tensor for at, tensor in enumerate(map(tensor_behind, values)) if tensor is not None}
    calls.refuse_transforms(present, dual=forward_ad._current_level >= 0)
    given = describe(schema, values)
    if given not in known:
        results = calls.infer(values, given, torch.get_default_dtype())
        known[given] = (*given[: len(schema.inputs)], *writes.final_outputs(schema, given, results)), results
    operands, results = known[given]
    tracked = [position for position, tensor in present.items() if tensor.requires_grad and torch.is_grad_enabled()]
    differentiated = bool(tracked) and gradients.needs_graph(schema, values, tracked, results)
    if differentiated:
        gradients.required(schema, calls.backward, tracked[0])
    item = Item(operands, results, differentiated, bool(writes.check_outputs(schema, values, results)))
    if item.has_work():
        writes.check_memory(schema, values, operands, results)
    return item


def is_traced(lists: Lists) -> bool:
    """Whether the calls are being recorded rather than run, so that sizes may be symbols and addresses mean nothing."""
    cells = (tensor_behind(value) for index in range(lists.length) for value in lists.item(index))
    return bool(torch._C._len_torch_dispatch_stack()) or any(is_intercepted(each) for each in cells if each is not None)


def check_items(calls: BaseCalls, lists: Lists) -> list[Item]:
    items: list[Item] = []
    known: _Known = {}  # a model repeats its shapes
    for index in range(lists.length):
        try:
            items.append(_check(calls, lists.item(index), known))
        except FerruleError as error:
            raise at_index(error, index) from None
    return items
