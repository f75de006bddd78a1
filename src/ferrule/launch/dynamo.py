"""Keeps Dynamo out of the Python around the C extension, which it would otherwise compile after a graph break."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
frames: Any = torch._C._dynamo.eval_frame


def hidden_from_dynamo(function: _Function) -> _Function:
    """So is all that it calls. `torch.compiler.disable` would do, but it imports Dynamo and slows every call."""
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
