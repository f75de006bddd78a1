"""Runs the operator's usual checks on every item, before any item is launched."""

import dataclasses
import functools
from typing import Any, NamedTuple

from ferrule.codegen.definition import Generated, GeneratedCall
from ferrule.codegen.list_binding import Lists, at_index
from ferrule.codegen.operands import Operand, describe
from ferrule.codegen.results import Results
from ferrule.errors import FerruleError
from ferrule.op import writes
from ferrule.op.buffers import tensor_behind
from ferrule.op.torch_states import is_intercepted_call

_Known = dict[tuple[Operand, ...], GeneratedCall]


class Item(NamedTuple):
    operands: tuple[Operand, ...]  # ends with the outputs, as allocated or resized
    results: Results
    differentiated: bool
    resizes: bool

    def has_work(self) -> bool:
        return 0 not in self.results.shape and self.results.device.type != "meta"


def _check(definition: Generated, values: tuple[Any, ...], known: _Known) -> Item:
    def infer(values: tuple[Any, ...]) -> GeneratedCall:
        if (described := describe(definition.schema, values)) not in known:
            definition.operands(known.setdefault(described, definition.infer(values)))
        return dataclasses.replace(known[described], values=values)

    call, differentiated = definition.checked(values, infer)
    item = Item(call.operands, call.results, differentiated, bool(writes.check_outputs(call)))
    if item.has_work():
        writes.check_memory(call, definition.layouts(call), functools.partial(definition.aliasable, call))
    return item


def is_traced(lists: Lists) -> bool:
    """Whether the calls are being recorded rather than run, so that sizes may be symbols and addresses mean nothing."""
    cells = (tensor_behind(value) for index in range(lists.length) for value in lists.item(index))
    return is_intercepted_call(each for each in cells if each is not None)


def check_items(definition: Generated, lists: Lists) -> list[Item]:
    items: list[Item] = []
    known: _Known = {}  # a model repeats its shapes
    for index in range(lists.length):
        try:
            items.append(_check(definition, lists.item(index), known))
        except FerruleError as error:
            raise at_index(error, index) from None
    return items
