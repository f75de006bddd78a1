"""Chooses the config for a call: from memory, the store, a sweep, or a neighbour, as the mode allows."""

import contextlib
import dataclasses
import functools
import os
import time
from typing import Any

import torch

from ferrule import log
from ferrule.settings import current
from ferrule.store.records import Winner
from ferrule.store.shipped import home_of
from ferrule.triton_api import Autotuner, Config
from ferrule.triton_api.code import digest_of
from ferrule.tune import fitting, startup
from ferrule.tune.agreement import Turn, sole_turn
from ferrule.tune.announce import announce, tell_triton
from ferrule.tune.background import BackgroundSweep
from ferrule.tune.bench import OwnCall
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate, name_configs
from ferrule.tune.incidents import Witness
from ferrule.tune.keys import Keys, family_of
from ferrule.tune.memory import Memory, Slot
from ferrule.tune.neighbours import Neighbours
from ferrule.tune.options import Options
from ferrule.tune.question import Choice, Question
from ferrule.tune.snapshots import CannotTuneError
from ferrule.tune.sweep import Sweep, Task, is_up_to_date
from ferrule.tune.trials import Trials
from ferrule.tune.untimed import Untimed, frozen_winner, preferred

_MAX_BACKOFF = 1 << 16


def is_deterministic() -> bool:
    return current().mode == "deterministic" or torch.are_deterministic_algorithms_enabled()


class Chooser:
    """Lasts as long as the kernel's code, its configs and the store stay the same."""

    def __init__(self, tuner: Autotuner, options: Options) -> None:
        self.options = options
        self.keys = Keys(list(tuner.keys), options.buckets)
        self.memory = Memory(tuner.cache)
        self._named = name_configs(tuner.configs)
        self._names = {id(config): name for name, config in self._named.items()}
        self._all_configs = digest_of(sorted(self._named))
        self._families: dict[str, Neighbours] = {}
        self._sweeps: dict[Slot, BackgroundSweep] = {}
        self._untimed = Untimed(options)
        self._backoff: dict[Slot, int] = {}

    def retire(self) -> None:
        self.memory.withdraw()
        for sweep in self._sweeps.values():
            sweep.cancel()

    def allowed(self, call: Call, keywords: dict[str, Any] | None = None) -> dict[str, Config]:
        if not call.is_pruned:
            return self._named
        configs = call.allowed(keywords)
        if all(id(config) in self._names for config in configs):
            return {self._names[id(config)]: config for config in configs}
        return name_configs(configs)

    def known(self, call: Call) -> Neighbours:
        if call.device.model not in self._families:
            if call.device.target:
                startup.finish()
            self._families.setdefault(call.device.model, Neighbours(family_of(call), home_of(call.fn)))
        return self._families[call.device.model]

    def choose(self, call: Call, shape: object) -> Choice:
        """`shape` is equal for calls that need the same binaries."""
        asked = time.perf_counter()
        if is_deterministic():
            config = fitting.first_that_fits(call, self.allowed(call).values(), repeatable=True)
            announce(call, self.keys.show(call), config, "deterministic", time.perf_counter() - asked)
            return Choice(config)
        if current().mode != "frozen":
            self.keys.limit_variety(call, self.known(call).restless)
        slot = Slot(call.device.model, self.keys.key(call))
        # As in Triton, a key's own winner is not pruned again. One that a bucket shares is.
        winner = self.memory.winner(slot)
        if winner and not (self.keys.buckets and call.is_pruned) and self._untimed.suits(call, winner):
            return Choice(winner)
        return self._answer(self._question(call, slot, self.allowed(call), asked), shape)

    def question(self, call: Call) -> Question:
        """What this call would ask, were nothing in memory."""
        slot = Slot(call.device.model, self.keys.key(call))
        return self._question(call, slot, self.allowed(call), time.perf_counter())

    def _question(self, call: Call, slot: Slot, allowed: dict[str, Config], asked: float) -> Question:
        known = self.known(call)
        return Question(call, self.keys, slot, self.keys.problem(call, known.family), allowed, known, asked)

    def for_tracing(self, call: Call, *, symbolic: bool) -> Config | None:
        """The config for a call on fake tensors, if the mode or the store decides it. Nothing is compiled or run."""
        untimed = is_deterministic() or current().mode == "frozen"
        if symbolic:
            return next(iter(self._named.values())) if untimed and not call.is_pruned else None
        allowed = self.allowed(call)
        if is_deterministic():
            return next(iter(allowed.values()))
        slot = Slot(call.device.model, self.keys.key(call))
        winner = self.memory.pinned(slot.key) or self.memory.winner(slot)
        if winner and (not self.keys.buckets or winner in allowed.values()):
            return winner
        question = self._question(call, slot, allowed, time.perf_counter())
        stored = question.known.history(question.problem).winner
        if stored and stored.config in allowed and stored.config not in question.known.fatal:
            return allowed[stored.config]
        return (frozen_winner(question) or preferred(question)[0][0]) if untimed else None

    def _answer(self, question: Question, shape: object) -> Choice:
        call, slot, mode = question.call, question.slot, current().mode
        winner, source = self._standing_winner(question)
        if winner is not None:
            allowed = any(winner is config or winner == config for config in question.allowed.values())
            suits = allowed and self._untimed.suits(call, winner)
            if suits is None:
                return self._untimed.stand_in(question, winner)
            if suits:
                if source:
                    self._settle(question, winner, source)
                return Choice(winner)
            if not slot.subset:
                return self._answer(question.narrowed(), shape)
            return self._untimed.choose(question, "the winner does not fit")
        if len(question.allowed) == 1 and not self.options.reference:
            [config] = question.allowed.values()
            if self.keys.buckets:  # other values in the bucket may leave more to choose from
                question = question.narrowed()
                if self.memory.winner(question.slot):
                    return Choice(config)
            self._settle(question, config, "only config")
            return Choice(config)
        if mode == "frozen":
            return self._untimed.frozen(question)
        if call.warmup or call.device.is_capturing():
            return self._untimed.choose(question, "" if call.warmup else "graph capture", uses=0)
        try:
            return self._in_background(question, shape) if mode == "background" else self._tune(question, shape)
        except CannotTuneError as error:
            reason = str(error)
        log.warn_once(("cannot tune", call.name), f"{call.name} runs on an untuned config, because {reason}.")
        # Memory may come free, so later calls try again, ever more rarely.
        uses = self._backoff[slot] = min(2 * self._backoff[slot] + 1, _MAX_BACKOFF) if slot in self._backoff else 0
        return self._untimed.choose(question, "cannot tune", uses)

    def search_name(self, question: Question) -> str:
        # Within a bucket pruning varies from call to call, which is no reason to search again.
        same = self.keys.buckets or question.allowed is self._named
        return digest_of(self._all_configs if same else digest_of(sorted(question.allowed)), self.options.policy.name)

    def _standing_winner(self, question: Question) -> tuple[Config | None, str]:
        """The winner in memory or in the store, and "store" if it is new to this process."""
        if winner := self.memory.winner(question.slot):
            return winner, ""
        # In background mode a call never waits for the database.
        history = None if current().mode == "background" else question.known.history(question.problem)
        stored = history.winner if history else question.known.winners.get(question.problem)
        if not stored and self.keys.automatic:
            stored = question.known.inherit(question.problem, record=bool(history))
        winner = stored and self._accepted(question, stored)
        if not winner:
            return None, ""
        timings = [(config, history.timings.get(name)) for name, config in question.allowed.items()] if history else []
        tell_triton(question.call, question.slot.key, winner, timings, None)
        return winner, "store"

    def _accepted(self, question: Question, stored: Winner) -> Config | None:
        """The live config for a stored winner, if that needs no further search."""
        current_enough = is_up_to_date(stored, self.search_name(question), self.options.checked)
        if stored.config in question.known.fatal or not (current_enough or current().mode == "frozen"):
            return None
        return question.allowed.get(stored.config) or self._named.get(stored.config)

    def _adopt(self, question: Question, theirs: Winner | None) -> bool:
        """Take the winner of another process, if there is one that will do."""
        config = theirs and self._accepted(question, theirs)
        if not theirs or not config:
            return False
        question.known.winners[question.problem] = theirs
        tell_triton(question.call, question.slot.key, config, [], None)
        self._settle(question, config, "another process")
        return True

    def _settle(self, question: Question, config: Config, source: str, seconds: float | None = None) -> None:
        self.memory.keep(question.slot, config)
        self._backoff.pop(question.slot, None)
        startup.settle()
        question.announce(config, source, seconds)

    def _task(self, question: Question) -> Task:
        options, own_timing = self.options, question.problem.family.timer == "do_bench"
        return Task(
            *(question.problem, question.allowed, self.search_name(question), options.policy, options.checked),
            *(options.reference, own_timing, question.seeds(), question.known.fatal),
            question.known.shipped.get(question.problem),
        )

    def _tune(self, question: Question, shape: object) -> Choice:
        for config in question.allowed.values():
            question.call.check_conflicts(config)
        with (
            startup.head_start(question, self.options.policy),
            sole_turn(question.problem, functools.partial(self._accepted, question)) as turn,
        ):
            # Another thread may have been first.
            if not self.memory.winner(question.slot) and not self._adopt(question, turn.theirs):
                sweep, winner = self._sweep(question, turn)
                if not self._adopt(question, sweep.overtaken_by(winner)):
                    self._conclude(question, sweep, winner, "tuned", question.elapsed)
                    return Choice(winner.config)
        return self._answer(question, shape)

    def _sweep(self, question: Question, turn: Turn) -> tuple[Sweep, Candidate]:
        call, task = question.call, self._task(question)
        call.device.synchronize()  # an earlier kernel's fault must not be put down to a config
        with (
            contextlib.closing(Witness(task.problem.family)) as witness,
            Trials(call, witness, verifying=bool(task.checked)) as trials,
        ):
            sweep = Sweep(task, call, turn.history, turn.record)
            return sweep, sweep.run(OwnCall(trials))

    def _conclude(self, question: Question, sweep: Sweep, winner: Candidate, source: str, seconds: float) -> None:
        task, known = sweep.task, question.known
        known.winners[task.problem] = Winner(winner.text, task.search, task.checked)
        known.acquit(candidate.timing for candidate in sweep.candidates if candidate.timing)
        known.suspects.update(
            {c.text: c.timing for c in sweep.candidates if c.timing and c.timing.status == "rejected"}
        )
        tell_triton(
            question.call, question.slot.key, winner.config, [(c.config, c.timing) for c in sweep.candidates], seconds
        )
        self._settle(question, winner.config, source, seconds)

    def _in_background(self, question: Question, shape: object) -> Choice:
        call, slot = question.call, question.slot
        job = self._sweeps.get(slot)
        if job is None or job.process != os.getpid():
            idle = dataclasses.replace(question, call=call.without_data())
            job = self._sweeps[slot] = BackgroundSweep(self._task(question), functools.partial(self._accepted, idle))
            choice = self._untimed.stand_in(question)
            question.announce(choice.config, "untuned (background)")
        if job.outcome.done():
            if job.outcome.exception():
                return self._untimed.choose(question, "background tuning stopped")
            if self._sweeps.pop(slot, None) and not self._adopt(question, job.theirs) and job.found:
                self._conclude(question, *job.found, "tuned (background)", job.seconds)
            return self._answer(question, shape)
        choice = self._untimed.stand_in(question)
        job.lend(call, shape, question.elapsed)
        return choice
