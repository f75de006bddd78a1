"""One problem's offline sweep, restarted after each crash. It limits the conclusions drawn from made-up data."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from ferrule.store.records import History, Timing, Winner
from ferrule.tune.coordination import TuningLease
from ferrule.workloads.protocol import Event, Job

# If this many configs end a process before any runs, the made-up data is the likelier cause.
_MAX_BLAMED_BEFORE_A_RUN = 8
# The limit on consecutive process deaths that no config is to blame for.
_MAX_UNEXPLAINED_DEATHS = 3
ASK_THE_PROGRAM = "Run the program itself to tune it"


class WorkerClient(Protocol):
    def restart(self) -> object: ...

    def begin(self, job: Job) -> None: ...

    def next_event(self) -> Event: ...


def _set_aside(timing: Timing) -> Timing:
    """Downgrade a verdict, so that a later sweep tries the config again and other keys are not affected."""
    return dataclasses.replace(timing, status="aborted")


class OfflineSweep:
    """`job.history` has the stored and the shipped timings. With `lacks_indices`, made-up integers may make the
    kernel's stores collide."""

    def __init__(self, job: Job, lease: TuningLease, *, lacks_indices: bool) -> None:
        self._job, self._lease, self._lacks_indices = job, lease, lacks_indices
        self.timings = dict(job.history.timings)
        self._unsaved = [timing for name, timing in self.timings.items() if name not in lease.history.timings]
        allowed = {config.name for config in job.variant.tuning.configs} if job.variant.tuning else set()
        timed = [name for name, timing in self.timings.items() if timing.status == "timed"]
        self._ran_before = [name for name in timed if name in allowed and name not in job.fatal]
        self._blamed: dict[str, Timing] = {}
        self._data_is_valid = False  # whether some config has run on this data
        self._doubt: str | None = None
        self.winner: Winner | None = None
        self.stored: dict[str, Timing] = {}

    @property
    def fatal(self) -> dict[str, Timing]:
        """The configs to ban for every key. Empty until some config has run, since the data may be at fault."""
        return self._blamed if self._data_is_valid else {}

    def _record(self, timings: Sequence[Timing], winner: Winner | None) -> None:
        self._blamed |= {t.config: t for t in timings if t.status == "fatal" and t.config not in self._job.fatal}
        self.timings |= {timing.config: timing for timing in timings}
        news = {timing.config: timing for timing in (*self._unsaved, *timings, *self._blamed.values())}
        for name in () if self._data_is_valid else self._blamed:
            news[name] = self._job.history.timings[name] if name in self._ran_before else _set_aside(news[name])
        doubts = ["its configs disagree"] if winner and winner.is_disputed and self._lacks_indices else []
        for timing in timings if self._lacks_indices else ():
            if timing.status == "rejected":  # writes may collide, and then right configs disagree too
                news[timing.config] = _set_aside(timing)
                doubts.append(f"a config seems wrong ({timing.reason})")
        if doubts:
            self._doubt = (
                f"{doubts[-1]}, perhaps only because of made-up integers, which stand in for those that were not "
                f"recorded. {ASK_THE_PROGRAM}, or record it with --record-contents"
            )
        winner = None if self._doubt else winner
        self.stored |= news
        standing, self._unsaved = self._lease.record(list(news.values()), winner), []
        self.winner = standing if winner else None

    def _next_job(self) -> Job:
        """Before a config is blamed, one that ran on real data runs again as a control for the made-up data."""
        control = next(iter(self._ran_before), None) if self._blamed and not self._data_is_valid else None
        history = History(self._job.history.winner, self.timings | self._blamed)
        return dataclasses.replace(self._job, history=history, fatal=self._job.fatal | self._blamed, control=control)

    def _follow(self, client: WorkerClient) -> Event:
        """Handle events until the job is done or its process has ended, and return that last event."""
        while True:
            kind, *details = event = client.next_event()
            if kind == "record":
                self._record(*details)
            elif kind == "ran":
                self._data_is_valid = True
            else:
                return event

    def run(self, client: WorkerClient) -> str:
        """Run the sweep. Returns the reason to report if it found no winner."""
        unexplained = 0
        while True:
            blamed = len(self._blamed)
            client.begin(job := self._next_job())
            kind, *details = self._follow(client)
            if kind == "done":
                return self._doubt or details[0] or "no winner was found"
            config, why = details
            if config and config not in self._blamed:
                self._record([Timing(config, "fatal", reason=why)], None)
            unexplained = 0 if len(self._blamed) > blamed else unexplained + 1
            client.restart()
            if self.winner or unexplained == _MAX_UNEXPLAINED_DEATHS:
                return str(why)
            if job.control and not self._data_is_valid:
                return f"a config that has run before cannot run on made-up data: {why}. {ASK_THE_PROGRAM}"
            if len(self._blamed) >= _MAX_BLAMED_BEFORE_A_RUN and not self._data_is_valid:
                return f"the first {len(self._blamed)} configs each ended a process, the last because {why}"
