"""`ferrule warm` and `ferrule tune`."""

import contextlib
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import TaskID

from ferrule.cli.console import progress_bars, refusing
from ferrule.cli.output import quiet_endings, say
from ferrule.errors import SettingError
from ferrule.settings import current

if TYPE_CHECKING:
    from ferrule.workloads.offline import Outcome

_File = Annotated[Path, typer.Argument(metavar="FILE", help="A workload from `ferrule run --record`.")]
_MAX_UNTUNED_SHOWN = 20


def warm(
    file: _File,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Compile for a GPU that need not be present, such as sm_90. May be repeated."
        ),
    ] = None,
    all_configs: Annotated[bool, typer.Option("--all-configs", help="Every config, not only the winners.")] = False,
) -> None:
    """Compile a workload's binaries into Triton's cache, in parallel, and check that each loads."""
    from ferrule.hardware.runtime import default_device, parse_target
    from ferrule.triton_api.disk_cache import chosen_folder, is_writable
    from ferrule.workloads.warming import warm_with_progress

    failed = False
    with refusing():
        if current().disable_caches:
            raise SettingError("FERRULE_DISABLE_CACHES is set, so the binaries would not be kept. Unset it.")
        for name in target or ():
            parse_target(name)
        for each in target or [None]:  # type: ignore[list-item]
            started = time.monotonic()
            with progress_bars() as progress:
                bar = progress.add_task("compiling", total=None)
                warmed = warm_with_progress(
                    file,
                    each,
                    None,
                    all_configs,
                    lambda done, total: progress.update(bar, completed=done, total=total),  # noqa: B023
                )
            if warmed.compiled and not is_writable(chosen_folder()):
                raise SettingError("The binaries were not kept. Set TRITON_CACHE_DIR to a writable folder.")
            for key in warmed.untuned[:_MAX_UNTUNED_SHOWN]:
                typer.echo(f"no stored winner: {key}", err=True)
            if warmed.untuned:
                remedy = f"First run `ferrule tune {file}`" + (f" on a GPU that is {each}" if each else "")
                typer.echo(f"Keys with no winner: {len(warmed.untuned)}. {remedy}.", err=True)
            for failure in warmed.failures:
                typer.echo(f"failed: {failure}", err=True)
            failed |= bool(warmed.failures)
            with quiet_endings():
                say(
                    f"{each or default_device().model}: {warmed.binaries} binaries, {warmed.compiled} of them compiled "
                    f"now, in {time.monotonic() - started:.1f} s"
                )
    raise typer.Exit(int(failed))


def _describe(outcome: "Outcome") -> str:
    from ferrule.store.labels import config_label

    heading = f"{outcome.status}: {outcome.kernel} [{outcome.key}] on {outcome.device}"
    fatal = [f"  never run again: {config_label(config)}: {why}" for config, why in outcome.fatal.items()]
    return "\n".join([f"{heading}: {outcome.reason or config_label(outcome.winner)}", *fatal])


def _check_store() -> None:
    """Fail early if the store cannot be written. A launch can do without it, but `ferrule tune` has no other output."""
    from ferrule.store.current import location
    from ferrule.store.database import Database
    from ferrule.store.passwords import explain

    if current().disable_caches:
        raise SettingError("FERRULE_DISABLE_CACHES is set, so the results would not be kept. Unset it.")
    try:
        database = Database(location())
        database.examine()
        database.engine.dispose()
    except Exception as error:
        raise SettingError(f"Cannot write the tuning database {explain(location(), error)}.") from None


def tune(
    file: _File,
    ray: Annotated[bool, typer.Option("--ray", help="Use the GPUs of the Ray cluster at RAY_ADDRESS.")] = False,
) -> None:
    """Tune a workload on every GPU, with each trial in a process that can be killed. Run it again to resume."""
    from ferrule.workloads.workload import Workload

    with refusing():
        workload = Workload.read(file)
        _check_store()
        from ferrule.store.current import current_store
        from ferrule.workloads.cluster import cluster_workers
        from ferrule.workloads.gpu_worker import local_workers
        from ferrule.workloads.offline import OfflineTuner

        statuses: Counter[str] = Counter()
        with (
            cluster_workers() if ray else contextlib.nullcontext(local_workers()) as workers,
            progress_bars() as progress,
        ):
            overall, bars = progress.add_task("keys", total=None), dict[int, TaskID]()

            def report(outcome: "Outcome") -> None:
                statuses[outcome.status] += 1
                progress.console.print(_describe(outcome), markup=False, emoji=False, soft_wrap=True)
                progress.update(overall, completed=tuner.counts[0], total=tuner.counts[1])

            def advance(worker: int, kernel: str, done: int, total: int) -> None:
                if worker not in bars:
                    bars[worker] = progress.add_task("")
                progress.update(bars[worker], description=kernel, completed=done, total=total, visible=done < total)

            tuner = OfflineTuner(workload, report, advance)
            progress.update(overall, total=tuner.size)
            try:
                tuner.run(workers if tuner.size else [])
            except KeyboardInterrupt:
                progress.stop()
                typer.echo("Interrupted. What was measured is stored: run the same command to resume.", err=True)
                raise typer.Exit(130) from None
        troubles = [
            *dict.fromkeys(tuner.troubles),
            *(f"{name} was not recorded: {why}" for name, why in workload.omitted.items()),
        ]
        for trouble in troubles:
            typer.echo(trouble, err=True)
        with quiet_endings():
            say(f"{statuses['tuned']} tuned, {statuses['stored']} already stored, {statuses['failed']} failed")
        if not current_store().has_stored_all():
            raise SettingError("The tuning database failed meanwhile, and lacks some results. Run the command again.")
    raise typer.Exit(int(bool(statuses["failed"] or tuner.counts[0] < tuner.counts[1])))
