"""Times single launches, in microseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from ferrule.hardware.runtime import Device

# An untimed function that restores the starting data, and the timed launch.
Trial = tuple[Callable[[], object], Callable[[], object]]

_WARM_UP_SECONDS = 0.02
_IDLE_SECONDS = 0.25
_MAX_LEAD = 32
_MAX_ATTEMPTS = 4


class Timer(Protocol):
    def time(self, trials: Sequence[Trial]) -> list[float]:
        """One timing for each trial, taken in the order given."""

    def warm_up(self) -> None: ...


class ClockTimer:
    """Wall-clock time, for the interpreter, which runs synchronously."""

    def time(self, trials: Sequence[Trial]) -> list[float]:
        figures = []
        for reset, launch in trials:
            reset()
            started = time.perf_counter()
            launch()
            figures.append((time.perf_counter() - started) * 1e6)
        return figures

    def warm_up(self) -> None:
        pass


def flush_bytes(device: Device) -> int:
    return 2 * device.l2_bytes


class EventTimer:
    """Device time between two events, on a cold L2 cache.

    Overwriting the cache also keeps the device busy while the host queues the launch. If the first event has been
    reached by the time that the second is queued, the device may have waited for the host: that sample is taken
    again, behind more work.
    """

    _last_busy: dict[int, float] = {}  # noqa: RUF012
    _overhead: dict[int, float] = {}  # noqa: RUF012

    def __init__(self, device: Device) -> None:
        self._device, self._runtime = device, device.runtime
        self._filler = torch.empty(flush_bytes(device) // 4, dtype=torch.int32, device=str(device))
        self._lead = 2

    def warm_up(self) -> None:
        """Keep the GPU busy for a moment, since an idle GPU lowers its clocks."""
        started = time.perf_counter()
        if started - self._last_busy.get(self._device.index, 0.0) > _IDLE_SECONDS:
            while time.perf_counter() - started < _WARM_UP_SECONDS:
                for _ in range(16):
                    self._filler.zero_()
                self._runtime.current_stream().synchronize()

    def time(self, trials: Sequence[Trial]) -> list[float]:
        index = self._device.index
        if index not in self._overhead:
            self._overhead[index] = statistics.median(self._between_events([(lambda: None, lambda: None)] * 9))
        figures = [max(figure - self._overhead[index], 0.1) for figure in self._between_events(trials)]
        self._last_busy[index] = time.perf_counter()
        return figures

    def _between_events(self, trials: Sequence[Trial]) -> list[float]:
        spans = []
        lead = self._lead
        for reset, launch in trials:
            for _ in range(_MAX_ATTEMPTS):  # a hook that waits for the device is late every time
                start, end = (self._runtime.Event(enable_timing=True) for _ in range(2))
                reset()
                for _ in range(lead):
                    self._filler.zero_()
                start.record()
                launch()
                end.record()
                if not start.query():
                    lead = max(lead // 2, 1)
                    break
                lead = min(lead * 4, _MAX_LEAD)
                self._lead = min(self._lead + 1, 8)
            spans.append((start, end))
        spans[-1][1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in spans]


def make_timer(device: Device) -> Timer:
    return EventTimer(device) if device.target else ClockTimer()
