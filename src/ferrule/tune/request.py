"""The request and result types for a miss in the in-memory cache of winners."""

import abc
import time
from dataclasses import dataclass

from ferrule.hardware.runtime import Device
from ferrule.launch.launcher import react
from ferrule.settings import current
from ferrule.store.records import Problem, Timing
from ferrule.triton_api import Config
from ferrule.tune.distances import differences
from ferrule.tune.family_cache import FamilyCache

FOR_EVER = -1


@dataclass(frozen=True)
class Selection:
    config: Config
    uses: int = FOR_EVER  # how many more calls the fast path may serve with this selection
    general: bool = False  # launch the unspecialized binary


@dataclass(frozen=True)
class TuneRequest(abc.ABC):
    """One call's problem and candidates. A back end takes part as a `Config` that holds its name."""

    device: Device
    known: FamilyCache
    problem: Problem
    allowed: dict[str, Config]  # the candidates for this call in order of preference, by their names in the store
    declared: dict[str, Config]  # the candidates that a stored winner may name
    started: float

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def is_exact(self) -> bool:
        """Whether all calls that share the problem have this call's sizes."""
        return False

    @property
    def shown_key(self) -> str:
        return self.problem.key

    @abc.abstractmethod
    def announce(self, config: Config, source: str, seconds: float | None = None) -> None:
        """Report a selection to the log and the listener. `seconds` is given if this call took part in a tuning."""

    @abc.abstractmethod
    def all_rejected(self, rejections: dict[str, Timing]) -> Exception:
        """The error for a key on which every candidate has given a wrong result."""

    def _configs(self, names: list[str]) -> list[Config]:
        if not names:
            raise self.all_rejected(self.known.rule.rejected(self.problem))
        return [self.allowed[name] for name in names]

    def ranked(self) -> list[Config]:
        """The eligible candidates in declaration order, distrusted ones last. Timings play no part."""
        return self._configs(self.known.rule.ranked(self.allowed, self.problem))

    def preferred(self, *, borrow: bool = True) -> list[Config]:
        """The key's winner, then with `borrow` the nearest keys' winners, then the other eligible candidates."""
        return self._configs(self.known.preferred(self.problem, self.allowed, exact=self.is_exact, borrow=borrow))

    def frozen_winner(self) -> Config | None:
        """A winner for this key under any constants, or for a bucket around it. Without one, `on_miss` applies."""
        if name := self.known.covering(self.problem, self.allowed, exact=self.is_exact):
            return self.allowed[name]
        kernel, nearest = self.problem.family.kernel, self.known.nearest(self.problem)
        missed = differences(self.problem, nearest[0][0]) if nearest else {}
        cause = "; ".join(f"{name} is {ours!r} where the nearest has {its!r}" for name, (ours, its) in missed.items())
        cause = cause or ("its winner cannot be used" if nearest else f"none is stored for {self.device.model}")
        message = f"{kernel} has no stored winner for {self.shown_key} in frozen mode: {cause}."
        advice = "Run this call once with FERRULE_MODE=tune."
        react(current().on_miss, ("miss", kernel, tuple(missed)), f"{message} {advice}", self.device.target)
        return None
