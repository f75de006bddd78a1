"""The trace that a thread's symbols report to: an export's, or the recording of a launch plan."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from ferrule.errors import ExportError
from ferrule.symbolic.expressions import Node
from ferrule.torch_api.modes import disable_torch_function

OWN_PACKAGES = ("ferrule", "triton", "torch")
_OPERATOR_PACKAGES = ("ferrule.attention.", "ferrule.gemm.", "ferrule.ops.", "ferrule.quant.")


class _Thread(threading.local):
    trace: "Trace | None" = None


_thread = _Thread()


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def frame_outside(packages: tuple[str, ...], frame: FrameType | None) -> FrameType | None:
    """The nearest frame, starting from this one, that belongs to none of the packages."""
    while frame and package_of(frame) in packages:
        frame = frame.f_back
    return frame


def operator_around(frame: FrameType) -> str:
    """The name of the public operator through which the user's code reached this frame, or "" if there is none."""
    name = ""
    for each, _ in traceback.walk_stack(frame):
        if package_of(each) not in OWN_PACKAGES:
            break
        function = each.f_code.co_qualname
        if each.f_globals["__name__"].startswith(_OPERATOR_PACKAGES) and function.isidentifier() and function[0] != "_":
            name = function
    return name


class Inexpressible(BaseException):
    """Python did something that a plan cannot repeat. The traced code's own `except Exception` must not hide that."""

    def __init__(self, what: str, frame: FrameType | None = None) -> None:
        inner = frame or sys._getframe(1)
        if operator := operator_around(inner):
            what += f", in {operator}"
        if frame := frame_outside(OWN_PACKAGES, inner):
            what += f" ({os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})"
        super().__init__(what)


class Trace:
    """One run of Python code on symbols. It decides each branch, and records the conditions that it assumed."""

    def __init__(self) -> None:
        self.origin: object = None  # identifies the run, so that a tensor from an earlier one is noticed
        self.conversions: list[tuple[FrameType, int, Inexpressible]] = []  # see `Symbol.__index__`
        self.made_text: Inexpressible | None = None  # see `Symbol.__format__`

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        before, _thread.trace = _thread.trace, self
        try:
            yield
        finally:
            _thread.trace = before

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For work on ordinary or fake tensors, in the middle of a run."""
        _thread.trace = None
        try:
            with disable_torch_function():
                yield
        finally:
            _thread.trace = self

    def holds(self, condition: Node) -> bool:
        """Decides a branch on the condition."""
        raise NotImplementedError

    def require(self, condition: Node, why: str = "", shown: Node | None = None) -> None:
        """Refuses the calls for which the condition fails."""
        raise NotImplementedError

    def known(self, node: Node) -> Any:
        """The node's value if the branches so far fix it, and otherwise None."""
        return node.value if node.is_constant else None

    def listed(self, node: Node) -> list[Any] | None:
        """The values that `pin` could give, if there are few."""
        raise NotImplementedError

    def pin(self, node: Node, name: str) -> Any:
        """Takes a branch on which the node has one value, and returns that value."""
        raise NotImplementedError

    def typical(self, node: Node) -> Any:
        """The node's value in some call that is traced."""
        raise NotImplementedError

    def aside(self, work: Callable[[], object]) -> None:
        """Runs work whose branches do not affect the code after it."""
        work()

    def merged(self, work: Callable[[], Node], default: Node) -> Node:
        """The result of `work`. A trace that follows every branch joins the results into one expression."""
        return work()

    def allocate(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        """A new tensor, whose strides leave no gaps."""
        raise NotImplementedError

    def fill(self, tensor: Any, value: Any) -> Any:
        raise Inexpressible("it fills a tensor")

    def copy(self, tensor: Any, source: Any) -> Any:
        raise Inexpressible("it copies a tensor")

    def intercept(self, table: Any, *call: Any) -> Any:
        """Takes the place of a native table's `resolve`, for a call of an operator or a kernel."""
        raise Inexpressible("it calls a kernel or an operator")


# The thread's trace, or None. It has no Python frame, since the extension asks on every call of an operator.
active: Callable[[], Trace | None] = functools.partial(getattr, _thread, "trace")


def current() -> Trace:
    if (trace := _thread.trace) is None:
        raise ExportError("A value from an export's tracing was kept, by a cache perhaps, and is used outside it.")
    return trace
