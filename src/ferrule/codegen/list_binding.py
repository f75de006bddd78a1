"""Binds the arguments of a foreach call, and splits them into one call per item."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ferrule.codegen.operands import bind, python_number
from ferrule.codegen.schema import Schema
from ferrule.errors import ArgumentError, FerruleError, OperandError
from ferrule.symbolic.symbols import is_symbol, mapped


class Lists(NamedTuple):
    """The operands of a foreach call. An *item* is the operands at one list index."""

    values: tuple[Any, ...]  # the inputs, then each output or None
    listed: tuple[bool, ...]  # for each value, whether it is a tuple with one entry per item
    length: int

    def item(self, index: int) -> tuple[Any, ...]:
        return tuple(value[index] if listed else value for value, listed in zip(self.values, self.listed, strict=True))


def bind_lists(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lists:
    if len(schema.outputs) == 1 and isinstance(kwargs.get("out"), list | tuple):
        kwargs = {**kwargs, "out": (kwargs["out"],)}  # one list, rather than one value for each output
    return lists_of(schema, bind(schema, args, kwargs))


def lists_of(schema: Schema, operands: Sequence[Any]) -> Lists:
    values, listed, count = list(operands), [], len(schema.inputs)
    first = None
    for position, value in enumerate(values):
        is_list = isinstance(value, list | tuple) and (position >= count or schema.inputs[position].role != "constant")
        listed.append(is_list)
        if is_list:
            values[position] = tuple(value)
            first = position if first is None else first
            if len(value) != len(values[first]):
                raise OperandError(
                    f"{schema.name}: the lists must have the same length, but {schema.operand_name(first)!r} has "
                    f"{len(values[first])} item(s) and {schema.operand_name(position)!r} has {len(value)}."
                )
        elif position >= count and value is not None:
            name = schema.operand_name(position)
            raise ArgumentError(f"{schema.name}: foreach needs a list for {name!r}, not {type(value).__name__}.")
    if first is None:
        raise ArgumentError(f"{schema.name}: foreach needs at least one list. Call the operator itself on tensors.")
    return Lists(tuple(values), tuple(listed), len(values[first]))


def with_python_numbers(schema: Schema, lists: Lists) -> Lists | None:
    """The operands with Python's numbers in place of NumPy's, or None if there are none to replace."""

    def converted(value: Any) -> Any:
        if not is_symbol(value) and (plain := python_number(value)) is not value:
            replaced.append(value)
            return plain
        return value

    replaced: list[Any] = []
    pairs = zip(schema.inputs, lists.values, strict=False)
    inputs = [value if each.role == "constant" else mapped(converted, value) for each, value in pairs]
    return lists._replace(values=(*inputs, *lists.values[len(inputs) :])) if replaced else None


def at_index(error: FerruleError, index: int) -> FerruleError:
    return type(error)(f"{error} (At index {index} of the lists.)")


def call_item(operator: Callable[..., Any], schema: Schema, values: Sequence[Any]) -> tuple[Any, ...]:
    """Calls the operator on one item, and returns a tuple of its outputs."""
    count = len(schema.inputs)
    found = operator(*values[:count], **{f"out{index}": output for index, output in enumerate(values[count:])})
    return found if len(schema.outputs) > 1 else (found,)


def returned(outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def in_turn(operator: Callable[..., Any], schema: Schema, lists: Lists) -> Any:
    found = [call_item(operator, schema, lists.item(index)) for index in range(lists.length)]
    return returned([[each[output] for each in found] for output in range(len(schema.outputs))])
