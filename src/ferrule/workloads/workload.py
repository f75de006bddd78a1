"""A workload file: a header, then one JSON object on each line. Any number of processes may add to it at once.

A change to what the lines mean needs a new VERSION, and a sample under tests/workloads/samples/.
"""

import contextlib
import dataclasses
import fcntl
import json
import mmap
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar, get_origin

from ferrule import log
from ferrule.store import json_files
from ferrule.store.json_files import FormatError

KIND, VERSION = "ferrule workload", 1
MAX_BYTES = 1 << 30
_PRIVATE = 0o600
# The `obstacle` of a tuner whose binaries cannot be predicted. Its actual launch is recorded as a separate variant.
OPAQUE = "beneath its tuner lies another, or a layer with a `run` of its own"
File = str | os.PathLike[str]
_Record = TypeVar("_Record")


@dataclass(frozen=True)
class RecordedConfig:
    """One config, and the arguments and grid that it gives the call."""

    name: str  # the config's name in the store
    values: dict[str, Any]
    derived: dict[str, Any]  # by heuristics beneath the tuner
    descriptors: dict[str, Any]  # as the config's hook leaves them
    grid: list[int]  # empty if the grid function fails
    pre_hook: Any


@dataclass(frozen=True)
class Tuning:
    """A recorded tuning request. The fields from `key` to `constants` are those of the store's problem."""

    shown: str
    home: str  # the module whose package may ship results
    key: str
    buckets: str
    dtypes: str
    constants: str
    rules: list[str]  # the heuristics beneath the tuner, which are part of the code's identity
    timer: str  # "ferrule", "triton" (a do_bench of Triton's, which needs a GPU) or "own"
    search: str
    verify: Any  # None follows the setting
    reference: str
    options: dict[str, Any]  # the tuner's options, hooks included
    configs: list[RecordedConfig]


@dataclass(frozen=True)
class Variant:
    """One way that a kernel was launched. Values are as `encoding` writes them."""

    variant: str  # equal for launches that need the same binaries and the same tuning
    kernel: str
    code: str
    program: str
    args: list[Any]
    kwargs: dict[str, Any]
    storages: list[dict[str, Any]]
    grid: list[int]  # empty beneath a tuner, and for a `warmup`
    obstacle: str  # why it can be compiled from the record, but not tuned
    tuning: Tuning | None = None
    formulas: Any = None  # of the grid and the heuristics, for an export. Optional


def _checked(cls: type[_Record], found: Any) -> _Record:
    if not isinstance(found, dict):
        raise ValueError(f"a {cls.__name__.removeprefix('Recorded').lower()} is not an object")
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    declared = {each.name: each.type for each in fields if each.name in found or each.name != "formulas"}
    for name, kind in declared.items():
        plain = get_origin(kind) or kind
        if name not in found or (plain in (str, list, dict) and not isinstance(found[name], plain)):
            raise ValueError(f"{name!r} is missing or of the wrong type")
    return cls(**{name: found[name] for name in declared})


def _variant(found: dict[str, Any]) -> Variant:
    variant = _checked(Variant, found)
    if variant.tuning is None:
        return variant
    tuning = _checked(Tuning, variant.tuning)
    configs = [_checked(RecordedConfig, config) for config in tuning.configs]
    if not configs:
        raise ValueError("'configs' is empty")
    return dataclasses.replace(variant, tuning=dataclasses.replace(tuning, configs=configs))


@dataclass
class Workload:
    programs: dict[str, list[Any]] = field(default_factory=dict)  # the first object of each is the kernel
    variants: dict[str, Variant] = field(default_factory=dict)
    omitted: dict[str, str] = field(default_factory=dict)  # the reason, by kernel name

    @classmethod
    def read(cls, path: File) -> "Workload":
        lines = json_files.read_text(path, MAX_BYTES).split("\n")
        try:
            header = json.loads(lines[0])
        except (ValueError, RecursionError):
            header = None
        json_files.check_header(path, header, KIND, VERSION)
        workload = cls()
        for number, line in enumerate(lines[1:], 2):
            try:
                if line.strip():
                    workload._add(json_files.parse(path, line, number))
            except FormatError:
                if number < len(lines):
                    raise
                log.logger.warning("%s ends in an unfinished line, which is left out.", path)
            except (TypeError, ValueError) as error:
                raise FormatError(f"{path} is damaged at line {number}: {error}.") from None
        return workload

    def _add(self, found: Any) -> None:
        if isinstance(found, dict) and "variant" in found:
            variant = _variant(found)
            if variant.program not in self.programs:
                raise ValueError("its program is not on an earlier line")
            # A variant that was first seen during a graph capture lacks the contents of its tensors.
            if variant.variant not in self.variants or self.variants[variant.variant].obstacle:
                self.variants[variant.variant] = variant
        elif isinstance(found, dict) and isinstance(found.get("objects"), list) and "program" in found:
            self.programs[found["program"]] = found["objects"]
        elif isinstance(found, dict) and "omitted" in found:
            self.omitted[str(found["omitted"])] = str(found.get("reason"))
        else:
            raise ValueError("it is neither a program nor a variant")

    def codes(self) -> set[tuple[str, str]]:
        """Each kernel's name and code, as the store has them."""
        return {(variant.kernel, variant.code) for variant in self.variants.values()}


def _create_private(path: str, flags: int) -> int:
    return os.open(path, flags, _PRIVATE)


def _make_private(file: BinaryIO) -> None:
    """Raises for a file that others can read, if this user may not change that."""
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and stat.S_IMODE(status.st_mode) != _PRIVATE:
        try:
            os.fchmod(file.fileno(), _PRIVATE)
        except OSError as error:
            if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                raise FormatError(
                    f"Cannot make {file.name} private to its owner: {error.strerror}. Record to a file of your own."
                ) from None


@contextlib.contextmanager
def _locked(path: File) -> Iterator[BinaryIO]:
    try:
        with open(path, "a+b", opener=_create_private) as file:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_size:
                _make_private(file)  # the umask may have taken the owner's own rights
                file.write(json.dumps({"format": KIND, "version": VERSION}).encode() + b"\n")
                file.flush()
            yield file
    except OSError as error:
        raise FormatError(f"Cannot write {path}: {error.strerror}.") from None


def open_to_add(path: File) -> Workload:
    """Creates the file, or reads it. Anything but a workload is refused and left as it is."""
    with _locked(path) as file:
        workload = Workload.read(path)
        file.seek(0)
        if not json.detect_encoding(file.read(4)).startswith("utf-8"):
            raise FormatError(f"{path} can be read but not added to, since it is not UTF-8. Record to another file.")
        _make_private(file)
        return workload


def _finish_last_line(file: BinaryIO) -> None:
    """Repair a last line with no newline: a writer may have been killed in it, or an editor may have trimmed it."""
    file.seek(-1, os.SEEK_END)
    if file.read(1) != b"\n":
        file.seek(0)
        whole, _, last = file.read().rpartition(b"\n")
        try:
            json.loads(last)
            file.write(b"\n")
        except ValueError:
            file.truncate(len(whole) + 1)


def _has_program(file: BinaryIO, name: str) -> bool:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(_line({"program": name})[:-2]) >= 0


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def append(path: File, entry: dict[str, Any], objects: list[Any] | None = None) -> None:
    """Append an entry, after its program if the file lacks that. Other processes may extend or empty the file."""
    with _locked(path) as file:
        _make_private(file)
        _finish_last_line(file)
        text = _line(entry)
        if objects and not _has_program(file, entry["program"]):
            text = _line({"program": entry["program"], "objects": objects}) + text
        if os.fstat(file.fileno()).st_size + len(text) > MAX_BYTES:
            raise FormatError(f"{path} has reached the limit of {MAX_BYTES >> 20} MiB.")
        file.write(text)
