"""Tunes a job's schedule, as a race between back ends: so the tuner times it, and the store keeps the winner."""

from collections.abc import Callable
from typing import Any

import torch

from ferrule.backends.dispatcher import dispatch
from ferrule.generate.cpu import binaries
from ferrule.generate.cpu.jobs import Job
from ferrule.generate.cpu.launches import Launch
from ferrule.generate.cpu.tiling import Style
from ferrule.generate.operands import tensor_behind
from ferrule.triton_api.code import digest_of

STYLES = {
    "builtin": Style(),
    "narrow": Style(vectors=2),
    "wide": Style(vectors=8),
    "large tiles": Style(tile=65536),
    "one thread": Style(threaded=False),
}
_AUTOSCHEDULED = "autoscheduler"


@dispatch(race=True, key=["code", "threads", "sizes"], strategy={"sizes": "log"}, writes=["outputs"])
def cpu_schedule(
    run: Callable[[str], None], outputs: list[Any], code: str, threads: int, sizes: tuple[int, ...], autoscheduler: str
) -> None:
    """`run` writes `outputs`, by the schedule that it is given the name of."""


def _entrant(name: str) -> Callable[..., None]:
    return lambda run, outputs, code, threads, sizes, autoscheduler: run(name)


for _name in STYLES:
    cpu_schedule.register(_name)(_entrant(_name))
cpu_schedule.register(_AUTOSCHEDULED, check=lambda autoscheduler: bool(autoscheduler) or "cpu_schedule names none")(
    _entrant(_AUTOSCHEDULED)
)


class TunedLaunch:
    """Its first call races, unless a winner is known or the mode forbids it."""

    def __init__(self, job: Job, autoscheduler: str) -> None:
        self._job, self._autoscheduler = job, autoscheduler
        self._styles = {**STYLES, _AUTOSCHEDULED: Style(autoscheduler=autoscheduler)}
        self._launches = {"builtin": Launch(job, Style())}
        self._code = digest_of(list(map(binaries.identity, job.passes(Style()).kernels)), autoscheduler)
        self._winners: dict[int, Launch] = {}

    def __call__(self, *operands: Any) -> None:
        threads = torch.get_num_threads()
        if winner := self._winners.get(threads):
            return winner(*operands)
        ran: list[Launch] = []

        def run(name: str) -> None:
            if name not in self._launches:
                self._launches[name] = Launch(self._job, self._styles[name])
            ran[:] = [self._launches[name]]
            ran[0](*operands)

        outputs = [tensor_behind(each).detach() for each in operands[-self._job.outputs :]]  # type: ignore[union-attr]
        cpu_schedule(run, outputs, self._code, threads, self._job.sizes, self._autoscheduler)
        self._winners[threads] = ran[0]
        return None
