"""Starts and kills the child processes that compile or run trials."""

import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys


def worker_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def _library_path() -> list[str]:
    """The entries of `sys.path` that a child needs. The script's folder is left out, as it could shadow modules."""
    files = [importlib.import_module(name).__file__ or "" for name in ("triton", "ferrule", "cloudpickle")]
    folders = {os.path.dirname(os.path.dirname(file)) for file in files}
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in sys.path if os.path.abspath(entry) in folders or entry in inherited]


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """A pair of sockets that block, even after `socket.setdefaulttimeout`."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


def start_child(
    module: str, channel: socket.socket, environment: dict[str, str], stdout: int | None = None
) -> subprocess.Popen[bytes]:
    """Runs a module with two arguments: the descriptor of `channel`, which is closed here, and this process's id."""
    with channel:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(channel.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            env={**environment, "PYTHONPATH": os.pathsep.join(_library_path())},
            pass_fds=[channel.fileno()],
            start_new_session=True,  # so that only the parent gets Ctrl-C
        )


def kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def killed_by(status: int | None) -> str:
    """The words " of SIGSEGV" for an exit status that stands for a signal, or ""."""
    return f" of {signal.Signals(-status).name}" if status and -status in set(signal.Signals) else ""
