"""The table that `ferrule run --profile` shows when the program ends."""

import contextlib
import dataclasses
import json
import os

from ferrule.cli.console import make_console, make_table
from ferrule.workloads.profiler import Profiler, Row

KIND, VERSION = "ferrule profile", 1
_TITLES = ("kernel", "device", "calls", "total ms", "mean us", "GB/s", "of peak", "TFLOP/s", "of peak")


def _figure(value: float | None, scale: float = 1.0) -> str:
    return "-" if value is None else f"{value * scale:.3g}" if value * scale < 100 else f"{value * scale:.0f}"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _cells(row: Row) -> list[str]:
    calls = f"{row.calls} (+{row.captured} captured)" if row.captured else str(row.calls)
    times = _figure(row.total_us, 1e-3), _figure(row.mean_us)
    rates = _figure(row.gb_per_s), _share(row.share_of_bandwidth), _figure(row.tflop_per_s), _share(row.share_of_flops)
    return [row.kernel, row.device, calls, *times, *rates]


def show_profile(profiler: Profiler, json_file: str | None, owner: int) -> None:
    if os.getpid() != owner:  # a forked child
        return
    rows, console = profiler.rows(), make_console(stderr=True)
    with contextlib.suppress(OSError, ValueError):  # the program may have closed the stream
        console.print()
        console.print(
            make_table(_TITLES, map(_cells, rows), _TITLES[2:]) if rows else "ferrule: no kernel was profiled."
        )
    if json_file:
        document = {"format": KIND, "version": VERSION, "kernels": list(map(dataclasses.asdict, rows))}
        try:
            with open(json_file, "w") as file:
                print(json.dumps(document, indent=2), file=file)
        except OSError as error:
            console.print(f"ferrule: Cannot write {json_file}: {error.strerror}.", markup=False)
