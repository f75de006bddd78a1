"""Helpers for ferrule's JSON files. Each file names its format and version, and errors name the file."""

import json
import os
from typing import IO, Any

from ferrule.errors import FerruleError

_CHUNK = 1 << 18


class FormatError(FerruleError, ValueError):
    """A file cannot be read or written, or is damaged, too large, of another kind or of a newer version."""


def read_at_most(file: IO[bytes], limit: int) -> bytearray:
    """`file.read(limit)` would allocate the limit, however short the file is."""
    data = bytearray()
    while chunk := file.read(min(_CHUNK, limit - len(data))):
        data += chunk
    return data


def read_text(path: str | os.PathLike[str], max_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            data = bytearray() if too_large else read_at_most(file, max_bytes + 1)
    except (OSError, ValueError) as error:
        raise FormatError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if too_large or len(data) > max_bytes:
        raise FormatError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is damaged: byte {error.start} is not text.") from None


def parse(path: str | os.PathLike[str], text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path} is damaged at line {first_line + error.lineno - 1}: {error.msg}.") from None
    except RecursionError:
        raise FormatError(f"{path} is damaged: it is nested too deeply.") from None
    except ValueError:
        raise FormatError(f"{path} is damaged: it holds a number that is too long.") from None


def check_header(path: str | os.PathLike[str], header: Any, kind: str, newest: int) -> int:
    """The version of a file that begins with {"format": kind, "version": ...}."""
    found = header.get("format") if isinstance(header, dict) else None
    if found != kind:
        other = f", but {found!r}" if isinstance(found, str) and found.startswith("ferrule ") else ""
        raise FormatError(f"{path} is not a file of the format {kind!r}{other}.")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise FormatError(f"{path} is damaged: its version is {version!r}.")
    if version > newest:
        raise FormatError(f"{path} has format version {version}, and this ferrule reads up to {newest}. Upgrade it.")
    return version
