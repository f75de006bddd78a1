"""Workers on a Ray cluster. Each is an actor that holds one GPU, and runs its trials in a process that it can kill."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from ferrule.errors import DeviceError, summarize
from ferrule.workloads.gpu_worker import GpuWorker, trial_settings
from ferrule.workloads.protocol import Event, Job, Worker, WorkerLostError

_WAIT_SECONDS = 0.25
_SCHEDULING_SECONDS = 300.0


class _RayWorker:
    def __init__(self, ray: Any, options: dict[str, Any], sharing: int) -> None:
        self._ray = ray
        self._actor = ray.remote(GpuWorker).options(num_cpus=0, **options).remote(trial_settings(), 0, sharing)
        self._calls: list[Any] = []  # an actor answers in order
        self._give_up: float | None = time.monotonic() + _SCHEDULING_SECONDS

    def start(self) -> None:
        self._calls.append(self._actor.start.remote())

    def begin(self, job: Job) -> None:
        self._calls.append(self._actor.begin.remote(job))

    def poll(self) -> list[Event]:
        if not self._calls:
            self._calls.append(self._actor.poll.remote())
        try:
            events: list[Event] | None = self._ray.get(self._calls[0], timeout=_WAIT_SECONDS)
        except self._ray.exceptions.GetTimeoutError:
            late = self._give_up is not None and time.monotonic() > self._give_up
            return [("ended", None, f"Ray had no place for it within {_SCHEDULING_SECONDS:g} s")] if late else []
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(summarize(error)) from None
        self._calls, self._give_up = self._calls[1:], None
        return events or []

    def close(self) -> None:
        self._ray.kill(self._actor)


def _workers(ray: Any) -> list[Callable[[], Worker]]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    per_node = [int(resources.get("GPU", 0)) for resources in nodes]
    if not any(per_node):  # the interpreter
        return [functools.partial(_RayWorker, ray, {"scheduling_strategy": "SPREAD"}, 1)] * len(nodes)
    free = int(ray.available_resources().get("GPU", 0))
    return [functools.partial(_RayWorker, ray, {"num_gpus": 1}, max(per_node))] * (free or sum(per_node))


@contextlib.contextmanager
def cluster_workers() -> Iterator[list[Callable[[], Worker]]]:
    """A worker factory for each free GPU of the cluster at RAY_ADDRESS, or else of the local cluster."""
    try:
        import ray
    except ImportError:
        raise DeviceError("--ray needs Ray. Install ferrule with its `ray` extra.") from None
    address = os.environ.get("RAY_ADDRESS") or "auto"
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise DeviceError(
            f"Cannot reach a Ray cluster at {address!r} ({summarize(error)}). Start one, or set RAY_ADDRESS."
        ) from None
    try:
        yield _workers(ray)
    finally:
        ray.shutdown()
