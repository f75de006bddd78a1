"""The arguments of `ferrule db`. Each command imports its work when it runs, so that `ferrule --help` stays quick."""

import re
from typing import Annotated

import typer

from ferrule.cli.output import quiet_endings

app = typer.Typer(
    help="Inspect, exchange and prune the results in the tuning database.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Kernels = Annotated[
    list[str] | None,
    typer.Option("--kernel", metavar="GLOB", help="Only kernels with this name or pattern. May be repeated."),
]
Device = Annotated[str, typer.Option("--device", metavar="TEXT", help="Only devices whose name contains this.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_WinnersOnly = Annotated[
    bool, typer.Option("--winners-only", help="Leave out the configs that merely lost. Rejected and fatal ones stay.")
]


@app.command("list")
def list_results(kernel: Kernels = None, device: Device = "", as_json: _Json = False) -> None:
    """List each tuned key with its winner."""
    with quiet_endings():
        from ferrule.cli import db_browse
        from ferrule.store.tuning_results import ResultFilter

        db_browse.list_results(ResultFilter(kernel or (), device), as_json=as_json)


@app.command()
def show(
    what: Annotated[str, typer.Argument(metavar="ID|KERNEL", help="An id from `list`, or a kernel's name or pattern.")],
    device: Device = "",
    as_json: _Json = False,
) -> None:
    """Show every config's time, or why it has none."""
    with quiet_endings():
        from ferrule.cli import db_browse

        db_browse.show(what, device, as_json=as_json)


@app.command()
def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The file to write, or - for standard output.")],
    kernel: Kernels = None,
    device: Device = "",
    winners_only: _WinnersOnly = False,
    as_json: _Json = False,
) -> None:
    """Write results to a file that can be reviewed, imported or shipped."""
    if file == "-" and as_json:
        raise typer.BadParameter("the results take up standard output. Name a file.", param_hint="--json")
    with quiet_endings():
        from ferrule.cli import db_transfer
        from ferrule.store.tuning_results import ResultFilter

        db_transfer.export(file, ResultFilter(kernel or (), device), winners_only=winners_only, as_json=as_json)


@app.command("import")
def import_results(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An exported file, or - for standard input.")],
    kernel: Kernels = None,
    device: Device = "",
    replace: Annotated[
        bool, typer.Option("--replace", help="Where both have a winner or a timing, take the file's.")
    ] = False,
    as_json: _Json = False,
) -> None:
    """Merge a file into the database, all or nothing."""
    with quiet_endings():
        from ferrule.cli import db_transfer
        from ferrule.store.tuning_results import ResultFilter

        db_transfer.import_results(file, ResultFilter(kernel or (), device), replace=replace, as_json=as_json)


@app.command()
def diff(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An exported file, to compare the database with.")],
    other: Annotated[str | None, typer.Argument(metavar="OTHER", help="Compare FILE with this file instead.")] = None,
    kernel: Kernels = None,
    device: Device = "",
    winners_only: _WinnersOnly = False,
    as_json: _Json = False,
) -> None:
    """Compare the database with a file, or two files.

    The status is 0 if they agree, 1 if they differ and 2 after an error.
    """
    if file == other == "-":
        raise typer.BadParameter("only one of the files can be standard input.", param_hint="OTHER")
    with quiet_endings(failure=2):
        from ferrule.cli import db_transfer
        from ferrule.store.tuning_results import ResultFilter

        selection = ResultFilter(kernel or (), device)
        differ = db_transfer.diff(file, other, selection, winners_only=winners_only, as_json=as_json)
    raise typer.Exit(int(differ))


_CHOOSE = """\
ferrule: Nothing was pruned. Say what should go, and try it with --dry-run first:
  --stale-code --workload FILE    code that the workload's kernels have replaced
  --stale-code --older-than DAYS  code with a successor of the same name, and nothing written for that long
  --triton-before VERSION         results of older compilers
  --older-than DAYS               any kernel with nothing written for that long"""


@app.command()
def prune(
    stale_code: Annotated[
        bool,
        typer.Option("--stale-code", help="Code that later code has replaced, going by --workload or --older-than."),
    ] = False,
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", metavar="FILE", help="A recorded workload, whose code is in use. May be repeated."),
    ] = None,
    triton_before: Annotated[
        str | None, typer.Option("--triton-before", metavar="VERSION", help="Results of a Triton older than this.")
    ] = None,
    older_than: Annotated[
        float | None,
        typer.Option("--older-than", metavar="DAYS", help="Only kernels with nothing written for this long."),
    ] = None,
    kernel: Kernels = None,
    device: Device = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    as_json: _Json = False,
) -> None:
    """Delete stale code's or old compilers' results, and expired leases."""
    if workload and not stale_code:
        raise typer.BadParameter("it only serves --stale-code. Add that.", param_hint="--workload")
    if triton_before is not None and not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", triton_before):
        raise typer.BadParameter(f"{triton_before!r} is not a version such as 3.8.", param_hint="--triton-before")
    if older_than is not None and not older_than >= 0:
        raise typer.BadParameter(f"{older_than:g} is not a number of days, 0 or more.", param_hint="--older-than")
    if not stale_code and triton_before is None and older_than is None:
        typer.echo(_CHOOSE, err=True)
        raise typer.Exit(2)
    with quiet_endings():
        from ferrule.cli import db_prune
        from ferrule.store.pruning import Rules
        from ferrule.store.tuning_results import ResultFilter

        rules = Rules(stale_code, db_prune.codes_in(workload or []), triton_before, older_than)
        db_prune.prune(ResultFilter(kernel or (), device), rules, dry_run=dry_run, as_json=as_json)
