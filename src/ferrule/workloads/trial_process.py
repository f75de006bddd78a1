"""The process that tunes on one GPU for `ferrule tune`. It names each config before it runs, and may then be killed."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from ferrule import log
from ferrule.errors import FerruleError, summarize
from ferrule.hardware.runtime import Device, default_device
from ferrule.launch import activity
from ferrule.settings import settings
from ferrule.store.records import Timing, Winner
from ferrule.triton_api import driver, sources
from ferrule.triton_api.binaries import compiler_build
from ferrule.tune.bench import BlockingBench
from ferrule.tune.candidates import Candidate
from ferrule.tune.scratch import CannotTuneError
from ferrule.tune.sweep import Sweep, SweepTask
from ferrule.tune.trials import Trials
from ferrule.workloads import tensor_specs
from ferrule.workloads.decoding import Decoder
from ferrule.workloads.protocol import Job
from ferrule.workloads.replay import Hardware, Replay


class _ParentPipe(activity.Listener):
    """Sends events to the parent, which enforces the deadline."""

    def __init__(self, connection: Connection) -> None:
        self.send = lambda *event: connection.send(event)

    def progressed(self, fn: Any, done: int, total: int) -> None:
        self.send("progress", done, total)

    def record(self, timings: Sequence[Timing], winner: Winner | None) -> Winner | None:
        self.send("record", list(timings), winner)
        return winner

    @contextlib.contextmanager
    def trial(self, config: str) -> Iterator[None]:
        self.send("trial", config)
        try:
            yield
        finally:
            self.send("trial", None)


class _SingleTrials(Trials):
    """Runs timed trials one at a time too, so that an intermittent fault can be attributed to its config."""

    _watcher: _ParentPipe

    @contextlib.contextmanager
    def _on_trial(self, candidate: Candidate) -> Iterator[None]:
        with super()._on_trial(candidate):
            yield
        if candidate.error is None:
            self._watcher.send("ran")

    def sample(self, order: Sequence[Candidate]) -> list[float]:
        figures = []
        for candidate in order:
            with self._watcher.trial(candidate.text):
                try:
                    figures += super().sample([candidate])
                except Exception:
                    self._check_device(candidate)
                    raise
        return figures


def _tune(job: Job, replay: Replay, device: Device, pipe: _ParentPipe) -> None:
    call, configs = replay.call(device)
    options, seeds = call.tuner._ferrule_options, [configs[name] for name in job.seeds]
    common = job.problem, configs, replay.tuning.search, job.checked, "", job.fatal, job.withheld, job.in_order
    task = SweepTask(*common, known=None, policy=options.policy, reference=options.reference, seeds=seeds)
    with _SingleTrials(call, configs.values(), pipe, verifying=bool(job.checked)) as trials:
        if job.control:
            trials.prepare(control := Candidate(configs[job.control], job.control))
            trials.load(control)
            trials.first_run(control)
        Sweep(task, call, job.history, pipe.record).run(BlockingBench(trials))


def _is_broken(device: Device) -> bool:
    try:
        device.synchronize()
    except Exception:
        return True
    return False


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(connection: Connection, parent: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    chosen, gpu_index = connection.recv()
    settings(**chosen)
    if active := driver.active():
        active.set_current_device(gpu_index)
    log.logger.addHandler(logging.NullHandler())  # the parent reports faults, from the timings
    pipe = activity.listener = _ParentPipe(connection)
    device, decoders = default_device(), dict[str, Decoder]()
    sources.set_allocator(lambda size, alignment, stream: tensor_specs.allocate(size, device))
    pipe.send("ready", Hardware(device.model, compiler_build(device.target), device.target is not None))
    while True:
        job: Job = connection.recv()
        if job.variant.program not in decoders:
            decoders[job.variant.program] = Decoder(job.program)
        failure = None
        try:
            _tune(job, Replay(job.variant, decoders[job.variant.program]), device, pipe)
        except Exception as error:
            failure = str(error) if isinstance(error, FerruleError | CannotTuneError) else summarize(error)
        if _is_broken(device):
            return pipe.send("broken", failure)
        if device.target:
            device.runtime.empty_cache()  # the next job has other sizes
        pipe.send("done", failure)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])), int(sys.argv[2]))
        os._exit(0)  # a broken device can hang an orderly exit
