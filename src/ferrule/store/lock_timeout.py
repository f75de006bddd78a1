"""How long a caller may still wait for SQLite's lock."""

import time

CALL_SECONDS = 4.0
# The rate at which a spent budget refills, and so the largest share of its time that a process spends waiting.
_RECOVERY = 0.1


class LockTimeout:
    """One time budget for all the database accesses of a call, since a cold call makes about ten."""

    def __init__(self, seconds: float) -> None:
        self._seconds = self._left = seconds
        self._counted_at = time.monotonic()
        self._problem: object = None

    def begin(self, problem: object) -> None:
        """Refill the budget when the problem changes, since that means a new call."""
        if self._problem not in (None, problem):
            self._left = self._seconds
        self._problem = problem

    def spend(self, waited: float) -> bool:
        """Charge a wait to the budget. Returns whether any budget is left."""
        now = time.monotonic()
        recovered = _RECOVERY * max(0.0, now - waited - self._counted_at)
        self._left, self._counted_at = max(0.0, min(self._seconds, self._left + recovered) - waited), now
        return self._left > 0
