"""`ferrule export`."""

import importlib
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.cli.console import progress_bars
from ferrule.cli.output import note, quiet_endings, say
from ferrule.errors import ExportError


def _show_cmake_folder(asked: bool) -> None:
    if asked:
        typer.echo(Path(__file__).parents[1] / "bundles" / "cpp")
        raise typer.Exit


def _exports(source: str) -> Any:
    place, colon, attribute = source.rpartition(":")
    if not (colon and attribute.isidentifier()) or os.path.exists(source):
        place, attribute = source, "exports"
    if place.lower().endswith(".py") and os.path.isfile(place):
        sys.path.insert(0, os.path.dirname(os.path.abspath(place)))
        namespace = runpy.run_path(place, run_name=Path(place).stem)
    elif os.path.exists(place):
        return place
    else:
        sys.path.insert(0, os.getcwd())
        parts = place.split(".")
        try:
            namespace = vars(importlib.import_module(place)) if all(map(str.isidentifier, parts)) else {}
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
            namespace = {}
        if not namespace:
            raise ExportError(f"There is no file or module {place!r}.")
    if attribute not in namespace:
        raise ExportError(
            f"{place} has no `{attribute}`. Set that to a list of ferrule.Example, or a dict of them by name."
        )
    return namespace[attribute]


def export(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="A workload, or a Python file or module with `exports` (or FILE:NAME)."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or a bundle to replace.")
    ],
    target: Annotated[
        list[str] | None, typer.Option(help="Such as sm_90; by default this machine's GPU. Repeatable.")
    ] = None,
    name: Annotated[str, typer.Option(help="Of the C++ namespace and the CMake package.")] = "kernels",
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Export only this one. Repeatable.")] = None,
    cmake_dir: Annotated[
        bool,
        typer.Option(
            "--cmake-dir", callback=_show_cmake_folder, is_eager=True, help="Show where a lazy host's CMake package is."
        ),
    ] = False,
) -> None:
    """Write kernels, with their stored winners, as a C++ library that needs no Python."""
    from ferrule.bundles.exporting import export_with_progress

    started = time.monotonic()
    with quiet_endings():
        exports = _exports(source)
        with progress_bars() as progress:
            bar = progress.add_task("compiling", total=None)

            def advance(done: int, total: int) -> None:
                progress.update(bar, completed=done, total=total)

            exported = export_with_progress(exports, output, target or None, name, only, advance)
        for key in exported.untuned:
            note(f"no stored winner: {key}")
        for limit in exported.limits:
            note(f"limit: {limit}")
        for function in exported.functions:
            say(f"{name}::{function}")
        seconds = time.monotonic() - started
        say(f"{output}: {exported.binaries} binaries for {'; '.join(exported.targets)}, in {seconds:.1f} s")
