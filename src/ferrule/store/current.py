"""The store that the settings name."""

from pathlib import Path

from ferrule.locks import after_fork
from ferrule.settings import current
from ferrule.store.folder import local_file
from ferrule.store.shared import SharedStore
from ferrule.store.store import Client, Store

_open: dict[tuple[str | Path | None, Path | None], Store] = {}


def location() -> str | Path:
    return current().db_url or local_file()


def is_on_a_server(where: str | Path | None) -> bool:
    return isinstance(where, str) and not where.startswith("sqlite")


def current_store() -> Store:
    where = None if current().disable_caches else location()
    copy = local_file() if is_on_a_server(where) else None
    store = _open.get((where, copy))
    if store is None:
        _open.clear()
        store = _open.setdefault((where, copy), SharedStore(str(where), copy) if copy else Store(Client(where)))
    return store


@after_fork
def _leave_connections() -> None:
    for store in _open.values():
        store.leave_connections()
