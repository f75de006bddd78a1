"""The messages between `ferrule tune` and its trial processes, which never open the store."""

from dataclasses import dataclass
from typing import Any, Protocol

from ferrule.store.records import History, Problem, Timing
from ferrule.workloads.workload import Variant


@dataclass(frozen=True)
class Job:
    variant: Variant
    program: list[Any]
    problem: Problem
    history: History
    checked: str
    seeds: list[str]
    fatal: dict[str, Timing]
    withheld: set[str]
    in_order: bool
    control: str | None = None  # a config to run first, to show that the made-up data is valid


# A kind, then its details:
#   "ready", hardware            the process has started
#   "progress", done, total      configs dealt with
#   "ran"                        a config has come through a trial
#   "record", timings, winner    for the store; a winner of None until the sweep is over
#   "done", error                the job is over; an error of None if it found a winner
#   "ended", config, why         the process is gone; a config of None if none was on trial
Event = tuple[Any, ...]


class Worker(Protocol):
    def start(self) -> None: ...

    def begin(self, job: Job) -> None: ...

    def poll(self) -> list[Event]: ...

    def close(self) -> None: ...


class WorkerLostError(Exception):
    """The machine that held a GPU can no longer be reached."""
