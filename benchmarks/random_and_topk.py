"""The parts `random` and `topk` of the suite `reductions`."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.device import bytes_per_us, compiled, summary
from benchmarks.host import burst_medians
from benchmarks.replays import replay_medians
from benchmarks.session import Session
from ferrule import ops

DEVICE = "cuda"
P = 0.1
_NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}
_TORCH = SimpleNamespace(
    dropout=torch.nn.functional.dropout,
    **{name: getattr(torch, name) for name in ("rand_like", "randn_like", "topk", "sort")},
)


class Case(NamedTuple):
    operator: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    k: int | None = None
    transposed: bool = False

    def __str__(self) -> str:
        options = f", k={self.k}" * (self.k is not None) + ", transposed" * self.transposed
        return f"{_NAMES[self.dtype]} {self.operator} {list(self.shape)}{options}"

    def input(self) -> Tensor:
        x = torch.randn(self.shape, device=DEVICE, dtype=self.dtype)
        return x.T if self.transposed else x

    def bound_to(self, library: Any) -> Callable:
        function = getattr(library, self.operator)
        options = {"dropout": {"p": P}, "topk": {"k": self.k}, "sort": {"stable": True}}.get(self.operator, {})
        return lambda x: function(x, **options)

    def check(self, x: Tensor, result: Any) -> None:
        if self.operator in ("topk", "sort"):
            assert torch.equal(result.values, self.bound_to(torch)(x).values)
            assert torch.equal(x.gather(-1, result.indices), result.values)
            return
        if self.operator == "dropout":
            torch.testing.assert_close(result, x * (result != 0) / (1 - P))
            result = (result == 0) & (x != 0)
        mean, variance = {"dropout": (P, P * (1 - P)), "rand_like": (1 / 2, 1 / 12), "randn_like": (0, 1)}[
            self.operator
        ]
        found = torch.var_mean(result.float())
        slack = 8 / math.sqrt(x.numel()) + 0.005  # bfloat16 rounds
        assert abs(found[0] - variance) < slack and abs(found[1] - mean) < slack, found

    def moved_bytes(self, x: Tensor, result: Any) -> int:
        results = result if isinstance(result, tuple) else (result,)
        return sum(each.nbytes for each in results) + (0 if self.operator.endswith("_like") else x.nbytes)


RANDOM = [
    *(Case("dropout", shape) for shape in ((8192, 8192), (4096, 4096), (512, 1024))),
    Case("dropout", (8192, 8192), torch.float32),
    Case("dropout", (8192, 8192), transposed=True),
    *(Case(name, (8192, 8192), dtype) for name in ("rand_like", "randn_like") for dtype in _NAMES),
]
TOPK = [
    *(Case("topk", shape, dtype, 50) for shape in ((256, 151_936), (1, 128_256)) for dtype in _NAMES),
    *(Case("topk", (4096, 128), dtype, 8) for dtype in _NAMES),
    Case("topk", (64, 50_257), torch.float32, 1000),
    Case("topk", (4096, 1024), torch.float32, 32),
    *(Case("sort", shape, torch.float32) for shape in ((4096, 128), (1, 128_256), (64, 151_936))),
]


def _contenders(session: Session, case: Case, x: Tensor, others: tuple[str, ...]) -> dict[str, Callable]:
    """Those whose result is right."""
    contenders, eager = {"ferrule": case.bound_to(ops)}, case.bound_to(_TORCH)
    for _ in range(2):  # The second call takes the path that is timed.
        case.check(x, contenders["ferrule"](x))
    for name in others if session.peers else ():
        with session.attempt(f"{case}, {name}"):
            case.check(x, (function := compiled(eager) if name == "compile" else eager)(x))
            contenders[name] = function
    return contenders


def _burst(function: Callable, x: Tensor, calls: int) -> None:
    for _ in range(calls):
        function(x)


def _part(part: str, cases: list[Case], small: Case, session: Session) -> None:
    ratios = []
    for case in cases:
        with session.attempt(str(case)):
            contenders = _contenders(session, case, x := case.input(), ("eager", "compile"))
            times = replay_medians(contenders, [(x,)])
            floor = case.moved_bytes(x, contenders["ferrule"](x)) / bytes_per_us()
            ratios.append(times["ferrule"] / floor)
            session.row(str(case), "us", times.pop("ferrule"), floor=floor, peers=times)
    session.note(f"Over the floor, {part}", summary(ratios))
    contenders = _contenders(session, small, x := small.input(), ("eager",))
    times = burst_medians({name: functools.partial(_burst, function, x) for name, function in contenders.items()})
    session.row(f"host time, {small}", "us", times.pop("ferrule"), peers=times)


PARTS = {
    "random": functools.partial(_part, "random", RANDOM, Case("dropout", (8, 1024))),
    "topk": functools.partial(_part, "topk", TOPK, Case("topk", (8, 128), k=8)),
}
