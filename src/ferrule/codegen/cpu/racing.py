"""Tunes a job's schedule as a race between back ends, so that the tuner times it and the store keeps the winner."""

from collections.abc import Callable
from typing import Any

import torch

from ferrule.backends.dispatcher import dispatch
from ferrule.codegen.cpu import machine_code
from ferrule.codegen.cpu.execution import CpuLaunch
from ferrule.codegen.cpu.jobs import CpuJob
from ferrule.codegen.cpu.tile_pass import Style
from ferrule.launch.arguments import with_tensors
from ferrule.op.buffers import tensor_behind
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
    run: Callable[..., None],
    inputs: list[Any],
    outputs: list[Any],
    code: str,
    threads: int,
    sizes: tuple[int, ...],
    autoscheduler: str,
) -> None:
    """`run` takes the name of a schedule and the tensors behind the operands, which in a trial are copies."""


def _entrant(name: str) -> Callable[..., None]:
    return lambda run, inputs, outputs, code, threads, sizes, autoscheduler: run(name, [*inputs, *outputs])


for _name in STYLES:
    cpu_schedule.register(_name)(_entrant(_name))
cpu_schedule.register(_AUTOSCHEDULED, check=lambda autoscheduler: bool(autoscheduler) or "cpu_schedule names none")(
    _entrant(_AUTOSCHEDULED)
)


def _on(operand: Any, tensor: Any) -> Any:
    return with_tensors(operand, lambda _: tensor)


class TunedLaunch:
    """A launch whose first call times the schedules, unless a winner is known or the mode forbids it."""

    def __init__(self, job: CpuJob, autoscheduler: str) -> None:
        self._job, self._autoscheduler = job, autoscheduler
        self._styles = {**STYLES, _AUTOSCHEDULED: Style(autoscheduler=autoscheduler)}
        self._launches = {"builtin": CpuLaunch(job, Style())}
        self._code = digest_of(list(map(machine_code.identity, job.passes(Style()).kernels)), autoscheduler)
        self._winners: dict[int, CpuLaunch] = {}

    def __call__(self, *operands: Any) -> None:
        threads = torch.get_num_threads()
        if winner := self._winners.get(threads):
            return winner(*operands)
        ran: list[CpuLaunch] = []

        def run(name: str, tensors: list[Any]) -> None:
            if name not in self._launches:
                self._launches[name] = CpuLaunch(self._job, self._styles[name])
            ran[:] = [self._launches[name]]
            ran[0](*map(_on, operands, tensors))

        behind = [tensor if (tensor := tensor_behind(each)) is None else tensor.detach() for each in operands]
        count = len(operands) - self._job.outputs
        cpu_schedule(run, behind[:count], behind[count:], self._code, threads, self._job.sizes, self._autoscheduler)
        self._winners[threads] = ran[0]
        return None
