"""Where ferrule keeps its files. Machines that cannot see each other's locks each get a folder."""

import contextlib
import functools
import os
import shutil
import socket
import uuid
from pathlib import Path
from urllib.parse import quote

from ferrule.settings import current
from ferrule.store.mounts import LockKind, has_local_locks

_DATABASE = "tuning.db"
_HOSTS = "hosts"


def last_write(file: str | Path | None) -> int:
    """The modification time, or 0 if there is no such file."""
    try:
        return os.stat(file).st_mtime_ns if file else 0
    except OSError:
        return 0


def _databases(folder: Path) -> list[Path]:
    """The shared database and the per-machine databases, most recently written first."""
    found = [folder / _DATABASE, *folder.glob(f"{_HOSTS}/*/{_DATABASE}")]
    return sorted(filter(last_write, found), key=last_write, reverse=True)


def _copied_whole(source: Path, copy: Path) -> bool:
    """Copy a database. False if another machine wrote it meanwhile, as its journal or modification time shows."""
    before, journal = last_write(source), f"{source}-journal"
    with contextlib.suppress(OSError):
        if not os.path.exists(journal):
            shutil.copyfile(source, copy)
            return not os.path.exists(journal) and last_write(source) == before
    return False


def _start_from_latest(folder: Path, own: Path) -> None:
    """Seed this machine's folder with the latest database: a container or a batch job may never reuse its host name."""
    if sources := _databases(folder):
        (draft := folder / f".draft-{uuid.uuid4().hex}").mkdir()
        try:
            if any(_copied_whole(source, draft / _DATABASE) for source in sources):
                own.parent.mkdir(exist_ok=True)
                draft.rename(own)  # fails if another process has begun to use the folder
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@functools.lru_cache(maxsize=16)
def _safe_to_lock(folder: Path, lock: LockKind) -> Path:
    if not has_local_locks(folder, lock):
        return folder
    own = folder / _HOSTS / quote(socket.gethostname(), safe="")
    if os.path.isdir(own) or not has_local_locks(folder, "posix"):
        return own
    with contextlib.suppress(OSError):
        if os.path.isdir(folder) and not os.access(folder, os.W_OK):  # a read-only folder is used in place
            return next((file.parent for file in _databases(folder) if lock == "posix"), folder)
        _start_from_latest(folder, own)
    return own


def _shared_folder() -> Path:
    if chosen := current().cache_dir:
        return chosen
    import platformdirs

    return platformdirs.user_cache_path("ferrule")


def cache_folder() -> Path:
    return _safe_to_lock(_shared_folder(), "flock")


def local_file() -> Path:
    return _safe_to_lock(_shared_folder(), "posix") / _DATABASE


def is_split_by_machine() -> bool:
    return has_local_locks(_shared_folder(), "posix")
