"""Chooses among the back ends that fit: from memory, the store, a race, or a neighbour, as the mode allows."""

import itertools
import time
import weakref
from dataclasses import dataclass
from typing import Any, cast

import torch

from ferrule import log
from ferrule.backends.arguments import all_leaves
from ferrule.backends.rules import Request, Rules
from ferrule.backends.terms import GRADIENTS, Fact, Terms, facts_of, family_of, numbers_in, problem_of
from ferrule.backends.trials import Trials
from ferrule.backends.verdict import Jury, differentiable, name_of
from ferrule.errors import TuningError
from ferrule.hardware import properties
from ferrule.hardware.devices import CPU, Device, gpu
from ferrule.hardware.tracing import constant_when_traced
from ferrule.launch import activity, tensors
from ferrule.launch.launcher import react
from ferrule.settings import current, generation
from ferrule.store.records import History, Problem, Winner, to_json
from ferrule.triton_api import Config
from ferrule.tune import racing
from ferrule.tune.agreement import sole_turn
from ferrule.tune.bench import OwnCall
from ferrule.tune.candidates import Candidate
from ferrule.tune.chooser import is_deterministic
from ferrule.tune.neighbours import Neighbours
from ferrule.tune.question import FOR_EVER
from ferrule.tune.snapshots import CannotTuneError

_SEARCH = "race"
_MAX_BACKOFF = 1 << 16

_serial = itertools.count()
_live: "weakref.WeakValueDictionary[str, Racer]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Question:
    device: Device
    known: Neighbours
    problem: Problem
    names: dict[str, str]  # of the back ends that fit, best first, by their text in the store
    with_gradients: bool

    def accepts(self, winner: Winner | None) -> bool:
        if winner is None or winner.config not in self.names:
            return False
        return bool(winner.checked) or not current().verify or current().mode == "frozen"

    def undecided(self, history: History) -> str | None:
        """After a race in which no majority agreed: the first that ran."""
        statuses = {name: history.timings[text].status for text, name in self.names.items() if text in history.timings}
        if not current().verify or len(statuses) < len(self.names) or "timed" in statuses.values():
            return None
        return next((name for name, status in statuses.items() if status == "rejected"), None)

    def stand_in(self) -> str:
        """The winner of the nearest problem, or else the first. A neighbour's may have no backward."""
        seeds = [] if self.with_gradients else self.known.seeds(self.problem, self.names)
        return self.names[next(iter([*seeds, *self.names]))]


def _device(place: Any) -> Device | None:
    found = properties.device(place)
    return CPU if found.vendor == "cpu" else gpu(torch.device(found.name).index) if found.model else None


def _is_abstract(request: Request) -> bool:
    """Whether a run would be recorded or transformed, or a tensor has no plain memory to save."""
    found = [value for _, value in all_leaves(request.arguments) if isinstance(value, torch.Tensor)]
    return any(active() for active in tensors.INTERCEPTORS) or any(
        each.is_meta or each.is_nested or each.layout != torch.strided or tensors.is_intercepted(each) for each in found
    )


@constant_when_traced
def _known_choice(handle: str, place: Any, facts: tuple[Fact, ...], fitting: tuple[str, ...]) -> str:
    return _live[handle].without_racing(place, facts, list(fitting))[0]


class Racer:
    def __init__(self, rules: Rules, terms: Terms, declaration: Any) -> None:
        self.terms, self._rules, self._declaration = terms, rules, declaration
        self._known: dict[tuple[int, str], Neighbours] = {}
        self._undecided: dict[tuple[int, Problem], str] = {}
        self._backoff: dict[Problem, int] = {}
        self._handle = f"{rules.name}#{next(_serial)}"
        _live[self._handle] = self

    def _question(self, place: Any, facts: tuple[Fact, ...], fitting: list[str]) -> _Question | None:
        """None if there is nothing to race for."""
        symbolic = not all(isinstance(number, int) for number in numbers_in(facts))
        if len(fitting) == 1 or symbolic or is_deterministic() or not (device := _device(place)):
            return None
        now = generation(), device.model
        if not (known := self._known.get(now)):
            known = Neighbours(family_of(self._rules, device), self._declaration.__module__)
            self._known = {**{at: each for at, each in self._known.items() if at[0] == now[0]}, now: known}
        names = {to_json({"backend": name}): name for name in fitting}
        problem = problem_of(known.family, self.terms, facts)
        problem = problem if len(names) == len(self._rules.backends) else problem.narrowed(names)
        return _Question(device, known, problem, names, GRADIENTS in facts)

    def _standing(self, question: _Question) -> tuple[str, str] | None:
        """The outcome of an earlier race, in words too."""
        known, problem = question.known, question.problem
        if not question.accepts(known.winners.get(problem)):
            name = self._undecided.get((generation(), problem)) if current().verify else None
            # In background mode a call never waits for the database.
            if name is None and current().mode != "background":
                history = known.history(problem)
                if history.winner and question.accepts(history.winner):
                    known.winners[problem] = history.winner
                elif name := question.undecided(history):
                    self._give_up(question, name, history)
            if not question.accepts(known.winners.get(problem)):
                return (name, "the first that runs, as they disagreed in a race") if name else None
        return question.names[known.winners[problem].config], "the winner of a race"

    def _give_up(self, question: _Question, name: str, history: History) -> None:
        self._undecided[generation(), question.problem] = name
        reason = history.timings[to_json({"backend": name})].reason
        log.warn_once(
            ("disagree", self._rules.name),
            f"{self._rules.name}: no majority of its back ends agrees, so none wins and {name!r} is used, though "
            f"{reason}. Mend one, or give dispatch tolerance= or scratch= if the difference is as intended.",
        )

    def without_racing(self, place: Any, facts: tuple[Fact, ...], fitting: list[str]) -> tuple[str, str]:
        """What is known to be best, and why. Nothing runs."""
        question = self._question(place, facts, fitting)
        if question is None:
            return fitting[0], "the first that fits"
        return self._standing(question) or (question.stand_in(), "until there is a race")

    def traced(self, request: Request, fitting: list[str]) -> str:
        """Dynamo traces this. A graph for any size cannot take one size's winner."""
        from torch.fx.experimental.symbolic_shapes import has_static_value

        facts = facts_of(self.terms.key, request.arguments)
        if not all([has_static_value(number) for number in numbers_in(facts)]):  # noqa: C419
            return fitting[0]
        return _known_choice(self._handle, request.place, facts, tuple(fitting))

    def choose(self, request: Request, fitting: list[str]) -> tuple[str, int]:
        """A back end, and how many more calls like this one may take it without asking."""
        question = self._question(request.place, facts_of(self.terms.key, request.arguments), fitting)
        if question is None:
            return fitting[0], FOR_EVER
        if standing := self._standing(question):
            return standing[0], FOR_EVER
        name, mode = self._rules.name, current().mode
        if mode == "frozen":
            if covering := question.known.covering(question.problem, question.names):
                return question.names[covering], FOR_EVER
            missed = f"{name} has no stored winner for {question.problem.key} in frozen mode."
            advice = "Run this call once with FERRULE_MODE=tune."
            react(current().on_miss, ("miss", name), f"{missed} {advice}", question.device.target)
        elif mode == "background":
            # An implementation's first run may compile for any length of time, which no slice of a call could hold.
            skipped = f"{name}: back ends are not raced in background mode, so {question.stand_in()!r} is used."
            log.warn_once(("background", name), f"{skipped} Run the call once with FERRULE_MODE=tune.")
        else:
            with question.device.made_current():
                return self._try_race(question, request)
        return question.stand_in(), FOR_EVER

    def _try_race(self, question: _Question, request: Request) -> tuple[str, int]:
        if question.device.is_capturing() or _is_abstract(request):
            return question.stand_in(), 0
        try:
            return self._race(question, request), FOR_EVER
        except (CannotTuneError, torch.OutOfMemoryError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
        name, problem = self._rules.name, question.problem
        log.warn_once(
            ("cannot race", name), f"{name} runs on {question.stand_in()!r} without a race, because {reason}."
        )
        # Memory may come free, so later calls try again, ever more rarely.
        uses = self._backoff[problem] = min(2 * self._backoff.get(problem, 0) + 1, _MAX_BACKOFF)
        return question.stand_in(), uses

    def _race(self, question: _Question, request: Request) -> str:
        started, problem = time.perf_counter(), question.problem
        with sole_turn(problem, question.accepts) as turn:
            if turn.theirs:
                question.known.winners[problem] = turn.theirs
            if standing := self._standing(question):  # another thread or process was first
                return standing[0]
            candidates, fastest = self._measure(question, request)
            history = History(None, {each.text: each.timing for each in candidates if each.timing})
            if fastest is None:
                name = question.undecided(history)
                if name is None:
                    raise CannotTuneError(f"every trial failed: {history.timings[candidates[0].text].reason}")
                turn.record(list(history.timings.values()))
                self._give_up(question, name, history)
                return name
            own = Winner(fastest.text, _SEARCH, "peers" if current().verify else "")
            theirs = turn.record(list(history.timings.values()), own)
            sound = theirs and question.accepts(theirs) and history.timings[theirs.config].status == "timed"
            winner = question.known.winners[problem] = theirs if theirs and sound else own
            question.known.suspects.update({text: t for text, t in history.timings.items() if t.status == "rejected"})
        self._announce(question, history, question.names[winner.config], time.perf_counter() - started)
        return question.names[winner.config]

    def _measure(self, question: _Question, request: Request) -> tuple[list[Candidate], Candidate | None]:
        fitting = list(question.names.values())
        candidates = [Candidate(Config({"backend": name}), text) for text, name in question.names.items()]
        runners = {each: self._rules.runner(name_of(each), fitting, request) for each in candidates}
        dtypes = [value.dtype for _, value in all_leaves(request.arguments) if isinstance(value, torch.Tensor)]
        question.device.synchronize()  # an earlier kernel's fault must not be put down to a back end
        with torch.no_grad(), Trials(request, self.terms, question.device, runners) as trials:
            try:
                entrants = differentiable(trials, candidates) if question.with_gradients else candidates
                if current().verify:
                    entrants = Jury(trials, self.terms, dtypes).majority(entrants)
                else:
                    entrants = [each for each in entrants if trials.run(each) is not None]
            except TuningError as error:
                raise TuningError(f"{self._rules.name}: {error}") from error.__cause__
            if not entrants:
                return candidates, None
            bench = OwnCall(cast(Any, trials))
            for entrant, figures in zip(entrants, bench.sample(entrants, 1, careful=False), strict=True):
                entrant.measured(*figures)
            return candidates, racing.race(bench, entrants)

    def _announce(self, question: _Question, history: History, name: str, seconds: float) -> None:
        owner, key = self._rules.name, question.problem.key
        for text, timing in history.timings.items():
            if timing.status != "timed":
                log.logger.warning(
                    "%s: the back end %r is out of the race: %s", owner, question.names[text], timing.reason
                )
        log.logger.info("%s %s: backend=%s (raced, %.2f s)", owner, key, name, seconds)
        activity.listener.chose(self._declaration, key, f"backend={name}", "raced", seconds)
