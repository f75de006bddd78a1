"""Peers that need setting up before they are imported."""

import functools
import importlib
import importlib.util
import os
import tempfile
from types import ModuleType

from benchmarks.session import Session


def has_flaggems() -> bool:
    return importlib.util.find_spec("flag_gems") is not None


@functools.cache
def _flaggems_folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="flaggems-")


def flaggems() -> ModuleType:
    # Its import opens a database, which should not be the user's.
    os.environ.setdefault("FLAGGEMS_CACHE_DIR", _flaggems_folder().name)
    os.environ.setdefault("GEMS_VENDOR", "nvidia")
    return importlib.import_module("flag_gems")


def flashinfer(session: Session) -> ModuleType | None:
    return importlib.import_module("flashinfer") if session.peers and importlib.util.find_spec("flashinfer") else None
