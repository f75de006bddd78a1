"""The `ferrule` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ferrule
from ferrule.cli import db, export, generate, report, warm_and_tune
from ferrule.cli.console import refusing
from ferrule.cli.output import quiet_endings
from ferrule.errors import SettingError
from ferrule.settings import current

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ferrule {ferrule.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A runtime for Triton kernels. Settings come from FERRULE_* variables."""


def _file(description: str) -> Any:
    return typer.Option(metavar="FILE", help=description)


def _names(description: str) -> Any:
    return typer.Option(metavar="NAMES", help=description)


@app.command(
    short_help="Run a program with its kernels on ferrule.", context_settings={"allow_interspersed_args": False}
)
def run(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to the program.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    record: Annotated[Path | None, _file("Add every kernel variant used to this workload.")] = None,
    record_contents: Annotated[
        bool, typer.Option("--record-contents", help="Record small integer tensors as they are, token ids included.")
    ] = False,
    warm: Annotated[Path | None, _file("First load the binaries of this workload.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each launch, and list the kernels' rates.")] = False,
    profile_filter: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Profile only names that hold this, or match it as a glob.")
    ] = None,
    profile_json: Annotated[Path | None, _file("Profile, and write the figures to this file too.")] = None,
    ops: Annotated[bool, typer.Option("--ops", help="Route PyTorch's operators to ferrule's, and count them.")] = False,
    ops_include: Annotated[list[str] | None, _names("Route these operators or groups, not the default ones.")] = None,
    ops_exclude: Annotated[list[str] | None, _names("Route operators, but leave these to PyTorch.")] = None,
    ops_device: Annotated[
        str | None, typer.Option(metavar="cuda|cpu", help="Route the operators of this device's tensors.")
    ] = None,
) -> None:
    """Run a program with its Triton kernels on ferrule, then list what each kernel chose.

    ferrule's options go before SCRIPT. All that follows it is the program's.
    """
    from ferrule.cli.run import check_program, prepare, route_operators

    try:
        current()
    except SettingError as error:
        raise typer.BadParameter(str(error), param_hint="the environment") from None
    if record_contents and not record:
        raise typer.BadParameter("it only serves --record. Add that.", param_hint="--record-contents")
    if problem := check_program(program, module=module):
        raise typer.BadParameter(problem, param_hint="SCRIPT")
    with refusing():
        if ops or ops_include or ops_exclude or ops_device:
            route_operators(ops_include, ops_exclude, ops_device or "cuda")
        profiled = profile or profile_filter or profile_json
        prepare(record, warm, (profile_filter or []) if profiled else None, profile_json, contents=record_contents)
    _to_run.append((program, arguments or [], module))


@app.command(short_help="Check the installation.")
def doctor() -> None:
    """Check the driver, compiler, versions, extension and store, and say how to mend each."""
    from ferrule.cli.doctor import examine

    with quiet_endings():
        healthy = examine()
    raise typer.Exit(0 if healthy else 1)


app.command(short_help="Compile a recorded workload's binaries.")(warm_and_tune.warm)
app.command(short_help="Tune a recorded workload, on every GPU.")(warm_and_tune.tune)
app.command(short_help="Write kernels as a C++ library.")(export.export)
app.command(short_help="Stream a language model's answer, and time it.")(generate.generate)
app.add_typer(db.app, name="db")
app.command(short_help="Write the results as one HTML page.")(report.report)

# The program runs after typer has returned, since typer would intercept its interrupts and errors.
_to_run: list[tuple[str, list[str], bool]] = []


def main() -> None:
    try:
        app(prog_name="ferrule")
    except SystemExit:
        if not _to_run:
            raise
    from ferrule.cli.run import run_program

    program, arguments, module = _to_run.pop()
    run_program(program, arguments, module=module)
