"""Keeps Triton's cache of binaries usable: writable, undamaged, and private when caches are off."""

import atexit
import collections
import contextlib
import json
import os
import shutil
import struct
import tempfile
from pathlib import Path
from typing import Any

from triton.runtime.cache import _base32, get_cache_manager

from ferrule import log
from ferrule.locks import Lock
from ferrule.settings import current
from ferrule.triton_api import CompiledKernel, knobs

_BINARIES = (".cubin", ".hsaco")

_lock = Lock()
_writable: dict[str, bool] = {}
_borrowed: set[str] = set()
# While a private folder replaces the cache: that folder, and the user's override of the knob.
_standing_in: tuple[str, str | None] | None = None


def is_writable(folder: str | os.PathLike[str]) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


def _private_folder() -> str:
    folder, owner = tempfile.mkdtemp(prefix="ferrule-binaries-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder


def _users_override() -> str | None:
    override: str | None = vars(knobs.cache).get("dir")
    return _standing_in[1] if _standing_in and override == _standing_in[0] else override


def chosen_folder() -> str:
    """The folder that Triton would use if left alone."""
    return _users_override() or str(vars(type(knobs.cache))["dir"].get())


def prepare_disk_cache() -> str:
    """Point Triton at a folder that it may write, and return it."""
    global _standing_in
    with _lock:
        overrides = vars(knobs.cache)  # assigning the knob would also export it to child processes
        if _standing_in and overrides.get("dir") != _standing_in[0]:
            _standing_in = None  # the user has moved the cache since
        chosen, folder = _users_override(), chosen_folder()
        usable = not current().disable_caches
        if usable and folder not in _writable:
            _writable[folder] = is_writable(folder)
        if usable and not _writable[folder]:
            usable = False
            log.warn_once(
                "read-only folder",
                f"Cannot write to {folder}, so compiled kernels and tuning results may not outlast this process. "
                "Point TRITON_CACHE_DIR and FERRULE_CACHE_DIR at writable folders.",
            )
        if not usable and not _standing_in:
            _standing_in = _private_folder(), chosen
            overrides["dir"] = _standing_in[0]
        elif usable and _standing_in:
            _standing_in = None
            del overrides["dir"]
            overrides.update({"dir": chosen} if chosen else {})
        return _standing_in[0] if _standing_in else folder


def _is_whole_elf(path: str) -> bool:
    """The driver is given no length, so it would read past the end of a truncated binary."""
    with open(path, "rb") as file:
        header, size = file.read(64), os.fstat(file.fileno()).st_size
    if len(header) < 64 or header[:4] != b"\x7fELF":
        return False
    segments, sections, segment_size, segment_count, section_size, section_count = struct.unpack_from(
        "<QQ6xHHHH", header, 32
    )
    return bool(size >= max(segments + segment_size * segment_count, sections + section_size * section_count))


def _borrow(entry: str | None) -> None:
    """Copies an entry from a read-only cache, as in an image. Only once, in case the original is damaged."""
    with _lock:
        if entry and _standing_in and not current().disable_caches and entry not in _borrowed:
            _borrowed.add(entry)
            original = os.path.join(chosen_folder(), os.path.basename(entry))
            with contextlib.suppress(OSError):
                for name in os.listdir(original):
                    shutil.copyfile(os.path.join(original, name), os.path.join(entry, name))


def _index_name(name: str) -> str:
    return f"{name[:150]}.json"


def _has_no_folder(key: str) -> bool:
    """Asking Triton would make the folder, and on a busy disk that can stall a call for 50 ms."""
    plain = knobs.cache.manager_class is None and not _standing_in
    return plain and not os.path.exists(os.path.join(knobs.cache.dir, _base32(key)))


def has_binary(key: str, name: str) -> bool:
    """Whether the cache holds this compile. A damaged entry is removed, with a warning."""
    if _has_no_folder(key):
        return False
    manager = get_cache_manager(key)
    index, folder = _index_name(name), getattr(manager, "cache_dir", None)
    _borrow(folder)
    try:
        # Newer versions report a damaged listing as a missing one.
        listed = hasattr(manager, "has_file") and manager.has_file(f"__grp__{index}")
        files = manager.get_group(index) or {}
        if index not in files and not listed:
            return False
        with open(files[index]) as file:
            json.load(file)
        binaries = [path for path in files.values() if path.endswith(_BINARIES)]
        if binaries and all(map(_is_whole_elf, binaries)):
            return True
    except (OSError, ValueError, AttributeError, KeyError):
        pass
    log.warn_once("damaged binary", f"{name}: the cached binary in {folder} is damaged, and is compiled again.")
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return False


class _Listings(collections.UserDict[str, Any]):
    """A binary's `asm`, in which a path stands for a text that has yet to be read."""

    def __getitem__(self, stage: str) -> Any:
        if isinstance(listing := self.data[stage], Path):
            listing = self.data[stage] = listing.read_text()
        return listing


def open_without_listings(key: str, source: Any) -> CompiledKernel:
    """Opens a cached binary lazily. Triton would read the text of every stage now, which can be megabytes."""
    files = get_cache_manager(key).get_group(_index_name(source.name))
    needed = {name: path for name, path in files.items() if name.endswith((".json", *_BINARIES))}
    binary = CompiledKernel(source, needed, key)
    listings = _Listings()
    listings.data = binary.asm  # which also knows how to disassemble
    listings.update({Path(path).suffix[1:]: Path(path) for name, path in files.items() if name not in needed})
    binary.asm, binary.metadata_group = listings, files
    return binary
