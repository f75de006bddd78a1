"""The peers of the suite `models`. Each has its own process, since it may take minutes or break the CUDA context."""

import contextlib
import os
import select
import signal
import statistics
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.isolated import Process
from benchmarks.model_cases import WORKLOADS

PREPARE_SECONDS = 65
MEASURE_SECONDS = 5
TURNS = 7


def trial(peer: str, case: str, failure: str) -> Callable[[], float]:
    os.setpgid(0, 0)  # so that its compile workers can be ended with it
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # the trials prepare side by side
    try:
        workload = WORKLOADS[case]()
        workload.compile() if peer == "compile" else peers.flaggems().enable()
        workload.step()
        workload.check(workload.results())
    except Exception as error:
        Path(failure).write_text(f"{type(error).__name__}: {error}".splitlines()[0])
        traceback.print_exc()
        os._exit(1)  # with a broken context, an orderly exit may hang until the deadline
    return lambda: statistics.median(workload.turn_us() for _ in range(TURNS))


class Peer:
    def __init__(self, name: str, case: str, folder: Path) -> None:
        self.name, self.case, self.failure = name, case, ""
        self._report = folder / "failure.txt"
        self._deadline = time.monotonic() + PREPARE_SECONDS
        self._process = Process(trial, (name, case, str(self._report)), folder)

    def wait(self) -> None:
        """Until it is ready, has failed or is out of time. From then on it leaves the machine alone."""
        ready, _, _ = select.select([self._process.child.stdout], [], [], max(0, self._deadline - time.monotonic()))
        if self._report.exists():
            self.failure = self._report.read_text()
        elif not ready:
            self.failure = f"not ready after {PREPARE_SECONDS} s"
        if self.failure:
            self.stop()

    def measure(self) -> float | None:
        """None if it has failed, now or before."""
        try:
            return None if self.failure else self._process.measure(MEASURE_SECONDS)
        except subprocess.TimeoutExpired:
            self.failure = f"no figure after {MEASURE_SECONDS} s"
        except Exception as error:
            self.failure = str(error)
        finally:
            self.stop()
        return None

    def stop(self) -> None:
        child = self._process.child
        if child.returncode is None:  # once it has been waited for, its number may be another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.wait()


@contextlib.contextmanager
def started(cases: list[str]) -> Iterator[list[Peer]]:
    with contextlib.ExitStack() as stack:
        running = []
        for name in ["compile", *["flaggems"] * peers.has_flaggems()]:
            for case in cases:
                folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                running.append(Peer(name, case, Path(folder)))
                stack.callback(running[-1].stop)
        yield running
