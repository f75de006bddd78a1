import pytest

from ferrule.backends.dispatch_table import DispatchTable
from ferrule.tune import timers


@pytest.fixture
def decided(monkeypatch):
    """The functions whose calls were decided in Python, and not served from the table."""
    names, resolve = [], DispatchTable.resolve
    monkeypatch.setattr(
        DispatchTable, "resolve", lambda self, *call: (names.append(self.rules.name), resolve(self, *call))[1]
    )
    return names


class Clock:
    """A timer by which a run takes as long as the implementation says, through `spend`."""

    def __init__(self):
        self.runs, self.timed, self._now = [], 0, 0.0

    def spend(self, name, microseconds):
        self.runs.append(name)
        self._now += microseconds

    def take(self):
        runs, self.runs = self.runs, []
        return runs

    def warm_up(self):
        pass

    def time(self, trials):
        figures = []
        for reset, launch in trials:
            reset()
            started = self._now
            launch()
            figures.append(self._now - started)
        self.timed += len(figures)
        return figures


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timers, "make_timer", lambda device: clock)
    return clock
