"""Shows a call over lists to `torch.compile` as the operator's call on each item. Importing this imports Dynamo."""

from typing import Any

import torch

from ferrule.generate import handles
from ferrule.generate.lists.arguments import bind_lists, in_turn


@torch.compiler.allow_in_graph
def call(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    calls = handles.find(handle)
    return in_turn(calls, calls.schema, bind_lists(calls.schema, args, kwargs))
