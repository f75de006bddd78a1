"""Decides whether a finalist's results are right.

Without a reference, configs vote: they are grouped by their results, and a group that outnumbers the others wins.
A config is also rejected if its result changes from run to run where another's does not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ferrule.tune.bench import Bench
from ferrule.tune.candidates import Candidate, label
from ferrule.tune.compare import Relation
from ferrule.tune.eligibility import UNSTEADY
from ferrule.tune.lattice import coordinates, spread
from ferrule.tune.outputs import Reference

FIRST_PANEL = 3
_FULL_PANEL = 12
_REPEATS = 3
_REVERSED = {Relation.FIRST_LACKS: Relation.SECOND_LACKS, Relation.SECOND_LACKS: Relation.FIRST_LACKS}

Group = list[Candidate]


@dataclass
class Verdict:
    faults: dict[Candidate, str] = field(default_factory=dict)  # the reason to reject the finalist or a panel member
    disputed: str = ""  # an output about which there is no majority


def panel_for(finalist: Candidate, others: Sequence[Candidate]) -> list[Candidate]:
    """The configs to compare with the finalist: the first declared, which untuned calls run; the one with the smallest
    blocks, which is the likeliest to divide a size; and then a spread of dissimilar configs."""
    if not others:
        return []
    points = coordinates([candidate.config for candidate in (finalist, *others)])
    chosen = list(dict.fromkeys([1 + int(points[1:].sum(axis=1).argmin()), 1]))
    return [others[row - 1] for row in (*chosen, *spread(points, [0, *chosen], _FULL_PANEL - len(chosen)))]


def _votes(group: Group, rival: Group) -> int:
    """The group's votes. Configs that differ only in launch options count once, unless the rival group has one with
    the same parameters."""
    kinds, shared = [repr(each.config.kwargs) for each in group], {repr(each.config.kwargs) for each in rival}
    return len(set(kinds) - shared) + sum(kind in shared for kind in kinds)


def _a_parameter_explains(group: Group, rival: Group) -> bool:
    """Whether the group might agree only because it shares a parameter value that no rival config has."""
    return any(
        len(values := {repr(each.config.kwargs.get(name)) for each in group}) == 1
        and values.isdisjoint(repr(each.config.kwargs.get(name)) for each in rival)
        for name in group[0].config.kwargs
    )


def _outvotes(group: Group, rival: Group, *, regrouped: bool) -> bool:
    votes, against = _votes(group, rival), _votes(rival, group)
    return (not regrouped and votes >= 2 * against) if _a_parameter_explains(group, rival) else votes > against


def _the_grid_explains(groups: Sequence[Group]) -> bool:
    """Whether configs agree exactly where their grids do, as they would if the output held per-block results."""
    grids = [{candidate.grid for candidate in group} for group in groups]
    return all(len(sizes) == 1 for sizes in grids) and len(set().union(*grids)) == len(groups)


def _reason(name: str, relation: Relation | None, majority: Group) -> str:
    """`relation` is that of the outvoted config to the majority."""
    others = f"{len(majority)} configs that agree, such as {label(majority[0].config)}"
    if relation is Relation.FIRST_LACKS:
        return f"it leaves part of {name!r} unwritten, unlike {others}"
    if relation is Relation.SECOND_LACKS:
        return f"it writes more of {name!r} than {others}"
    return f"its {name!r} differs from that of {others}"


class Verifier:
    def __init__(
        self, bench: Bench, load: Callable[[Candidate], bool], reference: Reference | None, reference_name: str
    ) -> None:
        self._bench, self._load, self._reference, self._reference_name = bench, load, reference, reference_name

    def _compare(self, first: Candidate, second: Candidate) -> dict[str, Relation]:
        return self._bench.use(lambda trials: trials.compare(first, second))

    def _unsteady(self, candidate: Candidate) -> set[str]:
        runs = [self._compare(candidate, candidate) for _ in range(_REPEATS - 1)]
        return {name for run in runs for name, relation in run.items() if relation is not Relation.SAME}

    def judge(self, finalist: Candidate, panel: Sequence[Candidate]) -> Verdict:
        if reference := self._reference:
            runs = (self._bench.use(lambda trials: trials.against(reference, finalist)) for _ in range(_REPEATS))
            fault = next(filter(None, runs), None)
            return Verdict({finalist: f"{fault} from the {self._reference_name}"} if fault else {})
        unsteady = self._unsteady(finalist) if panel else set()
        for voter in filter(self._load, panel) if unsteady else ():
            if (steady := unsteady - self._unsteady(voter)) and voter.error is None:
                reason = f"{min(steady)!r} {UNSTEADY}, which it does not with {label(voter.config)}"
                return Verdict({finalist: reason})
        compared: dict[Candidate, dict[str, Relation]] = {}
        differing: set[str] = set()
        for voter in filter(self._load, panel):
            if relations := self._compare(finalist, voter):
                compared[voter] = relations
            differing |= {name for name, relation in relations.items() if relation is not Relation.SAME} - unsteady
            if len(compared) >= FIRST_PANEL and not differing:
                break
        return self._vote(finalist, compared, sorted(differing))

    def _vote(self, finalist: Candidate, compared: dict[Candidate, dict[str, Relation]], names: list[str]) -> Verdict:
        verdict = Verdict()
        for voter in (each for each, run in compared.items() if any(run[n] is not Relation.SAME for n in names)):
            # A nondeterministic config disagrees even with itself, so it gets no vote.
            if unsteady := self._unsteady(voter).intersection(names):
                reason = f"{min(unsteady)!r} {UNSTEADY}, which it does not with {label(finalist.config)}"
                verdict.faults[voter] = reason
        compared = {voter: run for voter, run in compared.items() if voter not in verdict.faults}
        has_partials = any(run[name] is Relation.REGROUPED for run in compared.values() for name in names)
        for name in names:
            relations = {voter: run[name] for voter, run in compared.items()}
            own, *rivals = groups = self._groups(finalist, name, relations)
            regrouped = Relation.REGROUPED in relations.values()
            # With only two grids and two results, one result may simply be wrong.
            if (has_partials or len(rivals) > 1) and _the_grid_explains(groups):
                verdict.disputed = verdict.disputed or ("" if has_partials else name)
                continue
            for group in groups:
                if all(_outvotes(group, other, regrouped=regrouped) for other in groups if other is not group):
                    break
            else:
                verdict.disputed = verdict.disputed or ("" if regrouped else name)
                continue
            if group is not own:
                return Verdict({**verdict.faults, finalist: _reason(name, relations[group[0]], group)})
            for voter in (each for rival in rivals for each in rival if relations[each] is not Relation.REGROUPED):
                verdict.faults[voter] = _reason(name, _REVERSED.get(relations[voter]), own)
        return verdict

    def _groups(self, finalist: Candidate, name: str, relations: dict[Candidate, Relation]) -> list[Group]:
        """Group the configs by their results for one output. The finalist's group comes first."""
        own, rivals = [finalist], list[Group]()
        for voter, relation in relations.items():
            alike = (group for group in rivals if self._compare(group[0], voter).get(name) is Relation.SAME)
            group = own if relation is Relation.SAME else next(alike, None)
            group.append(voter) if group else rivals.append([voter])
        return [own, *rivals]
