"""A bundle on disk. A change to what its manifest means needs a new VERSION, and a sample in tests/bundles/samples/."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from ferrule.store import json_files
from ferrule.store.json_files import FormatError

KIND, VERSION = "ferrule bundle", 1
NAME = "manifest.json"
MAX_BYTES = 256 << 20


def _checksum(manifest: dict[str, Any]) -> str:
    """A checksum of the parsed contents, so that line ends and spacing may change."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _header(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    manifest = json_files.parse(path, json_files.read_text(path, MAX_BYTES))
    json_files.check_header(path, manifest, KIND, VERSION)
    return dict(manifest)


def read(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and the binaries by file. All are checked."""
    manifest, images = _header(folder), {}
    if manifest.get("checksum") != _checksum(manifest):
        raise FormatError(f"{folder / NAME} is damaged: it does not have its checksum. Export the bundle again.")
    for record in manifest["records"]:
        path = folder / record["binary"]
        try:
            image = images[record["binary"]] = path.read_bytes() if path.stat().st_size == record["size"] else b""
        except OSError as error:
            raise FormatError(f"Cannot read {path}: {error.strerror}.") from None
        if hashlib.sha256(image).hexdigest() != record["sha256"]:
            raise FormatError(f"{path} is damaged: it does not have its checksum. Export the bundle again.")
    return manifest, images


def own_files(folder: Path) -> list[str]:
    """The files of the bundle in `folder`. A non-empty folder without a bundle is refused, so that nothing is lost."""
    try:
        if not folder.exists() or not any(folder.iterdir()):
            return []
    except OSError as error:
        raise FormatError(f"Cannot write a bundle to {folder}: {error.strerror}.") from None
    try:
        files = _header(folder).get("files")
    except FormatError as error:
        raise FormatError(f"{folder} is neither empty nor a bundle. Name a new folder, or delete it. {error}") from None
    return [
        name
        for name in (files if isinstance(files, dict) else ())
        if (folder / name).resolve().is_relative_to(folder.resolve())
    ]


def _text(manifest: dict[str, Any]) -> str:
    """One record or function on each line."""

    def value(item: Any) -> str:
        if isinstance(item, list):
            return "[\n" + ",\n".join(f"  {json.dumps(each, separators=(',', ':'))}" for each in item) + "\n ]"
        return json.dumps(item, indent=2)

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {value(item)}" for key, item in manifest.items()) + "\n}\n"


def write(folder: Path, contents: dict[str, Any], files: dict[str, bytes]) -> None:
    """Replaces the bundle that is there, and leaves other files alone."""
    stale = set(own_files(folder)) - files.keys()
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    manifest = {"format": KIND, "version": VERSION, **contents, "files": digests}
    files = {**files, NAME: _text({**manifest, "checksum": _checksum(manifest)}).encode()}
    draft = (folder if folder.is_dir() else folder.parent) / f".ferrule-{secrets.token_hex(8)}.tmp"
    try:
        for name, data in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        if not folder.is_dir():
            os.rename(draft, folder)
            return
        for name in files:  # the manifest is the last
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft / name, folder / name)
        for name in stale:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
                os.removedirs((folder / name).parent)
    except OSError as error:
        raise FormatError(f"Cannot write a bundle to {folder}: {error.strerror}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
