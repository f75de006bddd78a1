"""The kernel that stands in for PyTorch's, for one overload on one kind of device."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ferrule.errors import FerruleError, summarize
from ferrule.launch.layers import native
from ferrule.log import warn_once
from ferrule.ops.direct import direct_calls
from ferrule.routing import refusals, wrapping
from ferrule.routing.original import Overload
from ferrule.summary import Counts
from ferrule.torch_api import autograd, modes
from ferrule.torch_api.abi import address_of
from ferrule.torch_api.dynamo import current_callback, hidden_from_dynamo

MOST_REASONS = 16
INVALID = "PyTorch refuses the call too"
DUAL = "forward-mode differentiation is active"
BYPASSED = "a dispatch mode is being bypassed"
OTHER = "other reasons"


class _Refusal(NamedTuple):
    reason: str
    expected: bool
    outline: int
    details: Hashable


class Route(native.Route):
    """csrc/routes.c serves the calls, and calls these methods for errors and for new reasons to fall back."""

    def __init__(self, operator: str, overload: Overload, key: str, function: Callable[..., Any]) -> None:
        self.operator, self.overload = operator, overload
        self._refusals, self._taken = refusals.Refusals(), Counts()
        self._fallbacks: dict[str, int] = {}
        wrapping.templates()
        direct = direct_calls(function)
        super().__init__(
            function=function,
            direct=direct.operators,
            selector=direct.selector,
            in_place=direct.in_place,
            original=overload.present_kernel(key),
            wrap=wrapping.wrap,
            operands=overload.operands,
            written=overload.versioned,
            refused=self._refusals.known,
            fallbacks=self._fallbacks,
            forward_ad=autograd.FORWARD_AD,
            dual=DUAL,
            bypassed=BYPASSED,
            mode_count=modes.dispatch_mode_count,
            dynamo_callback=current_callback,
            set_versions=autograd.set_versions,
            grad_mode=(address_of("grad_mode_is_enabled"), address_of("grad_mode_set_enabled")),
        )

    def take_counts(self) -> Counts:
        """The counts since the last call. The counters are never reset, so another thread's calls are not lost."""
        before, self._taken = self._taken, Counts(self.routed, dict(self._fallbacks))
        return Counts(self._taken.routed - before.routed, Counter(self._taken.fallbacks) - Counter(before.fallbacks))

    @hidden_from_dynamo
    def serve_hidden(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.serve(*args, **kwargs)

    def count(self, reason: str) -> None:
        if reason not in self._fallbacks and len(self._fallbacks) >= MOST_REASONS:
            reason = OTHER
        self._fallbacks[reason] = self._fallbacks.get(reason, 0) + 1

    def reason_by_layout(
        self, reasons: dict[Hashable, str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        return reasons.get(refusals.details((*args, *kwargs.values())))

    def describe(self, error: BaseException, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Refusal | None:
        """None re-raises the error: a failure may have half written an argument, and out-of-memory may pass."""
        expected = isinstance(error, FerruleError)
        passing = isinstance(error, torch.OutOfMemoryError | MemoryError | Warning)
        if not isinstance(error, Exception) or (not expected and (self.overload.writes or passing)):
            return None
        reason, values = summarize(error), (*args, *kwargs.values())
        # Taken now, since PyTorch's kernel may resize an output.
        details = None if refusals.holds_for_any_layout(values, error) else refusals.details(values)
        return _Refusal(
            reason.partition(": ")[2] if expected else reason, expected, self.outline(*args, **kwargs), details
        )

    def fall_back_first(self, refusal: _Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason, expected, outline, details = refusal
        try:
            result = self.call_original(*args, **kwargs)
        except Exception:
            self.count(INVALID)
            raise
        self.count(reason)
        self._refusals.remember(outline, details, reason)
        if not expected:
            message = f"{self.operator} failed on a call of {self.overload.name}, so PyTorch's kernel ran: {reason}"
            warn_once(("route", self.overload.name), message)
        return result
