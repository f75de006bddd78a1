"""The driver that selects a kernel's config or a function's back end, as the mode allows.

In order: a winner in memory or in the store, a fallback if nothing may be timed, and otherwise a tuning under the
problem's lease. `config_selector.py` and `backends/backend_selector.py` supply the steps that differ.
"""

import abc
import functools
from typing import ClassVar, Generic, TypeVar

import torch

from ferrule import log
from ferrule.settings import current
from ferrule.store.records import History, Problem, Winner
from ferrule.triton_api import Config
from ferrule.tune.candidates import Candidate
from ferrule.tune.contest import Contest, Task, is_up_to_date
from ferrule.tune.coordination import TuningLease, exclusive_lease
from ferrule.tune.request import FOR_EVER, Selection, TuneRequest
from ferrule.tune.scratch import CannotTuneError

_MAX_BACKOFF = 1 << 16
ADOPTED = "another process"
R = TypeVar("R", bound=TuneRequest)


def is_deterministic() -> bool:
    return current().mode == "deterministic" or torch.are_deterministic_algorithms_enabled()


class Selector(abc.ABC, Generic[R]):
    _UNTUNED: ClassVar[str]  # describes a fallback in a warning; formatted with the config's values
    _FIRST_BACKOFF: ClassVar[int]  # the calls that go by before the first retry of a tuning

    def __init__(self) -> None:
        self._backoff: dict[Problem, int] = {}

    @abc.abstractmethod
    def _identity(self, request: R) -> tuple[str, str, str]:
        """The `search`, `checked` and `order` of a `Task`. A stored winner with other values is tuned again."""

    @abc.abstractmethod
    def _cached(self, request: R) -> Config | None:
        """The winner in memory."""

    @abc.abstractmethod
    def _look_up(self, request: R) -> Selection | None:
        """A selection that needs no timing, from memory or the store."""

    @abc.abstractmethod
    def _fallback(self, request: R, why: str, uses: int = FOR_EVER, stored: Config | None = None) -> Selection:
        """A selection without timing: `stored` if it can run the call, or else the first of `request.preferred`."""

    @abc.abstractmethod
    def _must_postpone(self, request: R) -> str | None:
        """Why this call cannot run trials, though a later one may. An empty reason is not reported."""

    @abc.abstractmethod
    def _benchmark(self, request: R, lease: TuningLease) -> tuple[Contest, Candidate]:
        """Time and verify the candidates. Returns the finished contest and its winner."""

    @abc.abstractmethod
    def _in_background(self, request: R) -> Selection:
        """Handle a miss in background mode."""

    def _resolve(self, request: R) -> Selection:
        if selection := self._look_up(request):
            return selection
        if current().mode == "frozen":
            return self._fallback(request, "frozen", stored=request.frozen_winner())
        if (why := self._must_postpone(request)) is not None:
            return self._fallback(request, why, uses=0)
        if request.known.rule.fatal.keys() >= request.allowed.keys():  # more likely the arguments were at fault
            return self._fallback(request, "every config has ended a process")
        try:
            return self._run_trials(request)
        except CannotTuneError as error:
            reason = str(error).partition("\n")[0].rstrip(".")
        name, selection = request.problem.family.kernel, self._fallback(request, "cannot tune", self._back_off(request))
        untuned = self._UNTUNED.format_map(selection.config.kwargs)
        log.warn_once(("cannot tune", name), f"{name} runs on {untuned}, because {reason}.")
        return selection

    def _back_off(self, request: R) -> int:
        """Exponential back-off, counted in calls: memory or disk space may come free."""
        last = self._backoff.get(request.problem)
        uses = self._backoff[request.problem] = self._FIRST_BACKOFF if last is None else min(2 * last + 1, _MAX_BACKOFF)
        return uses

    def is_in_background(self) -> bool:
        return current().mode == "background"

    def _history(self, request: R) -> History | None:
        """None in background mode, where a call never waits for the database."""
        return None if self.is_in_background() else request.known.history(request.problem)

    def _accepted(self, request: R, stored: Winner | None) -> Config | None:
        """The live config for a stored winner, if that winner is still eligible and needs no new search or check."""
        if stored is None:
            return None
        disputed = request.known.rule.is_disputed()
        is_current = is_up_to_date(stored, *self._identity(request), in_order=disputed)
        is_usable = is_current or (current().mode == "frozen" and not disputed)
        if is_usable and request.known.may_serve(request.problem, stored, exact=request.is_exact):
            return request.allowed.get(stored.config) or request.declared.get(stored.config)
        return None

    def _task(self, request: R) -> Task:
        problem, rule = request.problem, request.known.rule
        withheld, in_order = rule.barred(request.allowed, problem, exact=request.is_exact), rule.is_disputed(problem)
        return Task(problem, request.allowed, *self._identity(request), rule.fatal, withheld, in_order, request.known)

    def _run_trials(self, request: R) -> Selection:
        if self.is_in_background():
            return self._in_background(request)
        return self._tune(request) or self._resolve(request)

    def _tune(self, request: R) -> Selection | None:
        """None if another thread or process finished first, whose winner is then cached."""
        with exclusive_lease(request.problem, functools.partial(self._accepted, request)) as lease:
            request.known.learn_history(request.problem, lease.history)
            if self._cached(request) or self._adopt(request, lease.theirs):
                return None
            request.device.synchronize()  # an earlier kernel's fault must not be blamed on a candidate
            contest, winner = self._benchmark(request, lease)
            if self._adopt(request, contest.overtaken_by(winner), request.elapsed):
                return None
            return self._conclude(request, contest, winner, "tuned", request.elapsed)

    def _adopt(self, request: R, theirs: Winner | None, seconds: float | None = None) -> bool:
        """Take another process's winner, if it is acceptable."""
        if config := self._accepted(request, theirs):
            request.known.learn(request.problem, (), theirs)
            self._settle(request, config, ADOPTED, seconds)
        return config is not None

    def _conclude(self, request: R, contest: Contest, winner: Candidate, source: str, seconds: float) -> Selection:
        request.known.learn(request.problem, (), contest.outcome)
        if not contest.is_complete:
            request.announce(winner.config, f"{source}, in part", seconds)
            return Selection(winner.config, self._back_off(request))
        return self._settle(request, winner.config, source, seconds)

    def _settle(self, request: R, config: Config, source: str, seconds: float | None = None) -> Selection:
        """Make a winner final for this process."""
        self._backoff.pop(request.problem, None)
        request.announce(config, source, seconds)
        return Selection(config)
