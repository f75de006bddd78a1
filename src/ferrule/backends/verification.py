"""Verifies back ends by majority vote: they are grouped by their results, and only the largest group may win."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.backends.binding import SCALARS, SINGLETONS, leaves
from ferrule.backends.race_key import RaceOptions
from ferrule.backends.trials import Outcome, Trials, name_of
from ferrule.tune.candidates import Candidate
from ferrule.tune.compare import CompareSpec, count_apart, tolerance_name, widest_tolerance
from ferrule.tune.scratch import CannotTuneError


def _flattened(outcome: Outcome) -> Outcome:
    """The outcome with its dataclasses flattened, so that it holds only dense tensors and scalars."""
    flattened: Outcome = {}
    for name, value in outcome.items():
        if isinstance(value, torch.Tensor):
            flattened[name] = value.detach() if value.layout == torch.strided else value.to_dense()
        elif isinstance(value, (*SCALARS, *SINGLETONS)):
            flattened[name] = value
        elif dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            flattened.update(_flattened(dict(leaves(name, fields))))
        else:
            raise CannotTuneError(f"{name} is of type {type(value).__name__}, which cannot be compared")
    return flattened


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    if "float4" in str(tensor.dtype):  # torch cannot convert it
        tensor = tensor.view(torch.uint8)
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def differentiable(trials: Trials, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Drop each back end that detaches an output from autograd where another does not, even if most back ends do."""
    attached = {}
    for candidate in candidates:
        if (outcome := trials.run_with_gradients(candidate)) is not None:
            attached[candidate] = {name for name, value in outcome.items() if getattr(value, "requires_grad", False)}
    wanted = set().union(*attached.values())
    for candidate, names in attached.items():
        if names != wanted:
            candidate.drop("failed", f"no gradient would flow through {min(wanted - names)}")
    return [candidate for candidate, names in attached.items() if names == wanted]


class MajorityVote:
    def __init__(self, trials: Trials, options: RaceOptions, inputs: Sequence[torch.dtype]) -> None:
        self._trials, self._options = trials, options
        self.disputed = False  # there was no majority
        self._roundings = {name for dtype in inputs if (name := tolerance_name(dtype))}

    def _tolerance(self, dtype: torch.dtype) -> float:
        """The declared tolerance, or else the tuner's: a few roundings in the narrowest dtype involved."""
        if self._options.tolerance is not None:
            return self._options.tolerance
        return widest_tolerance({*self._roundings, *filter(None, [tolerance_name(dtype)])}, dtype)

    def _difference(self, name: str, got: Any, wanted: Any) -> str:
        if not isinstance(got, torch.Tensor) or not isinstance(wanted, torch.Tensor):
            if type(got) is float is type(wanted):
                tolerance = self._tolerance(torch.float64)
                same = math.isclose(got, wanted, rel_tol=tolerance) or (math.isnan(got) and math.isnan(wanted))
            else:
                same = type(got) is type(wanted) and got == wanted
            return "" if same else f"{name} differs"
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"{name} is {got.dtype} {tuple(got.shape)} against {wanted.dtype} {tuple(wanted.shape)}"
        got, wanted = _flat(got), _flat(wanted)
        slack = int(bool(self._roundings) and self._options.tolerance != 0 and got.dtype in (torch.int8, torch.uint8))
        wrong = count_apart(got, wanted, CompareSpec(wanted, None, self._tolerance(got.dtype), slack))
        return f"{wrong} of the {got.numel()} elements of {name} differ" if wrong else ""

    def _first_difference(self, got: Outcome, wanted: Outcome) -> str:
        if got.keys() != wanted.keys():
            return "the results have different parts"
        return next(filter(None, (self._difference(name, got[name], wanted[name]) for name in got)), "")

    def _keep(self, outcome: Outcome) -> Outcome:
        like = self._trials.budget.like
        return {k: like(v, k).copy_(v) if isinstance(v, torch.Tensor) else v for k, v in outcome.items()}

    def _already_right(self, answer: Outcome) -> list[str]:
        """Outputs that held the answer beforehand, so that writing nothing would have passed."""
        outputs = ("out",) if self._options.writes is None else self._options.writes
        return [
            name
            for name, tensor in self._trials.before().items()
            if name.partition("[")[0] in outputs and tensor.is_floating_point() and tensor.element_size() > 1
            if not self._difference(name, tensor, answer[name])
        ]

    def _vote(self, candidates: Sequence[Candidate], overwritten: Sequence[str]) -> tuple[list[Candidate], Outcome]:
        """Run the candidates, drop the outvoted, and return the majority with its result. In a tie, only the first back
        end that ran is returned."""
        groups: list[tuple[list[Candidate], Outcome]] = []
        for candidate in candidates:
            if (outcome := self._trials.run(candidate, overwritten)) is not None:
                outcome = _flattened(outcome)
                alike = (members for members, answer in groups if not self._first_difference(outcome, answer))
                if group := next(alike, None):
                    group.append(candidate)
                else:
                    groups.append(([candidate], self._keep(outcome)))
        first = groups[:1]
        groups.sort(key=lambda group: -len(group[0]))
        if len(groups) > 1 and len(groups[0][0]) == len(groups[1][0]):
            self.disputed = True
            return first[0][0][:1], first[0][1]
        for members, answer in groups[1:]:
            majority, theirs = groups[0]
            difference = self._first_difference(answer, theirs)
            reason = f"it is outvoted by {' and '.join(map(name_of, majority))}: {difference}"
            for member in members:
                member.drop("rejected", reason)
        return groups[0] if groups else ([], {})

    def majority(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        agreed, answer = self._vote(candidates, ())
        unproven = self._already_right(answer) if len(agreed) > 1 else []
        del answer
        return self._vote(agreed, unproven)[0] if unproven else agreed
