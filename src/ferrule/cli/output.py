"""Streams output of any length, to a pipe that may close at any time."""

import contextlib
import io
import itertools
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import typer

from ferrule.cli.console import refusing
from ferrule.errors import FerruleError

_ROWS_ALIGNED = 1000
_WIDEST_COLUMN = 100
# The exit statuses that a shell reports after SIGINT and SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def _discard_output() -> None:
    """Redirect stdout to /dev/null, since Python flushes it at exit and would fail again."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


@contextlib.contextmanager
def quiet_endings(failure: int = 1) -> Iterator[None]:
    """No traceback for a refusal, Ctrl-C, a closed pipe or a full disk."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with refusing():
            try:
                yield
                print(end="", flush=True)
            except BrokenPipeError:
                raise
            except OSError as error:
                _discard_output()
                raise FerruleError(f"Cannot write the output: {error.strerror or error}.") from None
    except typer.Exit:
        raise typer.Exit(failure) from None
    except BrokenPipeError:
        _discard_output()
        raise typer.Exit(_PIPE_CLOSED) from None
    except KeyboardInterrupt:
        note("Interrupted.")
        raise typer.Exit(_INTERRUPTED) from None


def printable(text: str) -> str:
    """Escape control characters, so that stored text cannot move the cursor or start a new line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    typer.echo(f"ferrule: {printable(text)}", err=True)


def print_rows(titles: Sequence[str], rows: Iterable[Sequence[str]], numbers: Collection[str] = ()) -> None:
    """An indented table. Its columns are as wide as its first rows need, so that the rest need not be held."""
    lines = ([printable(cell) for cell in row] for row in rows)
    first = [list(titles), *itertools.islice(lines, _ROWS_ALIGNED)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*first, strict=True)]
    layout = "".join(f"  {{:{'>' if t in numbers else '<'}{width}}}" for t, width in zip(titles, widths, strict=True))
    for line in itertools.chain(first, lines):
        print(layout.format(*line).rstrip())


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_array(items: Iterable[Any]) -> int:
    """One JSON array with an item on each line. Returns how many there were."""
    count = 0
    for count, item in enumerate(items, 1):
        print("[" if count == 1 else ",", json.dumps(item), sep="\n", end="")
    print("\n]" if count else "[]")
    return count
