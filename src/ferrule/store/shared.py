"""A store on a server, with a local copy as a read-through cache.

The server is authoritative. The copy serves the results that it has, takes writes during an outage, and afterwards
sends the server the results that were tuned meanwhile.
"""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule.store.records import SUSPECT, Family, FamilyResults, History, Problem, Timing, Winner
from ferrule.store.server import ServerClient
from ferrule.store.store import Client, Store, T

if TYPE_CHECKING:
    from ferrule.store.database import Database


class _CopyClient(Client):
    """A machine that cannot keep the file, as with a read-only home, keeps its copy in memory."""

    def __init__(self, file: Path) -> None:
        super().__init__(file, "This process keeps its copy of the shared database in memory.")
        self._memory = Client("sqlite://")
        self.families: set[Family] = set()  # the families that this process uses
        self._moved: set[Family] = set()

    def _move(self, family: Family) -> None:
        """Copy a family's results from the file, which may be readable though not writable, into memory."""
        known: dict[Problem, History] = super().attempt("read", lambda database: database.histories(family, ()), {})
        self._memory.attempt("write", lambda database: database.overwrite(known), None)

    def attempt(self, access: str, action: Callable[["Database"], T], otherwise: T) -> T:
        with self._lock:
            result = otherwise if self.failures else super().attempt(access, action, otherwise)
            if not self.failures:
                return result
            for family in self.families.copy() - self._moved:
                self._move(family)
                self._moved.add(family)
            return self._memory.attempt(access, action, otherwise)


def _is_ahead(ours: History, theirs: History | None) -> bool:
    """Whether the copy has something that the server lacks: the problem, a winner, or the outcome of a later search."""
    if theirs is None or not theirs.updated:
        return True
    if ours.winner and not theirs.winner:
        verdict = theirs.timings.get(ours.winner.config)
        return verdict is None or verdict.status == "timed"
    if theirs.winner and not ours.winner:
        return False
    if ours.winner and theirs.winner and theirs.winner.rivals(ours.winner) and not ours.condemns(theirs.winner.config):
        return False
    return ours.updated > theirs.updated


class SharedStore(Store):
    def __init__(self, url: str, file: Path) -> None:
        super().__init__(ServerClient(url))
        self._copy_client = _CopyClient(file)
        self._copy = Store(self._copy_client)
        self._unsent: dict[Problem, Winner | None] = {}  # with the winner that this process set out to replace
        self._claimed_on_copy: set[str] = set()

    def _keep(self, histories: dict[Problem, History]) -> None:
        self._copy.client.attempt("write", lambda database: database.overwrite(histories), None)

    def _fetch(self, problem: Problem) -> History | None:
        return self.client.attempt("read", lambda database: database.history(problem), None)

    def _offer(self, problem: Problem) -> None:
        ours, unsent, replaced = self._copy.latest(problem), problem in self._unsent, self._unsent.get(problem)

        def offer(database: "Database") -> History:
            theirs = database.history(problem)
            ahead = _is_ahead(ours, theirs) or (replaced is not None and theirs.winner == replaced)
            if not ahead and not unsent:
                return theirs
            news = [t for t in ours.timings.values() if ahead or t.status in SUSPECT or t.config not in theirs.timings]
            winner = ours.winner if ahead else None
            # The server's verdicts stay, unless the config has since been verified and has won.
            news = [t for t in news if not theirs.condemns(t.config) or (winner and t.config == winner.config)]
            database.record(problem, news, winner, fresh=False, seen=theirs.winner)
            return database.history(problem)

        if theirs := self.client.attempt("write", offer, None):
            self._unsent.pop(problem, None)
            self._keep({problem: theirs})

    def _catch_up(self) -> None:
        for problem in list(self._unsent):
            self._offer(problem)
            if problem in self._unsent:
                return

    def has_stored_all(self) -> bool:
        self._catch_up()
        return not self._unsent

    def _reconcile(self, ours: dict[Problem, History], theirs: dict[Problem, History]) -> None:
        ahead = [problem for problem, history in ours.items() if _is_ahead(history, theirs.get(problem))]
        behind = theirs.keys() - ahead
        self._keep({p: theirs[p] for p in behind if p not in ours or ours[p].updated != theirs[p].updated})
        for problem in ahead:
            self._offer(problem)

    def _synchronize(self, family: Family) -> None:
        ours: dict[Problem, History] = self._copy.client.attempt("read", lambda db: db.histories(family), {})
        stamps = {history.updated for history in ours.values() if isinstance(history.updated, float)}
        if (theirs := self.client.attempt("read", lambda db: db.histories(family, stamps), None)) is not None:
            self._reconcile(ours, theirs)

    def read_family(self, family: Family) -> FamilyResults:
        self._copy_client.families.add(family)
        failures = self._copy.client.failures
        self._synchronize(family)
        if self._copy.client.failures != failures:  # the copy has moved to memory
            self._synchronize(family)
        return self._copy.read_family(family)

    def devices(self, compiler: str) -> list[str]:
        return sorted({*super().devices(compiler), *self._copy.devices(compiler)})

    def latest(self, problem: Problem) -> History:
        self._catch_up()
        ours, theirs = self._copy.latest(problem), self._fetch(problem)
        if theirs is None:
            return ours
        if not theirs.winner and not ours.updated:
            return theirs  # an unfinished sweep is not worth copying
        self._reconcile({problem: ours} if ours.updated else {}, {problem: theirs} if theirs.updated else {})
        return self._copy.latest(problem) if ours.updated and _is_ahead(ours, theirs) else theirs

    def history(self, problem: Problem) -> History:
        ours = self._copy.latest(problem)
        return ours if ours.winner else self.latest(problem)

    def record(
        self,
        problem: Problem,
        timings: Sequence[Timing],
        winner: Winner | None = None,
        *,
        fresh: bool = False,
        seen: Winner | None = None,
    ) -> Winner | None:
        self._catch_up()

        def record(database: "Database") -> History:
            database.record(problem, timings, winner, fresh=fresh, seen=seen)
            return database.history(problem)

        if theirs := self.client.attempt("write", record, None):
            if winner or fresh or problem == Problem.of_crashes(problem.family):
                self._keep({problem: theirs})
            return theirs.winner
        standing = self._copy.record(problem, timings, winner, fresh=fresh, seen=seen)
        self._unsent[problem] = seen
        return standing

    def clear_crashes(self, family: Family) -> None:
        super().clear_crashes(family)
        self._copy.clear_crashes(family)

    def claim(self, problem: Problem, holder: str, seconds: float, replaces: Callable[[str], bool]) -> bool:
        claimed = self.client.attempt("write", lambda db: db.claim(problem, holder, seconds, replaces), None)
        # Without the server, the processes of one machine can still agree.
        if claimed is None and (claimed := self._copy.claim(problem, holder, seconds, replaces)):
            self._claimed_on_copy.add(holder)
        return bool(claimed)

    def renew(self, holders: Collection[str], seconds: float) -> None:
        super().renew(holders, seconds)
        if self._claimed_on_copy:
            self._copy.renew(holders, seconds)

    def release(self, problem: Problem, holder: str) -> None:
        if holder in self._claimed_on_copy:
            self._claimed_on_copy.discard(holder)
            self._copy.release(problem, holder)
        else:
            super().release(problem, holder)

    def leave_connections(self) -> None:
        super().leave_connections()
        self._copy.leave_connections()
