"""Every setting, its `FERRULE_*` variable and its validation."""

import dataclasses
import itertools
import math
import os
import re
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ferrule import log
from ferrule.errors import SettingError, suggest
from ferrule.locks import Lock

Mode = Literal["tune", "background", "frozen", "deterministic"]
Reaction = Literal["ignore", "warn", "raise"]
_Parser = Callable[[Any], Any]


def _choice(*choices: str) -> _Parser:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return word

    return parse


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be true or false")
    return word in ("1", "true", "yes", "on")


def _count(least: int) -> _Parser:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"\d+", str(value).strip()) or int(value) < least:
            raise ValueError(f"must be a whole number of at least {least}")
        return int(value)

    return parse


def _seconds(value: Any) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise ValueError("must be a number of seconds above 0 and at most 1000000")
    return seconds


def _size(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("must be a number of bytes, or a size such as 512MiB")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def expand_home(path: str) -> str:
    if (expanded := os.path.expanduser(path)).startswith("~"):  # which would make a folder of that name
        raise ValueError(f"must be a path, and no home folder is known for {expanded.partition('/')[0]}")
    return expanded


def _path(value: Any) -> Path:
    # Text from a file of variables often carries a blank or a CR. A Path is exact.
    value = os.fspath(value) if isinstance(value, os.PathLike) else value.strip() if isinstance(value, str) else None
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("must be a path")
    return Path(os.path.abspath(expand_home(value)))


def _url(value: Any) -> str:
    if not isinstance(value, str) or not re.match(r"[\w+]+://", value.strip()):
        raise ValueError("must be an SQLAlchemy URL such as sqlite:////data/tuning.db")
    return value.strip()


def _target(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w+(-\w+)*", value.strip()):
        raise ValueError("must be a Halide target such as host or x86-64-linux-avx2")
    return value.strip()


def _schedule(value: Any) -> str:
    words = str(value).split()
    names = {name.lower(): name for name in ("builtin", "Adams2019", "Li2018", "Mullapudi2016")}
    name, flags = names.get(words[0].lower()) if words else None, words[1:]
    if not name or (flags and name == "builtin") or not all(re.fullmatch(r"\w+=\S+", flag) for flag in flags):
        raise ValueError(
            "must be builtin, Adams2019, Li2018 or Mullapudi2016, with flags as in 'Adams2019 beam_size=8'"
        )
    return " ".join([name, *flags])


def _setting(default: Any, parse: _Parser, *, secret: bool = False) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse}, repr=not secret)


@dataclass(frozen=True)
class Settings:
    """The values in force. docs/reference/settings.md describes each."""

    mode: Mode = _setting("tune", _choice("tune", "background", "frozen", "deterministic"))
    on_miss: Reaction = _setting("ignore", _choice("ignore", "warn", "raise"))
    on_compile: Reaction = _setting("ignore", _choice("ignore", "warn", "raise"))
    cache_dir: Path | None = _setting(None, _path)
    db_url: str | None = _setting(None, _url, secret=True)
    disable_caches: bool = _setting(False, _flag)
    retune: bool = _setting(False, _flag)
    compile_workers: int | None = _setting(None, _count(1))
    compile_deadline: float = _setting(180.0, _seconds)
    trial_deadline: float = _setting(10.0, _seconds)
    lease_wait: float = _setting(120.0, _seconds)
    search_budget: float = _setting(10.0, _seconds)
    max_spills: int = _setting(64, _count(0))
    max_key_values: int = _setting(32, _count(1))
    snapshot_budget: int = _setting(4 << 30, _size)
    host_snapshot_budget: int = _setting(4 << 30, _size)
    verify: bool = _setting(True, _flag)
    tune_generated: bool = _setting(False, _flag)
    batch_invariant: bool = _setting(False, _flag)
    cpu_backend: str = _setting("auto", _choice("auto", "halide", "interpreter"))
    cpu_target: str = _setting("host", _target)
    cpu_schedule: str = _setting("builtin", _schedule)
    log_level: str | None = _setting(None, _choice("debug", "info", "warning", "error", "critical"))


_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
_VARIABLES = {f"FERRULE_{name.upper()}": name for name in _FIELDS}
# Winners held in memory belong to one value of each of these.
_SOURCES_OF_WINNERS = ("cache_dir", "db_url", "disable_caches", "retune")

_lock = Lock()
_state: dict[str, Settings] = {}
_generation = 0
# For each setting that has been changed, its values by the number of the call, oldest first. The last is in force.
_stacks: dict[str, dict[int, Any]] = {}
_calls = itertools.count(1)
# Calls whose result has been dropped, so that no block can end them. The collector adds to this, in any thread.
_dropped: deque[tuple[int, tuple[str, ...]]] = deque()
os.register_at_fork(before=_lock.__enter__, after_in_parent=_lock.__exit__)  # no child gets half a change


def _parse(name: str, value: Any, spelling: str) -> Any:
    field = _FIELDS[name]
    if value is None and field.default is None:
        return None
    try:
        return field.metadata["parse"](value)
    except ValueError as error:
        shown = f", not {value!r}" if field.repr else ""
        raise SettingError(f"{spelling} {error}{shown}.") from None


def unknown_variables() -> list[str]:
    return [variable for variable in os.environ if variable.startswith("FERRULE_") and variable not in _VARIABLES]


def _from_environment() -> Settings:
    for variable in unknown_variables():
        log.warn_once(variable, f"{variable} is not a setting of ferrule. {suggest(variable, _VARIABLES)}")
    given = {variable: name for variable, name in _VARIABLES.items() if os.environ.get(variable, "").strip()}
    return Settings(**{name: _parse(name, os.environ[variable], variable) for variable, name in given.items()})


def _install(new: Settings) -> None:
    global _generation
    old = _state.get("current", Settings())
    if any(getattr(old, name) != getattr(new, name) for name in _SOURCES_OF_WINNERS):
        _generation += 1
    if old.log_level != new.log_level:
        log.set_level(new.log_level)
    _state["current"] = new


def current() -> Settings:
    """The settings in force. The environment is read on first use."""
    if "current" not in _state:
        with _lock:
            if "current" not in _state:
                _install(_from_environment())
    return _state["current"]


def generation() -> int:
    """Changes whenever winners held in memory must be forgotten."""
    return _generation


def guard(seen: Settings) -> tuple[object, object, object]:
    """A guard that holds while `seen` is in force."""
    return _state, "current", seen


def _forget_hidden_values() -> None:
    """What lies beneath a lasting change can never be in force again."""
    while _dropped:
        call, names = _dropped.popleft()
        for stack in map(_stacks.__getitem__, names):
            while call in stack and (oldest := next(iter(stack))) != call:
                del stack[oldest]


def _install_latest() -> None:
    _forget_hidden_values()
    _install(dataclasses.replace(current(), **{name: next(reversed(each.values())) for name, each in _stacks.items()}))


class SettingsChange:
    """What `settings()` returns: shows every value as an attribute, and undoes the change as a context manager."""

    def __init__(self, values: Settings, call: int, names: tuple[str, ...]) -> None:
        self._values, self._call, self._names = values, call, names
        if names:
            weakref.finalize(self, _dropped.append, (call, names))

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(f"{name!r} is not a setting of ferrule. {suggest(name, _FIELDS)}")
        return getattr(self._values, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise SettingError(f"Assigning changes nothing: call ferrule.settings({name}=...).")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return repr(self._values)

    def __enter__(self) -> Settings:
        return self._values

    def __exit__(self, *exception: object) -> None:
        with _lock:
            for name in self._names:
                _stacks[name].pop(self._call, None)
            if self._names:
                _install_latest()


def settings(**changes: Any) -> SettingsChange:
    """Change settings for the whole process, at once. In a `with` statement the change ends with the block.

    A block undoes only its own change: each setting has the value of the latest call that has not ended.
    """
    for name in changes:
        if name not in _FIELDS:
            raise SettingError(f"{name!r} is not a setting of ferrule. {suggest(name, _FIELDS)}")
    parsed = {name: _parse(name, value, f"The setting {name}") for name, value in changes.items()}
    with _lock:
        old, call = current(), next(_calls)
        for name, value in parsed.items():
            _stacks.setdefault(name, {0: getattr(old, name)})[call] = value
        if parsed:
            _install_latest()
        return SettingsChange(current(), call, tuple(parsed))
