"""A call's arguments in the types that a custom op's schema, and so a saved program, can hold."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_SYMBOLS = torch.SymInt | torch.SymFloat | torch.SymBool


class Packed(NamedTuple):
    """`form` is a JSON list with a word for each argument that the lists hold, and [value] for each constant."""

    form: str
    tensors: list[torch.Tensor]
    integers: list[int]


def constant(value: Any) -> Any:
    """Replaces each symbol with its value, specializing the graph. TypeError if a graph cannot hold the value."""
    if isinstance(value, _SYMBOLS):
        from ferrule.torch_api.symbolic import guard_scalar

        return guard_scalar(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        return tuple(map(constant, value))
    if value is not None and type(value) not in (bool, int, float, str, torch.dtype):
        raise TypeError("A graph's constants are numbers, strings, None and tuples.")
    return value


def pack(arguments: Sequence[Any]) -> Packed:
    form: list[Any] = []
    tensors: list[torch.Tensor] = []
    integers: list[Any] = []
    for value in arguments:
        if isinstance(value, torch.Tensor):
            form.append("tensor")
            tensors.append(value)
        elif isinstance(value, torch.SymFloat):  # as a number, each new value would get a new graph
            form.append("float")
            tensors.append(torch.ones((), dtype=torch.float64, device="cpu").mul(value))
        elif isinstance(value, torch.SymBool):
            form.append("bool")
            integers.append(torch.sym_ite(value, 1, 0))
        elif isinstance(value, torch.SymInt):
            form.append("int")
            integers.append(value)
        else:
            form.append([constant(value)])
    return Packed(json.dumps(form, default=lambda dtype: {"dtype": dtype_name(dtype)}), tensors, integers)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return getattr(torch, value["dtype"])
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


@functools.lru_cache(maxsize=4096)
def _items(form: str) -> tuple[Any, ...]:
    items: tuple[Any, ...] = _decoded(json.loads(form))
    return items


def positions_of(form: str, *words: str) -> list[int]:
    return [position for position, item in enumerate(_items(form)) if item in words]


def unpack(form: str, tensors: Sequence[Any], integers: Sequence[Any], read_floats: bool = True) -> list[Any]:
    """Without `read_floats`, a symbolic float stays in its tensor."""
    tensor, integer = iter(tensors).__next__, iter(integers).__next__
    sources = {
        "tensor": tensor,
        "float": (lambda: tensor().item()) if read_floats else tensor,
        "int": integer,
        "bool": lambda: integer() != 0,
    }
    return [item[0] if isinstance(item, tuple) else sources[item]() for item in _items(form)]
