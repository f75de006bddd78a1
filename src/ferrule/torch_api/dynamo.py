"""Keeps Dynamo out of the Python around the C extension, which it would otherwise compile after a graph break."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame
current_callback = _frames.get_eval_frame_callback  # None unless Dynamo is watching this thread


def hidden_from_dynamo(function: _Function) -> _Function:
    """Also hides every callee. `torch.compiler.disable` would do, but it imports Dynamo and slows every call."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def skipped_by_dynamo(function: _Function) -> _Function:
    """Its callees are still captured."""
    actions = _frames._FrameAction
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function
