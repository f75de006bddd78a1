"""Lets `torch.compile` take facts about the machine as constants. It does not import torch."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo to set this one attribute."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
