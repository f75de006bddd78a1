"""The kernel that stands in for PyTorch's, for one overload on one kind of device."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled
from torch._C import _len_torch_dispatch_stack, _set_grad_enabled
from torch.autograd import forward_ad

from ferrule.errors import FerruleError, summarize
from ferrule.log import warn_once
from ferrule.routing.original import Original, Overload
from ferrule.routing.refusals import Refusals
from ferrule.routing.summary import Counts
from ferrule.routing.versions import keeping_versions

MOST_REASONS = 16
INVALID = "PyTorch refuses the call too"
DUAL = "forward-mode differentiation is active"
BYPASSED = "a dispatch mode is being bypassed"
OTHER = "other reasons"


class _State:
    """What an operator or a fallback calls in turn is PyTorch's, and is not counted. That also ends any recursion."""

    __slots__ = ("inside",)

    def __init__(self) -> None:
        self.inside = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.state = _State()  # a slot is written several times faster than a thread's own attribute


_thread = _Thread()


def _hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Around a graph break, Dynamo would trace it like the user's code. Unlike `compiler.disable`, this is free."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


class Route:
    def __init__(self, operator: str, overload: Overload, key: str, function: Callable[..., Any]) -> None:
        self.operator, self.overload, self.key = operator, overload, key
        self._original, self._refusals = Original(overload, key), Refusals()
        self._routed = 0
        self._fallbacks: Counter[str] = Counter()
        self._taken = Counts()
        self.kernel = self._make_kernel(keeping_versions(function, overload.versioned))

    def take_counts(self) -> Counts:
        """Those since the last time. Nothing is reset, so a call in another thread is not lost."""
        before, self._taken = self._taken, Counts(self._routed, dict(self._fallbacks))
        return Counts(self._taken.routed - before.routed, Counter(self._taken.fallbacks) - Counter(before.fallbacks))

    def _make_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        original, refused, find = self._original.call, self._refusals.known, self._refusals.find

        # Every routed call pays for each line of this.
        def kernel(*args: Any, **kwargs: Any) -> Any:
            state = _thread.state
            if state.inside:
                return original(args, kwargs)
            if forward_ad._current_level >= 0:
                return self._fall_back(DUAL, args, kwargs)
            if _len_torch_dispatch_stack():  # the operator would offer itself to the mode, and be sent back
                return self._fall_back(BYPASSED, args, kwargs)
            if refused and (reason := find((*args, *kwargs.values()) if kwargs else args)):
                return self._fall_back(reason, args, kwargs)
            tracking = is_grad_enabled()
            try:
                state.inside = True
                if tracking:  # autograd has recorded the call already, but the inputs still require grad
                    _set_grad_enabled(False)
                result = function(*args, **kwargs)
                self._routed += 1
                return result
            except Exception as error:
                if not self._may_fall_back(error):
                    raise
                refusal = self._describe(error, (*args, *kwargs.values()))
            finally:
                state.inside = False
                if tracking:
                    _set_grad_enabled(True)
            # Outside the handler, so that an error of PyTorch's does not have ferrule's chained to it.
            return self._fall_back_first(*refusal, args, kwargs)

        _hide_from_dynamo(kernel)
        return kernel

    def _may_fall_back(self, error: Exception) -> bool:
        """A fault in the operator may have left an argument half written, and a want of memory may pass."""
        passing = isinstance(error, torch.OutOfMemoryError | MemoryError | Warning)
        return isinstance(error, FerruleError) or not (self.overload.writes or passing)

    def _describe(self, error: Exception, values: tuple[Any, ...]) -> tuple[str, bool, tuple[Any, Any]]:
        expected = isinstance(error, FerruleError)
        reason = summarize(error)
        return reason.partition(": ")[2] if expected else reason, expected, self._refusals.keys(values, error)

    def _count(self, reason: str) -> None:
        known = reason in self._fallbacks or len(self._fallbacks) < MOST_REASONS
        self._fallbacks[reason if known else OTHER] += 1

    def _fall_back(self, reason: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if reason:
            self._count(reason)
        state = _thread.state
        try:
            state.inside = True
            return self._original.call(args, kwargs)
        finally:
            state.inside = False

    def _fall_back_first(
        self, reason: str, expected: bool, keys: tuple[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            result = self._fall_back(None, args, kwargs)
        except Exception:
            self._count(INVALID)
            raise
        self._count(reason)
        self._refusals.remember(*keys, reason)
        if not expected:
            message = f"{self.operator} failed on a call of {self.overload.name}, so PyTorch's kernel ran: {reason}"
            warn_once(("route", self.overload.name), message)
        return result
