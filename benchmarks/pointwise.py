"""Suite `pointwise`: device time against the memory floor, and the host time of a small call."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

import ferrule
from benchmarks import peers
from benchmarks.device import compiled, device_medians, floor_us, summary
from benchmarks.host import burst_medians
from benchmarks.pointwise_cases import OTHER, USUAL, Case, Sizes, cases
from benchmarks.session import Session


@ferrule.pointwise
@triton.jit
def add(a, b):
    return a + b


@ferrule.pointwise
@triton.jit
def swiglu(a, b):
    return a * tl.sigmoid(a) * b


OPERATORS = {"add": add, "swiglu": swiglu}
EAGER = {"add": torch.add, "swiglu": lambda a, b: torch.nn.functional.silu(a) * b}


def _flaggems(operator: str) -> Callable:
    gems = peers.flaggems()
    return gems.add if operator == "add" else lambda a, b: gems.mul(gems.silu(a), b)


def _contenders(session: Session, case: str, operator: str, inputs: tuple) -> dict[str, Callable]:
    """Those whose result is right. Ferrule's is also held to eager's strides."""
    eager = EAGER[operator](*inputs)
    expected = EAGER[operator](*(tensor.float() for tensor in inputs)).to(eager.dtype)
    for _ in range(2):  # The second call takes the path that is timed.
        result = OPERATORS[operator](*inputs)
        torch.testing.assert_close(result, expected, rtol=max(torch.finfo(eager.dtype).eps, 1e-5), atol=1e-5)
        if result.stride() != eager.stride():
            raise AssertionError(f"The strides are {result.stride()}, but eager's are {eager.stride()}")
        result.fill_(torch.nan)
        del result

    contenders = {"ferrule": OPERATORS[operator]}
    makers = {"eager": EAGER.get, "compile": lambda name: compiled(EAGER[name])} if session.peers else {}
    if session.peers and peers.has_flaggems():
        makers["flaggems"] = _flaggems
    for name, make in makers.items():
        with session.attempt(f"{case}, {name}"):
            function = make(operator)
            torch.testing.assert_close(function(*inputs), expected, rtol=0.02, atol=0.01)
            contenders[name] = function
    return contenders


def _device_time(session: Session, label: str, case: Case, dtype: torch.dtype) -> float:
    inputs = case.inputs(functools.partial(torch.randn, device="cuda", dtype=dtype))
    contenders = _contenders(session, label, case.operator, inputs)
    times = device_medians(contenders, inputs)
    ours, floor = times.pop("ferrule"), floor_us(inputs, contenders["ferrule"](*inputs))
    session.row(label, "us", ours, floor=floor, peers=times)
    return ours / floor


def _device_times(part: str, sizes: Sizes, dtype: torch.dtype, session: Session) -> None:
    ratios = []
    for case in cases(sizes):
        label = f"{part.partition(',')[0]} {case.name}"
        with session.attempt(label):
            ratios.append(_device_time(session, label, case, dtype))
    session.note(f"Over the floor, {part}", summary(ratios))


def _host_times(session: Session) -> None:
    for name, shapes in {"[1024] + [1024]": [(1024,), (1024,)], "[32, 32] + [32]": [(32, 32), (32,)]}.items():
        label, (a, b) = f"host time, {name}", (torch.randn(shape, device="cuda") for shape in shapes)

        def burst(function: Callable, calls: int, a: torch.Tensor = a, b: torch.Tensor = b) -> None:
            for _ in range(calls):
                function(a, b)

        contenders = _contenders(session, label, "add", (a, b))
        times = burst_medians({peer: functools.partial(burst, function) for peer, function in contenders.items()})
        session.row(label, "us", times.pop("ferrule"), peers=times)


_SETS = {
    "bf16, usual sizes": (USUAL, torch.bfloat16),
    "bf16, other sizes": (OTHER, torch.bfloat16),
    "fp32, usual sizes": (USUAL, torch.float32),
}
PARTS = {"host": _host_times, **{part: functools.partial(_device_times, part, *rest) for part, rest in _SETS.items()}}
