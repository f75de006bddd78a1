"""Times each launch, and compares the bytes and FLOPs that its kernel declares with the device's peaks."""

import collections
import contextlib
import fnmatch
import functools
import math
import numbers
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ferrule import log
from ferrule.codegen.inspection import with_callees
from ferrule.errors import summarize
from ferrule.hardware import properties
from ferrule.hardware.runtime import Device
from ferrule.launch.arguments import pointers
from ferrule.launch.grids import Grid
from ferrule.locks import Lock
from ferrule.torch_api.devices import spin
from ferrule.triton_api import JITFunction

_FLOPS = {"flops": None, "flops8": 8, "flops16": 16, "flops32": 32, "flops64": 64}
# The device spins for this many cycles ahead of a launch, so that it never waits for the host between the two events.
_FIRST_LEAD, _MAX_LEAD = 1 << 18, 1 << 23
_MAX_PENDING = 1024


@dataclass
class _Tally:
    calls: int = 0
    us: float = 0.0
    declared_us: float = 0.0  # the time of the calls that declared bytes or FLOPs
    bytes: float = 0.0
    flops: collections.Counter[int] = field(default_factory=collections.Counter)  # by the width of the operands

    def add(self, us: float, cost: "_Cost | None") -> None:
        self.calls, self.us = self.calls + 1, self.us + us
        if cost:
            self.declared_us, self.bytes = self.declared_us + us, self.bytes + cost.bytes
            self.flops.update(cost.flops)


@dataclass(frozen=True)
class _Cost:
    bytes: float
    flops: dict[int, float]


@dataclass
class _Kernel:
    name: str
    device: Device
    has_dot: bool
    calls: int = 0
    captured: int = 0
    timed: _Tally = field(default_factory=_Tally)
    late: _Tally = field(default_factory=_Tally)  # the device may have waited for the host


@dataclass(frozen=True)
class Row:
    """One kernel's profile. A field is None if it was not declared or is not known."""

    kernel: str
    device: str
    calls: int
    captured: int  # launches into a graph, whose replays are not seen
    total_us: float | None
    mean_us: float | None
    gb_per_s: float | None
    share_of_bandwidth: float | None
    tflop_per_s: float | None
    share_of_flops: float | None


def _has_dot(fn: JITFunction) -> bool:
    return any(re.search(r"\b(dot|dot_scaled|\w*mma)\(", each.src) for each in with_callees(fn))


def _usual_width(arguments: dict[str, Any], has_dot: bool) -> int:
    dtypes = [getattr(value, "dtype", None) for _, value in pointers(arguments)]
    widths = [8 * dtype.itemsize for dtype in dtypes if getattr(dtype, "is_floating_point", None) is True]  # type: ignore[union-attr]
    return min(widths, default=32) if has_dot else max([32, *widths])


def _cost(fn: JITFunction, arguments: dict[str, Any], grid: Grid, metadata: Any, has_dot: bool) -> _Cost | None:
    if fn.launch_metadata is None:
        return None
    try:
        declared = fn.launch_metadata(grid, metadata or SimpleNamespace(name=fn.__name__), dict(arguments))
        figures = {name: declared[name] for name in ("bytes", *_FLOPS) if declared.get(name) is not None}
        figures = {name: value.item() if hasattr(value, "item") else value for name, value in figures.items()}
        for name, value in figures.items():
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name!r} is {value!r}, not a count")
    except Exception as error:
        log.warn_once(("cost", fn.__name__), f"{fn.__name__} has no rates: its launch_metadata: {summarize(error)}")
        return None
    flops: collections.Counter[int] = collections.Counter()
    for name in figures.keys() & _FLOPS:
        flops[_FLOPS[name] or _usual_width(arguments, has_dot)] += figures[name]
    return _Cost(figures.get("bytes", 0), dict(flops)) if figures else None


def _row(kernel: _Kernel) -> Row:
    tally, peaks = kernel.timed if kernel.timed.calls else kernel.late, properties.device(kernel.device)
    mean, seconds = tally.us / tally.calls if tally.calls else None, tally.declared_us / 1e6
    bandwidth = tally.bytes / seconds if tally.bytes else None
    flops = tally.flops.total() / seconds if tally.flops.total() else None
    limits = [(count, peaks.peak_flops(bits, kernel.has_dot)) for bits, count in tally.flops.items() if count]
    least_seconds = sum(count / limit for count, limit in limits if limit) if all(limit for _, limit in limits) else 0
    return Row(
        *(kernel.name, str(kernel.device), kernel.calls, kernel.captured, mean and mean * kernel.calls, mean),
        bandwidth and bandwidth / 1e9,
        bandwidth / peaks.peak_bandwidth if bandwidth and peaks.peak_bandwidth else None,
        flops and flops / 1e12,
        least_seconds / seconds if least_seconds else None,
    )


class Profiler:
    """`patterns` are shell patterns, or parts of a name. With none, every kernel is timed."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [pattern if set(pattern) & set("*?[") else f"*{pattern}*" for pattern in patterns]
        self._lock = Lock()
        self._kernels: dict[tuple[str, str, Device], _Kernel] = {}
        self._pending: collections.deque[tuple[_Tally, _Cost | None, Any, Any, float]] = collections.deque()
        self._lead = _FIRST_LEAD
        self._overhead = functools.cache(self._measure_overhead)

    def wants(self, fn: JITFunction) -> bool:
        return not self._patterns or any(fnmatch.fnmatchcase(fn.__name__, pattern) for pattern in self._patterns)

    def _start(self, device: Device) -> tuple[Any, Any]:
        start, end = (device.runtime.Event(enable_timing=True) for _ in range(2))
        spin(device.runtime, self._lead)
        start.record()
        return start, end

    def _measure_overhead(self, device: Device) -> float:
        """The time between two events with no work between them."""
        figures = []
        for _ in range(9):
            start, end = self._start(device)
            end.record()
            end.synchronize()
            figures.append(start.elapsed_time(end) * 1e3)
        return float(statistics.median(figures))

    @contextlib.contextmanager
    def timing(
        self, fn: JITFunction, arguments: dict[str, Any], grid: Grid, device: Device, metadata: Any
    ) -> Iterator[None]:
        name = fn.__name__, f"{fn.__module__}.{fn.__qualname__}", device
        kernel = self._kernels.get(name) or self._kernels.setdefault(name, _Kernel(fn.__name__, device, _has_dot(fn)))
        if device.is_capturing():
            yield
            with self._lock:
                kernel.captured += 1
            return
        cost = _cost(fn, arguments, grid, metadata, kernel.has_dot) if all(grid) else None
        if device.target is None:
            started = time.perf_counter()
            yield
            with self._lock:
                kernel.calls += 1
                kernel.timed.add((time.perf_counter() - started) * 1e6, cost)
            return
        overhead = self._overhead(device)
        start, end = self._start(device)
        yield
        end.record()
        late = start.query()
        with self._lock:
            kernel.calls += 1
            self._lead = min(self._lead * 2, _MAX_LEAD) if late else max(self._lead - self._lead // 64, _FIRST_LEAD)
            self._pending.append((kernel.late if late else kernel.timed, cost, start, end, overhead))
            self._collect(_MAX_PENDING)

    def _collect(self, left: int) -> None:
        while len(self._pending) > left:
            tally, cost, start, end, overhead = self._pending.popleft()
            end.synchronize()
            tally.add(max(start.elapsed_time(end) * 1e3 - overhead, 0.1), cost)

    def rows(self) -> list[Row]:
        """One row for each kernel, by total time, longest first."""
        with self._lock:
            try:
                self._collect(0)
            except RuntimeError as error:
                log.logger.warning("The profile lacks the last launches: %s", summarize(error))
                self._pending.clear()
            rows = [_row(kernel) for kernel in self._kernels.values() if kernel.calls or kernel.captured]
        return sorted(rows, key=lambda row: -(row.total_us or 0))
