"""What `explain` returns: the steps of a fused function's forward and backward."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ferrule.backends.dispatcher import Explanation
from ferrule.fusion.graph import Node, Region
from ferrule.fusion.region_specs import spec_of
from ferrule.fusion.scatters import ScatterSpec

_MOST_GRAPHS = 4096
_UNDECIDED = "its first run races cuBLAS and separate kernels against one fused kernel"


@dataclass(frozen=True)
class Step:
    kind: Literal["generated", "ferrule", "torch"]
    operators: tuple[str, ...]
    source: str = ""  # of a generated step's scalar code
    reason: str = ""  # why a step is left to PyTorch, or which way a matmul runs
    race: str = field(default="", repr=False)  # a matmul's key among the choices that `explain` watches


@dataclass
class FusionExplanation:
    forward: list[Step] = field(default_factory=list)
    backward: list[Step] = field(default_factory=list)

    def __str__(self) -> str:
        rows = [
            (title if not at else "", step.kind, ", ".join(step.operators) + f" ({step.reason})" * bool(step.reason))
            for title, steps in (("forward", self.forward), ("backward", self.backward))
            for at, step in enumerate(steps)
        ]
        return "\n".join(f"{title:10}{kind:11}{text}" for title, kind, text in rows)


class _Recent(threading.local):
    """The explanations of the graphs that this thread ran last. A launch plan appends to it with no Python."""

    def __init__(self) -> None:
        self.graphs: deque[FusionExplanation] = deque(maxlen=_MOST_GRAPHS)


recent = _Recent()


def _step(step: Node | Region) -> Step:
    if isinstance(step, Region):
        spec = spec_of(step)
        kernels = [spec.at_once] if spec.at_once else spec.in_turn
        source = "\n\n".join(
            "\n    ".join([f"def {x.name}({', '.join(x.parameters)}):", *x.statements]) for x in kernels
        )
        race = {"reason": _UNDECIDED, "race": spec.matmul.digest} if spec.matmul else {}
        return Step("generated", tuple(node.name for node in step.nodes), source, **race)
    if isinstance(step.target, ScatterSpec):
        return Step("ferrule", (step.name,))
    if getattr(step.target, "namespace", None) == "ferrule":
        return Step("ferrule", (step.args[0].partition("#")[0],))
    return Step("torch", (step.name,), reason=step.reason or "it makes a tensor that PyTorch or the caller needs")


def decided(step: Step, choices: dict[str, Explanation]) -> list[Step]:
    """A matmul's step as it ran: whole, or as PyTorch's matmul between generated steps."""
    if not (choice := choices.get(step.race)):
        return [step]
    if choice.backend == "fused":
        return [replace(step, reason=f"one kernel, {choice.reason}")]
    at = next(at for at, name in enumerate(step.operators) if name in ("mm", "addmm"))
    matmul = Step("torch", (step.operators[at],), reason=choice.refusals.get("fused") or f"cuBLAS, {choice.reason}")
    sources = iter(step.source.split("\n\n"))
    before, after = (
        [Step("generated", x, next(sources))] if x else [] for x in (step.operators[:at], step.operators[at + 1 :])
    )
    return [*before, matmul, *after]


def steps_of(steps: Sequence[Node | Region]) -> list[Step]:
    """Views and arithmetic on sizes launch nothing, and are left out."""
    return [_step(each) for each in steps if isinstance(each, Region) or each.kind in ("torch", "constant")]
