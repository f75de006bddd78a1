"""The interface through which a search runs trials, and its implementation for a call that waits."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol, TypeVar

from ferrule.tune.candidates import Candidate
from ferrule.tune.trials import Trials

T = TypeVar("T")
Item = TypeVar("Item")


class Bench(Protocol):
    cheap_us: float  # a run that is quicker than this costs next to nothing to repeat

    def use(self, action: Callable[[Trials], T]) -> T:
        """Run one short action on a real call's arguments."""

    def each(self, step: Callable[[Trials, Item], T], items: Sequence[Item], *, on_device: bool = True) -> list[T]:
        """Run `step` for each item, perhaps across several calls. Without `on_device`, no arguments are copied."""

    def sample(self, candidates: Sequence[Candidate], rounds: int, *, careful: bool) -> list[list[float]]:
        """For each candidate, `rounds` timings, interleaved with the others'. `careful` ones decide the winner."""

    def await_any(self, compiles: Sequence[Future[Any]], timeout: float | None = None) -> None: ...

    def waited(self) -> float:
        """Seconds spent waiting for calls to arrive, which do not count against the search's budget."""


def interleave(trials: Trials, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
    """Every other round runs backwards, so that a drifting clock favours no place in the order."""
    order = [c for turn in range(rounds) for c in (reversed(candidates) if turn % 2 else candidates)]
    figures: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
    for candidate, figure in zip(order, trials.sample(order), strict=True):
        figures[candidate].append(figure)
    return [figures[candidate] for candidate in candidates]


class BlockingBench:
    """Runs every trial on the arguments of the call that is waiting for the search."""

    cheap_us = 500.0

    def __init__(self, trials: Trials) -> None:
        self._trials = trials

    def use(self, action: Callable[[Trials], T]) -> T:
        return action(self._trials)

    def each(self, step: Callable[[Trials, Item], T], items: Sequence[Item], *, on_device: bool = True) -> list[T]:
        return [step(self._trials, item) for item in items]

    def sample(self, candidates: Sequence[Candidate], rounds: int, *, careful: bool) -> list[list[float]]:
        if careful:
            self._trials.timer.warm_up()
        return interleave(self._trials, candidates, rounds)

    def await_any(self, compiles: Sequence[Future[Any]], timeout: float | None = None) -> None:
        if not any(future.done() for future in compiles):
            self._trials.prepare_to_verify()
            wait(compiles, timeout, FIRST_COMPLETED)

    def waited(self) -> float:
        return 0.0
