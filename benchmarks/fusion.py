"""`ferrule.fuse` on functions from models, forward and backward: device time, host time and first calls."""

import functools
import importlib
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable

import torch

import ferrule
from benchmarks import fusion_cases, fusion_patterns, host, isolated
from benchmarks.device import bytes_per_us, compiled, device_medians, in_a_graph, summary
from benchmarks.fusion_cases import CASES, values_and_gradients
from benchmarks.session import Session

HOST_ROWS = 8
DEADLINE_S = 120
PEER_TOLERANCE = 0.05  # beside eager's, in the 2-norm: both are in bf16
FIRST_CALLS = [fusion_cases.residual_and_norm, fusion_cases.gate, fusion_cases.norm_and_rope]
SECOND_PROCESS = "first call in a second process"


def _liger(function: Callable) -> Callable | None:
    """Liger's kernel for the whole function, where it has one. Its backward may overwrite its inputs."""
    if not importlib.util.find_spec("liger_kernel"):
        return None
    liger = importlib.import_module("liger_kernel.transformers.functional")
    return {
        fusion_cases.residual_and_norm: lambda *inputs: liger.liger_fused_add_rms_norm(*inputs, 1e-6, in_place=False),
        fusion_cases.gate: liger.liger_swiglu,
        fusion_cases.capped_cross_entropy: functools.partial(liger.liger_cross_entropy, softcap=30.0),
    }.get(function)


PEERS = {"eager": lambda function: function, "compile": compiled, "liger": _liger}


def _inputs(function: Callable, rows: int) -> list[torch.Tensor]:
    return fusion_cases.inputs_of(function, rows, CASES[function].width, torch.bfloat16, "cuda")


def _step(function: Callable, contender: Callable, rows: int) -> Callable[[], list[torch.Tensor]]:
    """A forward and a backward, on tensors of its own."""
    inputs = _inputs(function, rows)
    gradients = fusion_cases.gradients_for(fusion_cases.outputs_of(function, inputs))
    return functools.partial(values_and_gradients, contender, inputs, gradients)


def _check_peer(function: Callable, peer: Callable, rows: int) -> None:
    """A peer may round elsewhere than eager does, and may return another dtype."""
    found = [values_and_gradients(each, _inputs(function, rows)) for each in (peer, function)]
    for at, (theirs, wanted) in enumerate(zip(*found, strict=True)):
        error = ((theirs.float() - wanted.float()).norm() / wanted.float().norm()).item()
        assert theirs.shape == wanted.shape and error < PEER_TOLERANCE, f"result {at} is off by {error:.3f}"


def _contenders(session: Session, function: Callable, rows: int) -> dict[str, Callable]:
    """Those whose results are right. A peer that fails is reported and left out."""
    found = {"ferrule": ferrule.fuse(function)}
    fusion_cases.check(function, found["ferrule"], _inputs(function, rows))
    for name, make in PEERS.items() if session.peers else ():
        with session.attempt(f"{function.__name__}, {name}"):
            if peer := make(function):
                _check_peer(function, peer, rows)
                found[name] = peer
    return found


def _floor_us(function: Callable) -> float:
    """The backward reads the inputs again and the outputs' gradients, and writes the inputs' gradients."""
    case = CASES[function]
    inputs = _inputs(function, case.rows)
    outputs = fusion_cases.outputs_of(function, inputs)
    moved = [*inputs, *outputs]
    if any(each.requires_grad for each in outputs):
        needed = inputs[:1] + inputs[2:] if function in fusion_cases.ADDING_THEIR_FIRST_TWO else inputs
        moved += [*needed, *(each for each in (*outputs, *needed) if each.requires_grad)]
    return sum(each.nbytes for each in moved) / bytes_per_us()


def _device_times(session: Session) -> None:
    ratios = []
    for function, case in CASES.items():
        name, replays = f"{function.__name__}, {case.rows} x {case.width}", {}
        with session.attempt(name):
            for contender, each in _contenders(session, function, case.rows).items():
                prepare = functools.partial(_step, function, each, case.rows)
                # Liger's loss reads a count on the host, so it cannot be captured.
                syncs = (contender, function) == ("liger", fusion_cases.capped_cross_entropy)
                with session.attempt(f"{name}, {contender}"):
                    replays[contender] = prepare() if syncs else in_a_graph(prepare)
            times, floor = device_medians(replays, ()), _floor_us(function)
            session.row(name, "us", own := times.pop("ferrule"), floor=floor, peers=times)
            ratios.append(own / floor)
    session.note("Over the floor", summary(ratios))


def _host_times(session: Session) -> None:
    for function in CASES:
        with session.attempt(name := f"{function.__name__}, host time"):
            contenders = _contenders(session, function, HOST_ROWS)
            steps = {contender: _step(function, each, HOST_ROWS) for contender, each in contenders.items()}
            times = host.call_medians(steps, rounds=7, calls=40)
            session.row(name, "us", times.pop("ferrule"), peers=times)


def first_calls(contender: str, name: str, folder: str, process: str) -> Callable[[], list[float]]:
    """A trial: the seconds of a first call, and of one with fewer rows. `folder` has what earlier trials cached."""
    for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = os.path.join(folder, contender, variable)
    importlib.import_module("torch._dynamo")
    ferrule.settings(cache_dir=os.path.join(folder, contender, "ferrule"))
    function = getattr(fusion_cases, name)
    made = ferrule.fuse(function) if contender == "ferrule" else torch.compile(function)
    sizes = (CASES[function].rows // 4, CASES[function].rows // 4 - 24)[: 2 if process == "first" else 1]
    steps = [_step(function, made, rows) for rows in sizes]

    def seconds(step: Callable) -> float:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return lambda: [seconds(step) for step in steps]


def _first_call_rows(session: Session, group: isolated.Group) -> None:
    name, _, process = group.args
    with isolated.prepared(group) as processes:
        found = {contender: each.measure(DEADLINE_S) for contender, each in processes.items()}
    rows = [("first call", "s", 1), ("second shape", "us", 1e6)]
    for at, (title, unit, scale) in enumerate(rows if process == "first" else [(SECOND_PROCESS, "s", 1)]):
        times = {contender: scale * each[at] for contender, each in found.items()}
        session.row(f"{name}, {title}", unit, times.pop("ferrule"), peers=times)


def _first_calls(session: Session) -> None:
    """All processes start at once, since each takes seconds to import torch. None reads a cache before its turn."""
    contenders = ("ferrule", "compile") if session.peers else ("ferrule",)
    with tempfile.TemporaryDirectory() as folder:
        groups = [
            isolated.Group(first_calls, contenders, (each.__name__, os.path.join(folder, each.__name__), process))
            for each in FIRST_CALLS
            for process in ("first", "second")
        ]
        with isolated.ahead(groups):
            for group in groups:
                with session.attempt(group.args[0]):
                    _first_call_rows(session, group)


PARTS = {"device time": _device_times, "host time": _host_times, "first calls": _first_calls}
PARTS |= {"other patterns": fusion_patterns.device_times}
