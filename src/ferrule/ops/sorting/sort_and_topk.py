"""`sort` and `topk`, with PyTorch's signatures."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ferrule.errors import ArgumentError
from ferrule.ops.groups import Group
from ferrule.ops.sorting.definition import TOO_LONG, Sorting

group = Group("Sorting")
_SORT, _TOPK = Sorting("sort", "descending"), Sorting("topk", "largest")
_SORT_HANDLE, _TOPK_HANDLE = _SORT.handle, _TOPK.handle  # Dynamo cannot read attributes of a native table


def _outputs(name: str, out: Any) -> Any:
    if out is None:
        return None, None
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ArgumentError(f"{name}: out must be a pair of tensors, for the values and the indices.")
    return out[0], out[1]


def _traced(handle: str, arguments: tuple[Any, ...], outputs: Any) -> Any:
    from ferrule.op.dynamo_node import call_method

    return call_method(handle, "fill", arguments, outputs)


@group.function(exceptions=["It is always stable.", TOO_LONG])
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False, out: Any = None
) -> Any:
    outputs = _outputs("sort", out)
    if out is not None and outputs[0] is input:  # the kernels read the input while they write
        input = input.clone()
    arguments = input, None, dim, descending
    found = _traced(_SORT_HANDLE, arguments, outputs) if is_dynamo_compiling() else _SORT.fill(arguments, outputs)
    return torch.return_types.sort(found)


@group.function(exceptions=["The result is always sorted. On a GPU, ties go to the lowest index.", TOO_LONG])
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: Any = None) -> Any:
    if k is None:
        raise ArgumentError("topk: k must be a whole number, not None.")
    arguments, outputs = (input, k, dim, largest), _outputs("topk", out)
    found = _traced(_TOPK_HANDLE, arguments, outputs) if is_dynamo_compiling() else _TOPK.fill(arguments, outputs)
    return torch.return_types.topk(found)
