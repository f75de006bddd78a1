"""Suite `reductions`: device time against the memory floor, the host time of a small call, and an optimizer's step."""

import functools
import random
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch

import ferrule
from benchmarks import indexing, losses, norm_backwards, optimizer, peers, random_and_topk
from benchmarks.device import compiled, floor_us, summary
from benchmarks.host import burst_medians
from benchmarks.replays import replay_medians
from benchmarks.session import Session
from ferrule.codegen.rows import tuning


class Case(NamedTuple):
    operator: str
    shape: tuple[int, ...]
    dim: int | tuple[int, ...] | None
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        dtype = "fp32" if self.dtype == torch.float32 else "bf16"
        return f"{dtype} {self.operator} {list(self.shape)}, {'all' if self.dim is None else f'dim {self.dim}'}"

    def bound_to(self, library: ModuleType) -> Callable:
        if self.operator.endswith("_norm"):
            norm = getattr(torch.nn.functional if library is torch else library, self.operator)
            weight = torch.linspace(0.5, 1.5, self.shape[-1], device="cuda", dtype=self.dtype)
            return lambda x: norm(x, self.shape[-1:], weight.to(x.dtype), eps=1e-6)
        function = getattr(library, self.operator)
        return function if self.dim is None else lambda x: function(x, self.dim)


def cases(square: tuple[int, int], narrow: tuple[int, int], long: tuple[int, int]) -> list[Case]:
    return [
        *(Case("sum", square, dim) for dim in (1, 0, None)),
        Case("sum", narrow, 0),
        Case("argmax", long, 1),
        Case("softmax", square, 1),
        Case("softmax", long, 1),
        *(Case("cumsum", square, dim, torch.float32) for dim in (1, 0)),
        Case("cumsum", (square[0] * square[1],), 0, torch.float32),
    ]


USUAL = cases((8192, 8192), (2**22, 16), (512, 131072))
# The tiles were not tuned on these.
OTHER = cases((12_300, 7_000), (3_000_001, 24), (1700, 50_257))
MODELS = [
    Case("rms_norm", (16384, 5120), 1),
    Case("layer_norm", (50000, 768), 1),
    Case("softmax", (55392, 577), 1),
    Case("softmax", (1024, 151936), 1),
    Case("softmax", (4, 151936), 1, torch.float32),
    Case("var", (32768, 1025), 1),
    Case("mean", (128, 256, 49, 49), (0, 2, 3)),
    Case("argmax", (256, 262144), 1),
    Case("cumsum", (256, 128257), 1, torch.float32),
]
SHORT_AND_OUTER = [
    *(Case(operator, (1_000_000, 49), 1) for operator in ("sum", "softmax")),
    Case("cumsum", (65_536, 577), 1, torch.float32),
    Case("var", (16384, 4096), 0),
    Case("amax", (500_000, 150), 0),
]


def drawn(count: int, seed: int) -> list[Case]:
    """Shapes that nothing is tuned on: from 16 to 128 million elements, in rows of 32 to 262,144."""
    chance, found = random.Random(seed), []
    for _ in range(count):
        operator = chance.choice(["sum", "amax", "var", "argmax", "softmax", "log_softmax", "rms_norm", "layer_norm"])
        length, elements = int(2 ** chance.uniform(5, 18)), int(2 ** chance.uniform(24, 27))
        length -= length % 8 * (chance.random() < 0.5)  # models' widths are whole vectors, and their sequences are not
        dim = 0 if operator in ("sum", "amax", "var") and chance.random() < 0.3 else 1
        dtype = chance.choice([torch.bfloat16, torch.bfloat16, torch.float32])
        found.append(Case(operator, (elements // length, length), dim, dtype))
    return found


def _flaggems(case: Case) -> Callable:
    gems = peers.flaggems()
    if case.operator == "sum" and case.dim is not None:
        return lambda x: gems.sum_dim(x, [case.dim])
    return case.bound_to(gems)


def _check(result: torch.Tensor, expected: torch.Tensor, slack: float) -> None:
    """`expected` comes from float64. A running sum passes zero, so its error is judged by its largest value."""
    if not expected.is_floating_point():
        return torch.testing.assert_close(result, expected)
    tolerance = slack * max(torch.finfo(result.dtype).eps, 1e-5)
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


def _until_tuned(call: Callable[[], object]) -> None:
    """A problem that recurs is tuned in the background, and that must not happen while it is timed."""
    quiet, give_up = 0, time.monotonic() + 60
    while quiet < 2 * tuning.PATIENCE and time.monotonic() < give_up:
        call()
        torch.cuda.synchronize()
        is_busy = any(each.name in ("ferrule-prepare", "ferrule-sweep") for each in threading.enumerate())
        quiet = 0 if is_busy else quiet + 1


def _contenders(session: Session, case: Case, x: torch.Tensor, others: tuple[str, ...]) -> dict[str, Callable]:
    """Those whose result is right."""
    eager, ours = case.bound_to(torch), case.bound_to(ferrule.ops)
    expected = eager(x.double())
    _until_tuned(lambda: ours(x))
    for _ in range(2):
        _check(result := ours(x), expected, slack=1)
        result.fill_(-1)
        del result
    makers = {"eager": lambda: eager, "compile": lambda: compiled(eager), "flaggems": lambda: _flaggems(case)}
    contenders = {"ferrule": ours}
    for name in others if session.peers else ():
        if name != "flaggems" or peers.has_flaggems():
            with session.attempt(f"{case}, {name}"):
                _check((function := makers[name]())(x), expected, slack=8)
                contenders[name] = function
    return contenders


def _device_times(part: str, chosen: list[Case], others: tuple[str, ...], session: Session) -> None:
    ratios = []
    for case in chosen:
        with session.attempt(str(case)):
            x = torch.randn(case.shape, device="cuda", dtype=case.dtype)
            contenders = _contenders(session, case, x, others)
            times, floor = replay_medians(contenders, [(x,)]), floor_us((x,), contenders["ferrule"](x))
            ratios.append(times["ferrule"] / floor)
            session.row(str(case), "us", times.pop("ferrule"), floor=floor, peers=times)
    session.note(f"Over the floor, {part}", summary(ratios))


def _host_times(session: Session) -> None:
    for case in (Case(operator, (8, 1024), 1) for operator in ("sum", "softmax", "cumsum")):
        x = torch.randn(case.shape, device="cuda", dtype=case.dtype)

        def burst(function: Callable, calls: int, x: torch.Tensor = x) -> None:
            for _ in range(calls):
                function(x)

        contenders = _contenders(session, case, x, ("eager",))
        times = burst_medians({name: functools.partial(burst, function) for name, function in contenders.items()})
        session.row(f"host time, {case}", "us", times.pop("ferrule"), peers=times)


PARTS = {
    "host": _host_times,
    "usual sizes": functools.partial(_device_times, "usual sizes", USUAL, ("eager", "compile", "flaggems")),
    "other sizes": functools.partial(_device_times, "other sizes", OTHER, ("eager",)),
    "model sizes": functools.partial(_device_times, "model sizes", MODELS, ("eager", "compile")),
    "short rows and columns": functools.partial(_device_times, "short rows and columns", SHORT_AND_OUTER, ("eager",)),
    "drawn sizes": functools.partial(_device_times, "drawn sizes", drawn(20, seed=1), ("eager", "compile")),
    **norm_backwards.PARTS,
    **optimizer.PARTS,
    **indexing.PARTS,
    **losses.PARTS,
    **random_and_topk.PARTS,
}
