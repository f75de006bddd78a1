"""`ferrule db prune`."""

from collections.abc import Sequence
from typing import Any

from ferrule.cli.db_access import family_json, nothing_in, reading
from ferrule.cli.output import note, print_json, print_rows, say
from ferrule.store.labels import SHORT_ID, counted, day, moment
from ferrule.store.pruning import Rules, Verdict, carry_out, judge
from ferrule.store.tuning_results import ResultFilter


def codes_in(workloads: Sequence[str]) -> set[tuple[str, str]]:
    if not workloads:
        return set()
    from ferrule.workloads.workload import Workload

    return {code for path in workloads for code in Workload.read(path).codes()}


def _verdict_json(verdict: Verdict) -> dict[str, Any]:
    tally = verdict.tally
    facts = {"results": tally.results, "updated": moment(tally.updated), "reason": verdict.reason}
    return {**family_json(tally.family), **facts}


def _print_verdicts(heading: str, verdicts: Sequence[Verdict]) -> None:
    def row(verdict: Verdict) -> tuple[str, ...]:
        tally, family = verdict.tally, verdict.tally.family
        names = family.kernel, family.code[:SHORT_ID], family.device, family.compiler
        return *names, str(tally.results), day(tally.updated), verdict.reason

    if verdicts:
        say(heading)
        titles = "kernel", "code", "device", "compiler", "results", "updated", "reason"
        print_rows(titles, map(row, verdicts), numbers=["results"])
        say()


def prune(selection: ResultFilter, rules: Rules, *, dry_run: bool, as_json: bool) -> None:
    with reading() as catalog:
        tallies = catalog.tallies(selection)
        if not tallies:
            note(str(nothing_in(catalog, selection)))
        verdicts = judge(tallies, rules)
        removed = carry_out(catalog, verdicts, dry_run=dry_run)
    deleted, kept = [v for v in verdicts if v.delete], [v for v in verdicts if not v.delete]
    if as_json:
        lists = {"deleted": list(map(_verdict_json, deleted)), "kept": list(map(_verdict_json, kept))}
        print_json({"dry_run": dry_run, **vars(removed), **lists})
    else:
        verb = "Would delete" if dry_run else "Deleted"
        _print_verdicts(f"{verb}:", deleted)
        _print_verdicts("Suspected, but kept:", kept)
        amounts = f"{counted(removed.results, 'result')}, {counted(removed.timings, 'timing')}"
        say(f"{verb} {amounts} and {counted(removed.leases, 'expired lease')} from {catalog.name}.")
    if kept and rules.older_than_days is None:
        note("To delete what was kept, give a --workload that has the later code, or an age with --older-than.")
