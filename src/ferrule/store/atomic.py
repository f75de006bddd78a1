"""Writes a file atomically."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from typing import Literal, TextIO

from ferrule.store.json_files import FormatError


def _open(path: str, mode: Literal["w", "x"]) -> TextIO:
    return open(path, mode, encoding="utf-8", errors="backslashreplace", newline="\n")


@contextlib.contextmanager
def _beside(target: str) -> Iterator[TextIO]:
    exists = os.path.exists(target)
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = os.path.join(os.path.dirname(target), f".ferrule-{secrets.token_hex(8)}.tmp")
    try:
        with _open(draft, "x") as file:
            if exists:
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[TextIO]:
    """Open a file for atomic replacement. A symlink is followed. A device or a pipe is written to directly."""
    special = not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path))
    try:
        with _open(path, "w") if special else _beside(os.path.realpath(path)) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FormatError(f"Cannot write {path}: {error.strerror or error}.") from None
