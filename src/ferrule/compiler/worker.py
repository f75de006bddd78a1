"""The worker side: one process imports Triton once, then forks a worker for each socket that its parent sends.

It is started as a module, never by re-running the user's program, so scripts need no `if __name__` guard.
"""

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import sys
from multiprocessing.connection import Connection, wait
from typing import Any

from ferrule.compiler.processes import kill_group
from ferrule.errors import CompileError, summarize
from ferrule.triton_api import CompilationError, CompileTimeAssertionFailure, knobs
from ferrule.triton_api.binaries import (
    UnfaithfulCopyError,
    adopt_installation_hash,
    compile_in_worker,
    warm_up_compiler,
)
from ferrule.triton_api.portable import assume_target

_PR_SET_PDEATHSIG = 1
# The thread that launches and times kernels must not wait for a core.
_NICENESS = 10


def _sendable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return CompileError(summarize(error))
    return copy


def _compile(
    environment: dict[str, str], path: list[str], cache: str, installation: str, job: bytes
) -> tuple[str, Any]:
    if environment != os.environ:
        os.environ.clear()
        os.environ.update(environment)
    sys.path[:] = path
    vars(knobs.cache)["dir"] = cache
    adopt_installation_hash(installation)
    try:
        target, arguments = pickle.loads(job)
    except Exception as error:
        return "unfit", summarize(error)
    assume_target(target)
    try:
        compile_in_worker(*arguments)
    except UnfaithfulCopyError as error:
        return "unfit", str(error)
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, CompileTimeAssertionFailure):
            cause = cause.__cause__
        if cause is None and isinstance(error, CompilationError):
            # Quick to repeat in the parent, which has the real objects and can give the whole traceback.
            return "rejected", None
        return "failed", _sendable(cause or error)
    return "done", None


def _serve(connection: Connection) -> None:
    os.setpgid(0, 0)  # so that one signal also reaches a running assembler
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(_NICENESS)
    connection.send(("ready", os.getpid()))
    while True:
        reply = _compile(*connection.recv())
        sys.stdout.flush()
        connection.send(reply)


def _reap(workers: dict[int, Connection]) -> None:
    while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        kill_group(ended[0])
        with contextlib.suppress(OSError), workers.pop(ended[0]) as connection:
            connection.send(("died", os.waitstatus_to_exitcode(ended[1])))


def main(control: socket.socket, parent: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the parent ignores it, no child could be waited for
    warm_up_compiler()
    workers: dict[int, Connection] = {}
    try:
        # A fork of the parent could keep the socket open after the parent's death.
        while os.getppid() == parent:
            if wait([control], 0.1):
                descriptors = socket.recv_fds(control, 1, 1)[1]
                if not descriptors:
                    return
                connection = Connection(descriptors[0])
                if (worker := os.fork()) == 0:
                    try:
                        control.close()
                        for inherited in workers.values():
                            inherited.close()
                        _serve(connection)
                    finally:
                        os._exit(0)
                workers[worker] = connection
            _reap(workers)
    finally:
        for worker in workers:
            kill_group(worker)


if __name__ == "__main__":
    try:
        main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    finally:
        os._exit(0)
