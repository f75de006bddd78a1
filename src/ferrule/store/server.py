"""A client for a database server, which may stop answering without ever closing the connection."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ferrule.locks import Lock
from ferrule.store.store import Client, T

ANSWER_SECONDS = 10.0
# A server takes about a hundred connections, and a fleet has more processes than that.
IDLE_SECONDS = 3.0

_Queries = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]


class ServerClient(Client):
    """Queries run on a thread, so that the caller can time out. The thread disconnects and ends when idle."""

    def __init__(self, url: str) -> None:
        super().__init__(url, "The local copy is used until it is back.")
        self._queries: _Queries | None = None
        self._queries_lock = Lock()

    def _run(self, action: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        with self._queries_lock:
            if self._queries is None:
                queries = _Queries()
                threading.Thread(target=self._serve, args=(queries,), name="ferrule-store", daemon=True).start()
                self._queries = queries
            self._queries.put((action, answer))
        try:
            return answer.result(ANSWER_SECONDS)
        except TimeoutError:
            raise TimeoutError(f"no answer within {ANSWER_SECONDS:g} s") from None
        finally:
            if not answer.done():
                self._queries = None  # the thread is stuck, so the next query starts another

    def _serve(self, queries: _Queries) -> None:
        while True:
            try:
                action, answer = queries.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._queries_lock:
                    if not queries.empty():
                        continue
                    if self._queries is queries:
                        self._queries = None
                    if self._database and self._queries is None:
                        self._database.engine.dispose()
                return
            try:
                answer.set_result(action())
            except Exception as error:
                answer.set_exception(error)

    def leave_connections(self) -> None:
        self._queries = None
        super().leave_connections()
