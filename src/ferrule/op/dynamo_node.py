"""The one function that Dynamo puts in a graph for any operator. Importing this imports Dynamo."""

from typing import Any

import torch

from ferrule.op import registry


@torch.compiler.allow_in_graph
def call_method(handle: str, method: str, *args: Any) -> Any:
    """Dynamo does not trace into this. Later stages run it on fake or functional tensors, which reach the custom op."""
    return getattr(registry.find(handle), method)(*args)
