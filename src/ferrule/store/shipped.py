"""Results that a library ships beside its code. They are only ever read, and a bad file never fails a launch."""

import importlib.util
import io
import os
import stat
import sys
import zipimport
from collections.abc import Iterator
from typing import Any

from ferrule import log
from ferrule.errors import summarize
from ferrule.locks import Lock
from ferrule.store import exchange
from ferrule.store.json_files import FormatError, read_at_most
from ferrule.store.records import Family, History, Problem

FILE_NAME = "ferrule-results.json"
MAX_BYTES = 64 << 20

_Contents = dict[Family, dict[Problem, History]]

_lock = Lock()
_files: dict[str, _Contents] = {}


def _unimported_folders(module: str) -> Iterator[str]:
    """A workload names kernels whose library may not have been imported yet, and need not be."""
    package, *inner = module.split(".")
    spec = importlib.util.find_spec(package) if package.isidentifier() and package != "__main__" else None
    for root in (spec and spec.submodule_search_locations) or ():
        yield from (os.path.join(root, *inner[:depth]) for depth in range(len(inner), -1, -1))


def _folders(module: str) -> Iterator[str]:
    """The module's folder, and then the folders of its enclosing packages."""
    loaded = sys.modules.get(module)
    if loaded is None:
        yield from _unimported_folders(module)
    if isinstance(file := getattr(loaded, "__file__", None), str):
        yield os.path.dirname(file)
    # Under `python -m` a module is called __main__, and only its spec has the real name.
    name = getattr(getattr(loaded, "__spec__", None), "name", None) or module
    while name := name.rpartition(".")[0]:
        yield from getattr(sys.modules.get(name), "__path__", ())


def _from_archive(path: str) -> bytes | None:
    try:
        return zipimport.zipimporter(os.path.dirname(path)).get_data(path)
    except (zipimport.ZipImportError, OSError):  # there is no such archive, or no such member
        return None


def _bytes_of(path: str) -> bytes | None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FormatError(f"{path} is not a regular file.")
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        return _from_archive(path)
    with open(path, "rb") as file:
        return bytes(read_at_most(file, MAX_BYTES + 1))


def _parse(path: str) -> _Contents:
    contents: _Contents = {}
    if (data := _bytes_of(path)) is None:
        return contents
    if os.path.basename(os.path.dirname(path)) in ("site-packages", "dist-packages"):
        raise FormatError(f"{path} is in a folder that all libraries share. Move it and its module into a package.")
    if len(data) > MAX_BYTES:
        raise FormatError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Export it with --winners-only.")
    for problem, history in exchange.read(path, io.BytesIO(data)):
        contents.setdefault(problem.family, {})[problem] = history
    return contents


def _contents(path: str) -> _Contents:
    with _lock:
        if path not in _files:
            try:
                _files[path] = _parse(path)
            except Exception as error:
                _files[path] = {}
                reason = error if isinstance(error, FormatError) else f"Cannot read {path}: {summarize(error)}."
                log.warn_once(("shipped", path), f"{reason} The results that it ships are not used.")
        return _files[path]


def _files_of(module: str) -> list[_Contents]:
    try:
        folders = dict.fromkeys(map(os.path.abspath, _folders(module)))
    except Exception as error:  # anything can be put in sys.modules
        log.warn_once(("shipped", module), f"Cannot look for results shipped with {module}: {summarize(error)}.")
        return []
    return [_contents(os.path.join(folder, FILE_NAME)) for folder in folders]


def home_of(fn: Any) -> str:
    """The module whose package may ship a kernel's results. For a generated kernel, its scalar function's module."""
    return str(getattr(fn, "_ferrule_home", fn.__module__))


def shipped_with(module: str, family: Family) -> dict[Problem, History]:
    """The shipped results for a family. Where several files have a problem, the file nearest to the module wins."""
    found: dict[Problem, History] = {}
    for contents in _files_of(module):
        for problem, history in contents.get(family, {}).items():
            found[problem] = found[problem].over(history) if problem in found else history
    return found


def shipped_devices(module: str, compiler: str) -> set[str]:
    return {family.device for contents in _files_of(module) for family in contents if family.compiler == compiler}
