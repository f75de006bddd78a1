"""How the commands print tables and refusals."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ferrule.errors import FerruleError

_UNWRAPPED = 10_000


def make_console(*, stderr: bool) -> Console:
    """Lines are wrapped only for a terminal."""
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


def make_table(titles: Sequence[str], rows: Iterable[Sequence[str]], numbers: Collection[str] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold", justify="right" if title in numbers else "left")
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, so that brackets in a key are not read as markup
    return table


def make_progress(console: Console) -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, redirect_stdout=False)


@contextlib.contextmanager
def progress_bars() -> Iterator[Progress]:
    """Shown only on a terminal."""
    progress = make_progress(make_console(stderr=True))
    with progress if progress.console.is_terminal else contextlib.nullcontext():
        yield progress


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """One of ferrule's own errors ends the command with its message and status 1, and no traceback."""
    try:
        yield
    except FerruleError as error:
        typer.echo(f"ferrule: {error}", err=True)
        raise typer.Exit(1) from None
