"""The steps of `tune/selector.py` that are specific to back ends, for functions with `race=True`."""

import contextlib
import itertools
import json
import time
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ferrule import log
from ferrule.backends.binding import all_leaves
from ferrule.backends.race import Race
from ferrule.backends.race_key import GRADIENTS, Fact, RaceOptions, facts_of, family_of, numbers_in, problem_of
from ferrule.backends.rules import BoundCall, Rules
from ferrule.backends.trials import Trials
from ferrule.backends.verification import MajorityVote
from ferrule.errors import BackendError
from ferrule.hardware import properties
from ferrule.hardware.runtime import CPU, Device, gpu
from ferrule.launch import activity, tensors
from ferrule.settings import current, generation
from ferrule.store.records import Problem, Timing, to_json
from ferrule.torch_api.constants import constant_when_traced
from ferrule.triton_api import Config
from ferrule.triton_api.code import digest_of
from ferrule.triton_api.guards import Guard
from ferrule.tune.candidates import Candidate
from ferrule.tune.check_names import check_name
from ferrule.tune.coordination import TuningLease
from ferrule.tune.crash_log import CrashLog
from ferrule.tune.family_cache import FamilyCache
from ferrule.tune.request import FOR_EVER, Selection, TuneRequest
from ferrule.tune.selector import Selector, is_deterministic

_ADVICE = "Fix one, or give dispatch tolerance= or scratch= if the difference is as intended."

_serial = itertools.count()
_live: "weakref.WeakValueDictionary[str, BackendSelector]" = weakref.WeakValueDictionary()


class BackendSelection(NamedTuple):
    name: str
    uses: int = FOR_EVER  # how many more calls the fast path may serve with this back end
    guards: tuple[Guard, ...] = ()
    reason: str = "the first that fits"  # for `explain`


@dataclass(frozen=True)
class _Request(TuneRequest):
    declaration: Any
    call: Any  # a BoundCall, or None if nothing may run
    with_gradients: bool

    def announce(self, config: Config, source: str, seconds: float | None = None) -> None:
        if seconds is not None:
            shown = f"backend={config.kwargs['backend']}"
            log.logger.info("%s %s: %s (raced, %.2f s)", self.problem.family.kernel, self.shown_key, shown, seconds)
            activity.listener.chose(self.declaration, self.shown_key, shown, "raced", seconds)

    def all_rejected(self, rejections: dict[str, Timing]) -> Exception:
        reasons = {each.kwargs["backend"]: rejections[text].reason for text, each in self.allowed.items()}
        heading = f"{self.problem.family.kernel}: every back end that fits has been wrong for {self.shown_key}."
        lines = [f"  {name}: {reason}" for name, reason in reasons.items()]
        return BackendError("\n".join([heading, *lines, _ADVICE]), reasons)


def _device(place: Any) -> Device | None:
    found = properties.device(place)
    return CPU if found.vendor == "cpu" else gpu(torch.device(found.name).index) if found.model else None


def _is_abstract(call: BoundCall) -> bool:
    """Whether a run would be traced or transformed, or a tensor has no plain memory to copy."""
    found = [value for _, value in all_leaves(call.arguments) if isinstance(value, torch.Tensor)]
    return any(active() for active in tensors.INTERCEPTORS) or any(
        each.is_meta or each.is_nested or each.layout != torch.strided or tensors.is_intercepted(each) for each in found
    )


@constant_when_traced
def _known_backend(handle: str, place: Any, facts: tuple[Fact, ...] | None, fitting: tuple[str, ...]) -> str:
    return _live[handle].select(place, facts, list(fitting)).name


class BackendSelector(Selector[_Request]):
    _UNTUNED = "{backend!r} without a race"
    _FIRST_BACKOFF = 1

    def __init__(self, rules: Rules, options: RaceOptions, declaration: Any) -> None:
        super().__init__()
        self.options, self._rules, self._declaration = options, rules, declaration
        self._configs = {b.name: (to_json({"backend": b.name}), Config({"backend": b.name})) for b in rules.backends}
        self._families: dict[tuple[int, str], FamilyCache] = {}
        self._handle = f"{rules.name}#{next(_serial)}"
        _live[self._handle] = self

    def _has_these_options(self, problem: Problem) -> bool:
        """A verdict that was reached under another tolerance, say, no longer counts."""
        return bool(json.loads(to_json(self.options.constants)).items() <= json.loads(problem.constants).items())

    def _known(self, device: Device) -> FamilyCache:
        now = generation(), device.model
        if not (known := self._families.get(now)):
            family, module = family_of(self._rules, device), self._declaration.__module__
            known = FamilyCache(family, module, relevant=self._has_these_options)
            self._families = {**{at: each for at, each in self._families.items() if at[0] == now[0]}, now: known}
        return known

    def traced(self, call: BoundCall, fitting: list[str]) -> str:
        """Dynamo traces this. A graph with dynamic sizes cannot take the winner for one size."""
        from ferrule.torch_api.symbolic import has_static_value

        facts = facts_of(self.options.key, call.arguments)
        is_static = all([has_static_value(number) for number in numbers_in(facts)])  # noqa: C419
        return _known_backend(self._handle, call.place, facts if is_static else None, tuple(fitting))

    def select(
        self, place: Any, facts: tuple[Fact, ...] | None, fitting: list[str], call: BoundCall | None = None
    ) -> BackendSelection:
        """Without `call`, no back end runs. `facts` is None for dynamic sizes."""
        if len(fitting) == 1 or not (device := _device(place)):
            return BackendSelection(fitting[0])
        started, known, reason = time.perf_counter(), self._known(device), "the first that fits"
        guard = known.rule.guard()  # taken first, so that a verdict which arrives meanwhile breaks it
        allowed = dict(self._configs[name] for name in fitting)
        if facts is None or not all(isinstance(number, int) for number in numbers_in(facts)):
            selection = Selection(allowed[known.rule.ranked(allowed, None)[0]])
        else:
            problem = problem_of(known.family, self.options, facts)
            problem = problem if len(allowed) == len(self._configs) else problem.narrowed(allowed)
            common = device, known, problem, allowed, allowed, started
            request = _Request(*common, self._declaration, call, GRADIENTS in facts)
            if is_deterministic():
                selection = Selection(request.ranked()[0])
            else:
                selection, reason = (self._resolve(request), "") if call else self._without_racing(request)
        name = selection.config.kwargs["backend"]
        known.rule.announce_dispute(repr(name), _ADVICE)
        return BackendSelection(name, selection.uses, (guard,), reason)

    def _without_racing(self, request: _Request) -> tuple[Selection, str]:
        if not (selection := self._look_up(request)):
            return self._fallback(request, ""), "until there is a race"
        disputed = request.known.winners[request.problem].is_disputed
        return selection, "the first that runs, as they disagreed in a race" if disputed else "the winner of a race"

    def _identity(self, request: _Request) -> tuple[str, str, str]:
        return "race", check_name(None), digest_of(list(request.allowed))

    def _cached(self, request: _Request) -> Config | None:
        return self._accepted(request, request.known.winners.get(request.problem))

    def _look_up(self, request: _Request) -> Selection | None:
        if not (config := self._cached(request)) and (history := self._history(request)):
            request.known.learn(request.problem, (), history.winner)
            config = self._accepted(request, history.winner)
        return Selection(config) if config else None

    def _fallback(self, request: _Request, why: str, uses: int = FOR_EVER, stored: Config | None = None) -> Selection:
        # Another key's winner may have no backward.
        return Selection(stored or request.preferred(borrow=not request.with_gradients)[0], uses)

    def _must_postpone(self, request: _Request) -> str | None:
        if current().mode == "background":  # no later call races either
            return None
        with request.device.made_current(), request.device.beside_captures():
            return "" if request.device.is_capturing() or _is_abstract(request.call) else None

    def _in_background(self, request: _Request) -> Selection:
        """Never races: a back end's first run may compile for longer than any slice of a call."""
        name, selection = self._rules.name, self._fallback(request, "")
        if request.problem not in request.known.winners:
            used = selection.config.kwargs["backend"]
            skipped = f"{name}: back ends are not raced in background mode, so {used!r} is used."
            log.warn_once(("background", name), f"{skipped} Run the call once with FERRULE_MODE=tune.")
        return selection

    def _tune(self, request: _Request) -> Selection | None:
        with request.device.made_current(), request.device.beside_captures():
            return super()._tune(request)

    def _benchmark(self, request: _Request, lease: TuningLease) -> tuple[Race, Candidate]:
        call, race = request.call, Race(self._task(request), lease.history, lease.record)
        fitting = [config.kwargs["backend"] for config in request.allowed.values()]
        runners = {c: self._rules.runner(name, fitting, call) for c, name in zip(race.candidates, fitting, strict=True)}
        dtypes = [value.dtype for _, value in all_leaves(call.arguments) if isinstance(value, torch.Tensor)]
        with (
            # A first run may compile or tune for any length of time, so a slow one is not taken for a hang.
            contextlib.closing(CrashLog(request.problem.family, has_deadline=False)) as crash_log,
            Trials(self._rules.name, call, self.options, request.device, runners, crash_log) as trials,
        ):
            vote = MajorityVote(trials, self.options, dtypes)
            return race, race.run(trials, vote, with_gradients=request.with_gradients)
