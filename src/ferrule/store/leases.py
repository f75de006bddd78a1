"""Leases: the exclusive right to tune one problem, which lasts while its holder renews it."""

import functools
import itertools
import math
import os
import secrets
import time
from pathlib import Path

from ferrule.locks import Lock, after_fork, start_thread
from ferrule.settings import current
from ferrule.store.records import Problem
from ferrule.store.store import Store
from ferrule.triton_api.code import digest_of

LEASE_SECONDS = 15.0
_RENEWALS_PER_LEASE = 4
_BACKGROUND = " background"

_serial = itertools.count()


@functools.cache
def _machine() -> str:
    """An id that is equal for processes in the same PID namespace."""
    try:
        return digest_of(Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid"))
    except OSError:
        return secrets.token_hex(16)


def has_ended(holder: str) -> bool:
    """Whether a holder is known to be dead. A holder on another machine never is: its lease has to expire."""
    machine, process, *_ = [*str(holder).split(), "", ""]
    if machine != _machine() or not process.isdecimal() or len(process) > 8:
        return False
    try:
        os.kill(int(process), 0)
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


class _Keeper:
    """Renews all of this process's leases, on a thread that runs only while there are any."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._held: dict[str, tuple[Store, float]] = {}  # each with the time at which renewals stop
        self._running = False

    def add(self, holder: str, store: Store, seconds: float) -> None:
        with self._lock:
            self._held[holder] = store, time.monotonic() + seconds
            if not self._running:
                self._running = start_thread("leases", self._renew) is not None  # or the lease may run out

    def remove(self, holder: str) -> bool:
        with self._lock:
            return self._held.pop(holder, None) is not None

    def _renew(self) -> None:
        while True:
            time.sleep(LEASE_SECONDS / _RENEWALS_PER_LEASE)
            with self._lock:
                held = {holder: store for holder, (store, end) in self._held.items() if time.monotonic() < end}
                if not held:
                    self._running = False
                    return
            for store in set(held.values()):
                store.renew([holder for holder in held if held[holder] is store], LEASE_SECONDS)


_keeper = _Keeper()


@after_fork
def _leave_the_parents_leases() -> None:
    global _keeper
    _keeper = _Keeper()
    _machine.cache_clear()


class Lease:
    """A `background` holder advances only as its program's calls arrive, so a foreground tuning may take its lease."""

    def __init__(self, store: Store, problem: Problem, *, background: bool = False) -> None:
        self._store, self._problem, self._background = store, problem, background
        self._holder = f"{_machine()} {os.getpid()} {next(_serial)}{_BACKGROUND * background}"

    def _may_replace(self, holder: str) -> bool:
        return has_ended(holder) or (str(holder).endswith(_BACKGROUND) and not self._background)

    def claim(self) -> bool:
        """Try to take the lease, without waiting."""
        claimed = self._store.claim(self._problem, self._holder, LEASE_SECONDS, self._may_replace)
        if claimed:
            # The calls that drive a background sweep may stop for good, so its lease is renewed only for a while.
            _keeper.add(self._holder, self._store, current().lease_wait if self._background else math.inf)
        return claimed

    def release(self) -> None:
        if _keeper.remove(self._holder):
            self._store.release(self._problem, self._holder)
