"""Chooses a config when nothing may be timed: a neighbour's winner, or else the first that fits."""

import dataclasses

from ferrule.launch.launcher import react
from ferrule.settings import current
from ferrule.triton_api import Config
from ferrule.tune import fitting
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate
from ferrule.tune.neighbours import differences
from ferrule.tune.options import Options
from ferrule.tune.question import FOR_EVER, Choice, Question
from ferrule.tune.standby import Standby
from ferrule.tune.sweep import none_left


def preferred(question: Question) -> tuple[list[Config], int]:
    """Neighbours' winners, then the rest as declared, and how many of the former there are."""
    seeds, rest, fatal = question.seeds(), question.known.least_suspect(question.allowed), question.known.fatal
    if not rest:
        skipped = [Candidate(config, name, fatal[name]) for name, config in question.allowed.items()]
        raise none_left(question.call.name, skipped)
    return [*seeds, *(question.allowed[name] for name in rest)], len(seeds)


def frozen_winner(question: Question) -> Config | None:
    """A winner for this key under other constants, or for a bucket around it. Anything else is a miss."""
    if name := question.known.covering(question.problem, question.allowed):
        return question.allowed[name]
    call, nearest = question.call, question.known.nearest(question.problem)
    missed = differences(question.problem, nearest[0][0]) if nearest else None
    causes = [f"{name} is {ours!r} where the nearest has {theirs!r}" for name, (ours, theirs) in (missed or {}).items()]
    cause = "; ".join(causes) or ("its winner cannot be used" if nearest else f"none is stored for {call.device.model}")
    react(
        current().on_miss,
        ("miss", call.name, tuple(missed or ())),
        f"{call.name} has no stored winner for {question.keys.show(call)} in frozen mode: {cause}. "
        "Run this call once with FERRULE_MODE=tune.",
        call.device.target,
    )
    return None


class Untimed:
    def __init__(self, options: Options) -> None:
        self._options, self._standby = options, Standby()

    def _must_not_wait(self, call: Call) -> bool:
        return current().mode == "background" and self._standby.has_served(call)

    def suits(self, call: Call, config: Config) -> bool | None:
        """False if it cannot be launched. None if it has yet to be compiled, and the mode forbids waiting."""
        if self._must_not_wait(call):
            ready = self._standby.is_ready(call, config)
            return None if ready is False else bool(ready)
        return fitting.obstacle(call, config) is None

    def choose(self, question: Question, why: str, uses: int = FOR_EVER) -> Choice:
        if self._must_not_wait(question.call):
            choice = self.stand_in(question)
            return choice if choice.general else dataclasses.replace(choice, uses=uses)
        configs, seeds = preferred(question)
        config = fitting.first_that_fits(question.call, configs)
        if why:
            source = "nearest" if any(config is seed for seed in configs[:seeds]) else "default"
            question.announce(config, f"{source} ({why})")
        return Choice(config, uses)

    def stand_in(self, question: Question, *first: Config) -> Choice:
        """For this call only, without waiting for the compiler."""
        configs = [*first, *preferred(question)[0]]
        config, general = self._standby.choose(question.call, configs, verifying=bool(self._options.checked))
        return Choice(config, 0, general)

    def frozen(self, question: Question) -> Choice:
        config = frozen_winner(question)
        if config is None or not self.suits(question.call, config):
            return self.choose(question, "frozen")
        question.announce(config, "store")
        return Choice(config)
