"""A part of the suite `reductions`: the backward alone of rms_norm and layer_norm, for the input and the parameters."""

import functools
import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch.nn import functional

from benchmarks.device import backward_of, bytes_per_us, compiled, device_medians, in_a_graph, summary
from benchmarks.session import Session
from ferrule import ops

CASES = [
    *(("rms_norm", *shape) for shape in ((16384, 4096), (16384, 5120), (32768, 2048), (524288, 128))),
    *(("layer_norm", *shape) for shape in ((50000, 768), (16384, 3072))),
]
EPS = 1e-6


def _norm(library: object, name: str) -> Callable:
    return lambda x, *parameters: getattr(library, name)(x, x.shape[-1:], *parameters, eps=EPS)


def _liger(name: str) -> Callable:
    liger = importlib.import_module("liger_kernel.transformers.functional")
    options = {"in_place": False} if name == "rms_norm" else {}  # or it would overwrite the gradient that all share
    return lambda *inputs: getattr(liger, f"liger_{name}")(*inputs, EPS, **options)


def _measure(session: Session, name: str, rows: int, length: int) -> float:
    """The floor reads the input and the gradient, and writes the input's gradient."""
    shapes = [(rows, length)] * 2 + [(length,)] * (1 if name == "rms_norm" else 2)
    grad, *inputs = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    case, wide = f"bf16 {name}'s backward [{rows}, {length}]", [each.float().requires_grad_() for each in inputs]
    expected = torch.autograd.grad(_norm(functional, name)(*wide), wide, grad.float())
    makers = {"ferrule": lambda: _norm(ops, name)}
    if session.peers:
        makers |= {"eager": lambda: _norm(functional, name), "compile": lambda: compiled(_norm(functional, name))}
        makers |= {"liger": lambda: _liger(name)} if importlib.util.find_spec("liger_kernel") else {}
    contenders = {}
    for contender, make in makers.items():
        with session.attempt(f"{case}, {contender}"):
            replay = in_a_graph(functools.partial(backward_of, make(), inputs, grad))
            errors = [((a - b).norm() / b.norm()).item() for a, b in zip(replay(), expected, strict=True)]
            assert all(each < (0.004 if contender == "ferrule" else 0.02) for each in errors), f"errors of {errors}"
            contenders[contender] = replay
    times, floor = device_medians(contenders, ()), 3 * grad.nbytes / bytes_per_us()
    session.row(case, "us", own := times.pop("ferrule"), floor=floor, peers=times)
    return own / floor


def _run(cases: list[tuple[str, int, int]], session: Session) -> None:
    ratios = []
    for case in cases:
        with session.attempt(str(case)):
            ratios.append(_measure(session, *case))
    session.note("Over the floor, norm backwards", summary(ratios))


PARTS = {"norm backwards": functools.partial(_run, CASES)}
