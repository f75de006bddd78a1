"""The exported format. A change here needs a new VERSION and a sample under tests/store/samples/.

A file is plain JSON with one timing on each line. It holds no dates and has one order, so equal results give equal
bytes. Nothing here imports SQLAlchemy, because a launch reads the files that libraries ship.
"""

import functools
import json
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from ferrule.errors import suggest
from ferrule.store.json_files import FormatError, check_header
from ferrule.store.jsonstream import MAX_VALUE_CHARACTERS, JsonStream
from ferrule.store.labels import key_label
from ferrule.store.ordering import natural
from ferrule.store.records import STATUSES, History, Problem, Timing, Winner, to_json
from ferrule.store.tuning_results import (
    FAMILY_FIELDS,
    MAPPING_FIELDS,
    MAX_SAMPLES,
    Result,
    family_named,
    is_text,
    mapping_fault,
)

KIND = "ferrule results"
VERSION = 1

_FIGURES = ("median_us", "low_us", "high_us")
_RESULT_FIELDS = frozenset({*FAMILY_FIELDS, *MAPPING_FIELDS, "subset", "winner", "timings"})
_WINNER_FIELDS = frozenset({"config", "search", "checked"})
_TIMING_NEEDS = frozenset({"config", "status"})
_TIMING_FIELDS = _TIMING_NEEDS | {*_FIGURES, "samples", "reason"}


@functools.lru_cache(maxsize=4096)
def _embedded(text: str) -> str:
    """JSON text to embed in the file. Ids are digests of the exact text, so non-canonical text goes as a string."""
    return text if to_json(json.loads(text)) == text else json.dumps(text)


def _timing_line(timing: Timing) -> str:
    line = f'    {{"config": {_embedded(timing.config)}, "status": "{timing.status}"'
    for name in _FIGURES:
        if (figure := getattr(timing, name)) is not None:
            line += f', "{name}": {figure + 0.0!r}'  # the sum is a float, and never -0.0
    line += f', "samples": {timing.samples}' if timing.samples else ""
    return line + (f', "reason": {json.dumps(timing.reason)}}}' if timing.reason else "}")


def _result_text(problem: Problem, history: History) -> str:
    fields = {name: json.dumps(getattr(problem.family, name)) for name in FAMILY_FIELDS}
    fields |= {name: _embedded(getattr(problem, name)) for name in MAPPING_FIELDS}
    fields |= {"subset": json.dumps(problem.subset), "winner": "null", "timings": "[]"}
    if winner := history.winner:
        how = f'"search": {json.dumps(winner.search)}, "checked": {json.dumps(winner.checked)}'
        fields["winner"] = f'{{"config": {_embedded(winner.config)}, {how}}}'
    if lines := [_timing_line(history.timings[config]) for config in sorted(history.timings, key=natural)]:
        fields["timings"] = "[\n" + ",\n".join(lines) + "\n  ]"
    text = "{\n" + ",\n".join(f'  "{name}": {value}' for name, value in fields.items()) + "\n}"
    if len(text) > MAX_VALUE_CHARACTERS:
        raise FormatError(
            f"The result of {problem.family.kernel} for {key_label(problem)} is over the limit of "
            f"{MAX_VALUE_CHARACTERS >> 20} MiB. Export with --winners-only, or choose other kernels with --kernel."
        )
    return text


def write(file: IO[str], results: Iterable[Result]) -> tuple[int, int]:
    """`results` are in the order of `place_of`. Returns how many there were, and how many timings."""
    count = timings = 0
    file.write(f'{{"format": "{KIND}", "version": {VERSION}, "results": [')
    for count, (problem, history) in enumerate(results, 1):
        file.write(("\n" if count == 1 else ",\n") + _result_text(problem, history))
        timings += len(history.timings)
    file.write("\n]}\n")
    return count, timings


class _Invalid(Exception):
    """The message begins with the path to the bad value, which each enclosing level extends."""


def _wrong(name: str, wanted: str, value: Any) -> _Invalid:
    found = "an object" if type(value) is dict else "an array" if type(value) is list else json.dumps(value)
    return _Invalid(f"{name} must be {wanted}, not {found if len(found) <= 60 else found[:60] + '...'}")


def _check_fields(name: str, value: Any, needed: frozenset[str], known: Collection[str]) -> None:
    if type(value) is not dict:
        raise _wrong(name, "an object", value)
    if unknown := value.keys() - known:
        first = min(unknown)[:60]
        raise _Invalid(f"{name} has the unknown field {first!r}. {suggest(first, known)}")
    if missing := needed.difference(value):
        raise _Invalid(f"{name} lacks the field {min(missing)!r}")


def _text(name: str, value: Any) -> str:
    if not is_text(value):
        raise _wrong(name, "a string without NUL or half a surrogate pair", value)
    return str(value)


def _mapping(name: str, value: Any) -> str:
    try:
        text = value if type(value) is str else to_json(value)
    except RecursionError:
        raise _Invalid(f"{name} is nested too deeply") from None
    if fault := mapping_fault(text):
        raise _Invalid(f"{name} {fault}")
    return text


def _figure(name: str, value: Any, *, needed: bool) -> float | None:
    if value is None and not needed:
        return None
    if type(value) not in (float, int) or not 0 <= value <= sys.float_info.max:
        raise _wrong(f".{name}", "a finite number, 0 or more", value)
    return float(value)


def _timing(item: Any) -> Timing:
    _check_fields("", item, _TIMING_NEEDS, _TIMING_FIELDS)
    status, samples = item["status"], item.get("samples", 0)
    if status not in STATUSES:
        raise _wrong(".status", f"one of {', '.join(STATUSES)}", status)
    if type(samples) is not int or not 0 <= samples <= MAX_SAMPLES:
        raise _wrong(".samples", f"a whole number from 0 to {MAX_SAMPLES}", samples)
    median, low, high = [_figure(name, item.get(name), needed=status == "timed") for name in _FIGURES]
    reason = _text(".reason", item["reason"]) if "reason" in item else ""
    return Timing(_mapping(".config", item["config"]), status, median, low, high, samples, reason)


def _timings(items: Any) -> dict[str, Timing]:
    if type(items) is not list:
        raise _wrong(".timings", "an array", items)
    found: dict[str, Timing] = {}
    for index, item in enumerate(items):
        try:
            timing = _timing(item)
            if found.setdefault(timing.config, timing) is not timing:
                raise _Invalid(" repeats the config of an earlier timing")
        except _Invalid as error:
            raise _Invalid(f".timings[{index}]{error}") from None
    return found


def _winner(item: Any) -> Winner:
    _check_fields(".winner", item, _WINNER_FIELDS, _WINNER_FIELDS)
    search, checked = (_text(f".winner.{name}", item[name]) for name in ("search", "checked"))
    return Winner(_mapping(".winner.config", item["config"]), search, checked)


def _result(item: Any, seen: set[str]) -> Result:
    _check_fields("", item, _RESULT_FIELDS, _RESULT_FIELDS)
    family = family_named(*(_text(f".{name}", item[name]) for name in FAMILY_FIELDS))
    key, buckets, dtypes, constants = (_mapping(f".{name}", item[name]) for name in MAPPING_FIELDS)
    problem = Problem(family, key, buckets, dtypes, constants, _text(".subset", item["subset"]))
    if problem.id in seen:
        raise _Invalid(" repeats the kernel and key of an earlier result")
    seen.add(problem.id)
    return problem, History(None if item["winner"] is None else _winner(item["winner"]), _timings(item["timings"]))


def _results(stream: JsonStream, faults: list[FormatError] | None) -> Iterator[Result]:
    """If `faults` is a list, the first error is appended to it and not raised."""
    seen: set[str] = set()
    for index in stream.each("[]"):
        line, item = stream.line, stream.value()
        try:
            if not faults:
                yield _result(item, seen)
        except _Invalid as error:
            fault = stream.fault(f"results[{index}]{error}", line)
            if faults is None:
                raise fault from None
            faults.append(fault)


def read(name: str, file: IO[bytes]) -> Iterator[Result]:
    """Yields results as it goes. The file is known to be sound only once this has ended without a FormatError."""
    stream = JsonStream(name, file)
    members: dict[str, Any] = {}
    faults: list[FormatError] = []
    if stream.peek() != "{":
        check_header(name, None, KIND, VERSION)
    for _ in stream.each("{}"):
        member = stream.value()
        if type(member) is not str or member in members:
            raise stream.fault("a field has no name, or the name of an earlier one")
        stream.expect(":")
        members[member] = None if member == "results" else stream.value()
        # A formatter that sorts names puts the version last, and a newer file must not be called damaged.
        if known := {"format", "version"} <= members.keys():
            check_header(name, members, KIND, VERSION)
        if member == "results":
            yield from _results(stream, None if known else faults)
    check_header(name, members, KIND, VERSION)
    if faults:
        raise faults[0]
    try:
        _check_fields("the file", members, frozenset({"results"}), ("format", "version", "results"))
    except _Invalid as error:
        raise stream.fault(str(error)) from None
    if stream.peek():
        raise stream.fault("there is more after the end")


def read_file(path: str) -> Iterator[Result]:
    try:
        with open(path, "rb") as file:
            yield from read(path, file)
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror or error}.") from None
