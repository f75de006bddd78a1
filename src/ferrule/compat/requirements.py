"""FlashInfer's `backend_requirement` and `supported_compute_capability`. The function's body picks its own kernel."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, TypeVar

from ferrule.backends.binding import Callback, Parameters
from ferrule.backends.dispatcher import Dispatched
from ferrule.backends.needs import Needs
from ferrule.backends.rules import AUTO, Backend, BoundCall, Rules
from ferrule.errors import ArgumentError, BackendError, SettingError
from ferrule.launch.layers import native

BackendSupportedError = BackendError
_UNCHECKED = "the body"  # the back end's name under skip_check, whichever fits
_QUERIES = ("has_backend", "has_backend_choices", "is_backend_supported", "is_compute_capability_supported")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def supported_compute_capability(supported_ccs: Iterable[int]) -> Callable[[_Function], _Function]:
    """Mark a check with the compute capabilities, as in 90, that its back end runs on. No other is implied."""
    listed = list(supported_ccs) if isinstance(supported_ccs, Iterable) else None
    if listed is None or any(isinstance(cc, bool) or not isinstance(cc, int) or not 10 <= cc < 1000 for cc in listed):
        shown = supported_ccs if listed is None else listed
        raise ArgumentError(f"supported_compute_capability takes a list of numbers such as [80, 90], not {shown!r}.")

    def decorate(function: Any) -> Any:
        function._supported_ccs = set(listed)
        function.is_compute_capability_supported = function._supported_ccs.__contains__
        return function

    return decorate


def _needs(own: Any, common: Any) -> Needs:
    """As in FlashInfer, a back end whose check is not marked supports nothing."""
    marked: set[int] = getattr(own, "_supported_ccs", set())
    return Needs(tuple(f"sm_{cc}" for cc in sorted(marked & getattr(common, "_supported_ccs", marked))))


class _Suitable(threading.local):
    """The suitable back ends of this thread's calls that are under way, and of its latest call."""

    def __init__(self) -> None:
        self.open: list[tuple[str, ...]] = []
        self.latest: tuple[str, ...] = ()


def _run_with(suitable: _Suitable, names: tuple[str, ...], body: Any, /, *args: Any, **kwargs: Any) -> Any:
    suitable.open.append(names)
    try:
        return body(*args, **kwargs)
    finally:
        suitable.latest = suitable.open.pop()


@dataclass(frozen=True)
class _Rules(Rules):
    has_choices: bool = True
    suitable: _Suitable = field(default_factory=_Suitable)

    def objection(self, check: Callback | None, call: BoundCall) -> str:
        """FlashInfer's checks answer with any true or false value, and give a reason by raising ValueError."""
        try:
            return "" if check is None or check.ask(call.arguments) else f"{check.role} refuses these arguments"
        except ValueError as error:
            return str(error) or "ValueError"

    def sift(self, call: BoundCall) -> tuple[list[str], dict[str, str]]:
        if not self.has_choices:  # a parameter named `backend` then belongs to the body
            call.backend = self.backends[0].name
        if call.skip_check and call.backend != AUTO:  # the body may know names that have no check
            return [_UNCHECKED], {}
        fitting, refusals = Rules.sift(self, call)
        return fitting or [_UNCHECKED] * call.skip_check, refusals

    def refusal(self, call: BoundCall, refusals: dict[str, str]) -> BackendError:
        if self.has_choices:
            return Rules.refusal(self, call, refusals)
        reason = refusals[call.backend].rstrip(".")
        return BackendError(
            f"{self.name} cannot run this call: {reason}. Change the arguments or the device.", refusals
        )

    def runner(self, name: str, fitting: list[str], call: BoundCall) -> Callable[..., Any]:
        body, names = self.backends[0].run, () if name == _UNCHECKED else tuple(fitting)
        return functools.partial(_run_with, self.suitable, names, body) if call.backend == AUTO else body


@native.choose_natively
class _Required(Dispatched):
    _plan: tuple[_Rules, None]

    def __init__(self, function: Callable[..., Any], rules: _Rules) -> None:
        super().__init__(function, rules)
        # A decorator above this one copies only what is in the instance's dict.
        vars(self).update({query: MethodType(getattr(_Required, query), self) for query in _QUERIES})

    @property
    def suitable_auto_backends(self) -> list[str]:
        """The back ends that fit this thread's latest call with `backend="auto"`, best first."""
        suitable = self._plan[0].suitable
        return list(suitable.open[-1] if suitable.open else suitable.latest)

    def has_backend_choices(self) -> bool:
        return self._plan[0].has_choices

    def has_backend(self, backend: str) -> bool:
        return self.has_backend_choices() and any(each.name == backend for each in self._plan[0].backends)

    def is_backend_supported(self, backend: str, cc: int | None = None) -> bool:
        rules = self._plan[0]
        if not rules.has_choices:
            raise BackendError(f"{rules.name} has no back ends to choose from. Ask is_compute_capability_supported.")
        return self.has_backend(backend) and (cc is None or f"sm_{cc}" in (rules.find(backend).needs.targets or ()))

    def is_compute_capability_supported(self, cc: int) -> bool:
        return any(f"sm_{cc}" in (each.needs.targets or ()) for each in self._plan[0].backends)


def backend_requirement(
    backend_checks: Mapping[str, Callable[..., Any]],
    common_check: Callable[..., Any] | None = None,
    heuristic_func: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Check each call against its `backend` argument before the body runs, and add the keyword `skip_check`."""

    def decorate(function: Callable[..., Any]) -> _Required:
        name = function.__name__
        parameters = Parameters(name, inspect.signature(function))
        if "skip_check" in parameters.names:
            raise SettingError(f"{name}: backend_requirement adds the keyword 'skip_check'. Remove that parameter.")
        if backend_checks and "backend" not in parameters.names:
            raise SettingError(f"{name} has backend_checks, but no parameter named 'backend'. Add one.")
        if not backend_checks and (heuristic_func or not hasattr(common_check, "_supported_ccs")):
            raise SettingError(
                f"{name}: without backend_checks, give a common_check that is marked with "
                "supported_compute_capability, and no heuristic_func."
            )
        backends = tuple(
            Backend(each, function, _needs(check, common_check), Callback(parameters, f"the check of {each!r}", check))
            for each, check in backend_checks.items()
        ) or (Backend(name, function, _needs(common_check, None), None),)
        common = None if common_check is None else Callback(parameters, "common_check", common_check)
        ranking = None if heuristic_func is None else Callback(parameters, "heuristic_func", heuristic_func, leading=1)
        return _Required(function, _Rules(parameters, backends, common, ranking, bool(backend_checks)))

    return decorate
