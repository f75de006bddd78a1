"""Which implementations can run a call, best first, and why the others cannot. Dynamo traces this.

In order: the common check, each back end's needs, its own check, and the ranking function.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ferrule.backends.binding import Callback, Parameters, place_of
from ferrule.backends.needs import Needs
from ferrule.errors import BackendError, SettingError, suggest

AUTO = "auto"
OPTIONS = ("backend", "skip_check")


@dataclass(frozen=True)
class Backend:
    name: str
    run: Callable[..., Any]
    needs: Needs
    check: Callback | None
    defaults: tuple[str, ...] = ()  # the declaration's defaults that `run` lacks


class BoundCall:
    """One call, bound to the declaration. `args` and `kwargs` are passed to the back end."""

    def __init__(self, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        own = parameters.names
        self.args, self.kwargs = args, {k: v for k, v in kwargs.items() if k not in OPTIONS or k in own}
        self.arguments = parameters.bind(args, self.kwargs)
        self.backend = self.arguments["backend"] if "backend" in own else kwargs.get("backend", AUTO)
        self.skip_check = bool(kwargs.get("skip_check", False))
        self.place = place_of(self.arguments)


@dataclass(frozen=True)
class Rules:
    """Immutable: registering a back end makes a new instance."""

    parameters: Parameters
    backends: tuple[Backend, ...]
    check: Callback | None
    rank: Callback | None

    @property
    def name(self) -> str:
        return self.parameters.owner

    @property
    def callbacks(self) -> list[Callback]:
        return [each for each in (self.check, self.rank, *(backend.check for backend in self.backends)) if each]

    def find(self, name: Any) -> Backend:
        for backend in self.backends:
            if isinstance(name, str) and backend.name == name:
                return backend
        known = [AUTO, *(backend.name for backend in self.backends)]
        raise BackendError(f"{self.name} has no back end {name!r}. {suggest(str(name), known)}")

    def objection(self, check: Callback | None, call: BoundCall) -> str:
        """The check's reason to refuse the call, or "". An exception in the check reaches the caller."""
        verdict = None if check is None else check.ask(call.arguments)
        if check is None or verdict is None:
            return ""
        if isinstance(verdict, str):
            return verdict
        is_tensor = isinstance(verdict, torch.Tensor) and verdict.dtype == torch.bool and verdict.dim() == 0
        if not is_tensor and not isinstance(verdict, (bool, torch.SymBool, numpy.bool_)):
            raise SettingError(
                f"{self.name}: {check.role} returned a value of type {type(verdict).__name__}. "
                "Return True or None to accept the call, and a reason or False to refuse it."
            )
        return "" if verdict else f"{check.role} refuses these arguments"

    def sift(self, call: BoundCall) -> tuple[list[str], dict[str, str]]:
        """The back ends that fit, best first, and the refusals of the others."""
        automatic = isinstance(call.backend, str) and call.backend == AUTO
        entered = self.backends if automatic else (self.find(call.backend),)
        if call.skip_check and not automatic:
            return [entered[0].name], {}
        common = "" if call.skip_check else self.objection(self.check, call)
        fitting, refusals = [], {}
        for backend in entered:
            if reason := common or backend.needs.unmet(call.place) or self.objection(backend.check, call):
                refusals[backend.name] = reason
            else:
                fitting.append(backend.name)
        if not automatic or self.rank is None or not fitting:
            return fitting, refusals
        ranked = self.rank.ask(call.arguments, list(fitting))
        if not isinstance(ranked, (list, tuple)) or any(name not in fitting for name in ranked):
            raise SettingError(
                f"{self.name}: {self.rank.role} must return a list of some of {fitting}, not {ranked!r}."
            )
        refusals.update({name: f"{self.rank.role} leaves it out" for name in fitting if name not in ranked})
        return list(dict.fromkeys(ranked)), refusals

    def refusal(self, call: BoundCall, refusals: dict[str, str]) -> BackendError:
        if not refusals:
            return BackendError(f"{self.name} has no back ends. Add one with @{self.name}.register(...).")
        if call.backend != AUTO:
            reason = refusals[call.backend].rstrip(".")
            message = f"{self.name}: the back end {call.backend!r} cannot run this call: {reason}."
            return BackendError(f"{message} Change the arguments, or pass backend='auto'.", refusals)
        lines = [f"  {name}: {reason}" for name, reason in refusals.items()]
        advice = "Change the arguments or the device to suit one of them."
        return BackendError("\n".join([f"{self.name}: no back end can run this call.", *lines, advice]), refusals)

    def runner(self, name: str, fitting: list[str], call: BoundCall) -> Callable[..., Any]:
        """The back end with its missing defaults bound. It suits any call that passes the same parameters alike."""
        backend, given = self.find(name), (*self.parameters.positional[: len(call.args)], *call.kwargs)
        missing = {each: self.parameters.defaults[each] for each in backend.defaults if each not in given}
        return functools.partial(backend.run, **missing) if missing else backend.run
