import json

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.launch import activity
from ferrule.workloads.profiler import Profiler
from tests.standin.driver import Event

from .kernels import cover, doubler

OVERHEAD_US = 2


@pytest.fixture
def profile(monkeypatch):
    def start(*patterns):
        monkeypatch.setattr(activity, "profiler", Profiler(patterns))
        return lambda: {row.kernel: row for row in activity.profiler.rows()}

    return start


@pytest.fixture
def clock(standin, monkeypatch):
    """Each launch takes `clock.us`, and events add a little. While `clock.late`, the device waits for the host."""

    class Clock:
        us, late = 10.0, False

    def record(event):
        event.launches, event.us, event.late = standin.launch_count, Clock.us, Clock.late

    def elapsed_time(start, end):
        return ((end.launches - start.launches) * (start.us + 500 * start.late) + OVERHEAD_US) / 1e3

    monkeypatch.setattr(Event, "record", record)
    monkeypatch.setattr(Event, "elapsed_time", elapsed_time)
    monkeypatch.setattr(Event, "query", lambda event: event.late)
    return Clock


def product(declare):
    @ferrule.jit(launch_metadata=lambda grid, metadata, arguments: declare(arguments))
    def product(x, n):
        square = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(square, tl.dot(tl.load(square), tl.load(square)))

    return product


@pytest.mark.versions
def test_declared_costs_against_the_peaks(standin, profile, clock):
    rows, x, peaks = profile(), standin.tensor(256, dtype=torch.float16), ferrule.device(0)
    kernel = product(lambda arguments: {"bytes": 1000 * arguments["n"], "flops": 10**6 * arguments["n"]})
    for clock.us, n in [(10, 3), (30, 5)]:
        kernel[(1,)](x, n)
    row = rows()["product"]
    assert (row.device, row.calls, len(standin.take())) == ("cuda:0", 2, 2)
    assert (row.total_us, row.mean_us, row.gb_per_s, row.tflop_per_s) == pytest.approx((40, 20, 0.2, 0.2))
    assert row.share_of_bandwidth == pytest.approx(0.2e9 / peaks.peak_bandwidth)
    assert row.share_of_flops == pytest.approx(0.2e12 / peaks.peak_flops(16))


def test_a_sample_that_waited_for_the_host_is_counted_but_not_timed(standin, profile, clock):
    rows, x, kernel = profile(), standin.tensor(256, dtype=torch.float16), product(lambda arguments: {"flops8": 1e7})
    for clock.late in (False, True, False):
        kernel[(1,)](x, 3)
    standin.capturing = True
    kernel[(1,)](x, 3)
    row = rows()["product"]
    assert (row.calls, row.captured, row.total_us, row.gb_per_s) == (3, 1, pytest.approx(30), None)
    assert row.share_of_flops == pytest.approx(1e12 / ferrule.device(0).peak_flops(8))


def test_trials_are_not_calls_and_leave_no_way_around_the_profiler(standin, profile, clock):
    rows, x, kernel = profile(), standin.tensor(64), doubler(do_bench=lambda run, quantiles: run() or 1.0)
    for _ in range(5):
        kernel[cover](x, x, 64)
    assert rows()["double"].calls == 5 < len(standin.take()) and rows()["double"].gb_per_s is None


@pytest.mark.parametrize(("patterns", "names"), [(["oub"], {"double"}), (["p*t", "x"], {"product"}), (["d?"], set())])
def test_filters(profile, patterns, names):
    rows, x = profile(*patterns), torch.zeros(256)
    doubler()[cover](x, x, 4)
    product(lambda arguments: {})[(1,)](x, 3)
    assert set(rows()) == names


@pytest.mark.parametrize(
    "declare", [lambda _: 1 / 0, lambda _: None, lambda _: {"bytes": -1}, lambda _: {"flops": "9"}]
)
def test_a_bad_declaration_fails_no_launch(profile, warnings_logged, declare):
    rows = profile()
    product(declare)[(1,)](x := torch.ones(256), 3)
    assert x[0] == 16 and (rows()["product"].calls, rows()["product"].gb_per_s) == (1, None)
    assert ["launch_metadata" in warning for warning in warnings_logged()] == [True]


def test_a_generated_kernel_knows_its_bytes_and_flops(profile):
    @triton.jit
    def square(value):
        return value * value

    @ferrule.pointwise
    @triton.jit
    def fused(a, b, c):
        return square(a.to(tl.float32)) * tl.sigmoid(b) + c * -1

    rows = profile()
    fused(torch.ones(6, 8, dtype=torch.bfloat16), torch.ones(8).expand(6, 8), 2.0)
    [row] = rows().values()
    assert row.gb_per_s * row.total_us * 1e3 == pytest.approx(48 * 2 + 8 * 4 + 48 * 4)
    assert row.tflop_per_s * row.total_us * 1e6 == pytest.approx(48 * 5)


def test_the_command_profiles_and_records_children_too(run_python, tmp_path, file):
    source = """
        import multiprocessing, os, torch, triton, triton.language as tl

        @triton.jit(launch_metadata=lambda grid, metadata, arguments: {"bytes": 4})
        def fill(out, value):
            tl.store(out, value)

        @triton.jit
        def other(out):
            pass

        def child():
            fill[(1,)](torch.zeros(1, dtype=torch.int8), 5)

        if __name__ == "__main__":
            os.chdir("/")
            (process := multiprocessing.get_context("spawn").Process(target=child)).start()
            for _ in range(3):
                fill[(1,)](torch.zeros(1), 2.0)
                other[(1,)](torch.zeros(1))
            process.join()
        """
    options = ["--record", file, "--profile-filter", "fill", "--profile-json", report := tmp_path / "profile.json"]
    table = run_python(source, via=["-m", "ferrule", "run", *map(str, options)]).stderr.partition("GB/s")[2]
    [row] = json.loads(report.read_text())["kernels"]
    assert "fill" in table and "other" not in table and (row["kernel"], row["calls"]) == ("fill", 3)
    assert row["gb_per_s"] == pytest.approx(12e-3 / row["total_us"]) and row["share_of_bandwidth"] is None
    assert ferrule.warm(file, target="sm_90").binaries == 3


def test_the_trials_of_a_race_are_not_calls(profile):
    rows, kernel = profile(), product(lambda arguments: {})

    @ferrule.dispatch(race=True)
    def square(x): ...

    def by_kernel(x):
        kernel[(1,)](x, 3)

    for name in "ab":
        square.register(name)(by_kernel)
    square(x := torch.ones(256))
    assert x[0] == 16 and rows()["product"].calls == 1
