"""Reads a JSON file one value at a time, however it is laid out, so that its size does not matter."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from ferrule.store.json_files import FormatError

MAX_VALUE_CHARACTERS = 16 << 20
_CHUNK = 1 << 18
_SPACE = re.compile(r"[ \t\r\n]*")


class _RepeatedName(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses repeated names, which a badly resolved merge leaves behind. Python's parser would keep the last."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise _RepeatedName(Counter(name for name, _ in pairs).most_common(1)[0][0])
    return found


class JsonStream:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self.line = name, 1
        self._file = file
        self._json = json.JSONDecoder(object_pairs_hook=_object)
        self._decoder: codecs.IncrementalDecoder | None = None
        self._text, self._at, self._ended = "", 0, False

    def fault(self, what: str, line: int | None = None) -> FormatError:
        end = "" if what.endswith((".", "?")) else "."
        return FormatError(f"{self.name} is damaged at line {line or self.line}: {what}{end}")

    def _read(self, size: int) -> None:
        try:
            data = self._file.read(size)
        except OSError as error:
            raise FormatError(f"Cannot read {self.name}: {error.strerror or error}.") from None
        self._decoder = self._decoder or codecs.getincrementaldecoder(json.detect_encoding(data))()
        self._text, self._at, self._ended = self._text[self._at :], 0, not data
        try:
            self._text += self._decoder.decode(data, self._ended)
        except UnicodeDecodeError as error:
            line = self.line + self._text.count("\n") + error.object.count(b"\n", 0, error.start)
            raise self.fault(f"it is not {error.encoding} text", line) from None

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._move(space.end())
            # Reading well ahead means that a number is never cut in two, and few values are parsed twice.
            if self._ended or len(self._text) - self._at > _CHUNK // 4:
                return self._text[self._at : self._at + 1]
            self._read(_CHUNK)

    def expect(self, marks: str) -> str:
        found = self.peek()
        if not found or found not in marks:
            raise self.fault(
                f"expected {' or '.join(map(repr, marks))}, but {f'found {found!r}' if found else 'it ends'}"
            )
        self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._json.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                end = len(self._text)
                cut_short = error.msg.startswith("Unterminated") or end - error.pos < 16
                if self._ended or not cut_short:
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    raise self.fault(re.sub("( starting)? at$", "", error.msg), line) from None
                self._check_size(end)
                self._read(max(_CHUNK, end - self._at))
            except _RepeatedName as error:
                raise self.fault(f"the value that starts there has {error.args[0][:60]!r} twice") from None
            except RecursionError:
                raise self.fault("it is nested too deeply") from None
            except ValueError:
                raise self.fault("the value that starts there holds a number that is too long") from None
            else:
                self._check_size(end)
                self._move(end)
                return value

    def _check_size(self, end: int) -> None:
        if end - self._at > MAX_VALUE_CHARACTERS:
            raise self.fault(f"the value that starts there is over the limit of {MAX_VALUE_CHARACTERS >> 20} MiB")

    def each(self, brackets: str) -> Iterator[int]:
        """Stops before each item of an array ("[]") or member of an object ("{}"), for the caller to read it."""
        self.expect(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        count = 0
        while not count or self.expect("," + brackets[1]) == ",":
            self.peek()
            yield count
            count += 1
