"""The parent's side of the compile pool: a queue, deadlines, and one thread that manages the workers."""

import collections
import contextlib
import os
import socket
import subprocess
import time
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from ferrule.compiler.processes import kill_group, killed_by, socket_pair, start_child, worker_environment
from ferrule.errors import CompileError
from ferrule.hardware import host
from ferrule.locks import Lock, after_fork, start_thread
from ferrule.settings import current

MEMORY_PER_WORKER = 1 << 30
_START_SECONDS = 120.0
_IDLE_SECONDS = 120.0

# ("done", None): the binary is in the disk cache. ("failed", error). ("rejected", None): the front end raised, and the
# parent repeats the compile for the traceback. ("unfit", why): no worker can compile it, so the parent does.
Outcome = tuple[str, Any]


def worker_limit() -> int:
    """The number of workers that the cores and memory allow. The ranks on one machine share both."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    sharing = max(int(ranks), 1) if ranks.isdigit() else 1
    # A program that goes on serving keeps half of its cores.
    share = 2 * sharing if current().mode == "background" else sharing
    wanted = current().compile_workers or host.usable_cores() // share
    return max(1, min(wanted, host.available_memory() // sharing // MEMORY_PER_WORKER))


@dataclass
class _Job:
    message: tuple[Any, ...]
    seconds: float
    future: Future[Outcome]


@dataclass
class _Worker:
    due: float  # the time at which it is killed, unless it has answered
    pid: int | None = None
    job: _Job | None = None


class Pool:
    def __init__(self) -> None:
        self._lock = Lock()
        self._queue: collections.deque[_Job] = collections.deque()
        self._workers: dict[Connection, _Worker] = {}
        self._limit = 1
        self._expected = 0  # workers to have ready before their jobs come
        self._broken: str | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._sockets: list[socket.socket] = []  # both ends of the wake-up pair, then the socket to the server

    def start(self, expected: int = 0) -> None:
        """Let the server begin importing Triton, and then fork workers for the `expected` number of jobs."""
        with self._lock:
            if not self._queue and not any(worker.job for worker in self._workers.values()):
                self._limit = worker_limit()
            if self._sockets or self._broken:
                return
            self._sockets = list(socket_pair())
            self._sockets[1].setblocking(False)
            self._start_server()
            self._expected = 0 if self._broken else expected
            if not start_thread("compile-pool", self._supervise):
                self._broken = "no thread could be started to supervise the workers"
                self._stop()

    def submit(self, message: tuple[Any, ...]) -> Future[Outcome]:
        job = _Job(message, current().compile_deadline, Future())
        with self._lock:
            self.start()
            if not self._sockets:
                job.future.set_result(("unfit", self._broken))
                return job.future
            self._queue.append(job)
            with contextlib.suppress(BlockingIOError):
                self._sockets[1].send(b".")
        return job.future

    def _start_server(self) -> None:
        control, theirs = socket_pair()
        self._sockets[2:] = [control]
        # One thread, so that forking is safe.
        environment = {**worker_environment(), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        try:
            self._server = start_child("ferrule.compiler.worker", theirs, environment)
        except (OSError, TypeError) as error:
            self._broken = f"no worker could be started ({error})"

    def _supervise(self) -> None:
        while True:
            self._assign_jobs()
            dues = [worker.due for worker in self._workers.values()]
            timeout = max(min(dues) - time.monotonic(), 0) if dues else 0 if self._broken else _IDLE_SECONDS
            ready = wait([self._sockets[0], *self._workers], timeout)
            for source in ready:
                if isinstance(source, Connection):
                    self._receive(source)
                else:
                    self._sockets[0].recv(4096)
            for connection, worker in list(self._workers.items()):
                if worker.due <= time.monotonic() and not connection.poll():
                    seconds = worker.job.seconds if worker.job else 0
                    self._end(connection, f"the compiler passed its deadline of {seconds:g} s (compile_deadline)")
            with self._lock:
                if not (ready or self._workers or self._queue):
                    return self._stop()

    def _assign_jobs(self) -> None:
        idle = [connection for connection, worker in self._workers.items() if worker.pid and not worker.job]
        while idle and len(self._workers) > self._limit:
            self._end(idle.pop(), "")
        while self._queue and (idle or self._broken):
            job = self._queue.popleft()
            if not job.future.set_running_or_notify_cancel():
                continue
            if not idle:
                job.future.set_result(("unfit", self._broken))
                continue
            connection = idle.pop()
            self._workers[connection].job = job
            self._workers[connection].due = time.monotonic() + job.seconds
            with contextlib.suppress(OSError):  # a dead worker is noticed at the next read
                connection.send(job.message)
        starting = sum(worker.pid is None for worker in self._workers.values())
        wanted, self._expected = max(len(self._queue) - starting, self._expected), 0
        for _ in range(min(wanted, self._limit - len(self._workers))):
            self._add_worker()

    def _add_worker(self) -> None:
        try:
            if self._server and self._server.poll() is not None:
                self._sockets[2].close()
                self._start_server()
            ours, theirs = socket_pair()
            with theirs, contextlib.suppress(BrokenPipeError):
                socket.send_fds(self._sockets[2], [b"."], [theirs.fileno()])
            self._workers[Connection(ours.detach())] = _Worker(time.monotonic() + _START_SECONDS)
        except OSError as error:
            self._broken = f"no worker could be started ({error})"

    def _receive(self, connection: Connection) -> None:
        worker = self._workers[connection]
        try:
            kind, detail = connection.recv()
        except Exception:
            kind, detail = "died", None
        if kind == "died":
            return self._end(connection, f"the compiler process died{killed_by(detail)}")
        job, worker.job, worker.due = worker.job, None, time.monotonic() + _IDLE_SECONDS
        if kind == "ready":
            worker.pid = detail
        elif job:
            job.future.set_result((kind, detail))

    def _end(self, connection: Connection, why: str) -> None:
        worker = self._workers.pop(connection)
        if worker.pid is None:
            self._broken = "the worker process did not start"
        elif not connection.poll():  # otherwise it has died already, and its pid may be reused
            kill_group(worker.pid)
        connection.close()
        if worker.job:
            worker.job.future.set_result(("failed", CompileError(why)))

    def _stop(self) -> None:
        self.close_sockets()
        if self._server:
            self._server.kill()
            self._server.wait()

    def close_sockets(self) -> None:
        for end in self._sockets:
            end.close()
        for connection in self._workers:
            connection.close()
        self._sockets = []


_pool = Pool()


def shared_pool() -> Pool:
    return _pool


@after_fork
def _leave_the_parents_workers() -> None:
    global _pool
    _pool.close_sockets()
    _pool = Pool()
