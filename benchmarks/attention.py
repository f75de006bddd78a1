"""Suite `attention`: device time, host time and first calls, beside FlashInfer and PyTorch's dense attention."""

import functools
import importlib
import os
import pathlib
import time
from collections.abc import Callable

import torch

from benchmarks import device, host, isolated
from benchmarks.attention_cases import CASES, Case, Data
from benchmarks.peers import flashinfer
from benchmarks.session import Session
from ferrule import attention

# Each of FlashInfer's back ends that takes the kind of call. Its figure is that of the fastest.
FLASHINFER = {
    "decode": {
        "fa2": {"use_tensor_cores": True, "backend": "fa2"},
        "fa3": {"use_tensor_cores": True, "backend": "fa3"},
        "CUDA cores": {"use_tensor_cores": False},
    },
    "prefill": {"fa2": {"backend": "fa2"}, "fa3": {"backend": "fa3"}},
    "MLA": {"fa2": {"backend": "fa2"}, "fa3": {"backend": "fa3"}},
}
# Small enough for the GPU to keep up with the host.
SMALL = {
    "decode, one launch": Case("decode", (64,) * 4),
    "decode, split": Case("decode", (1024,)),
    "prefill": Case("prefill", (64,)),
    "MLA": Case("MLA", (64,) * 4, heads=(16, 1)),
    # Sizes that played no part in making the calls quick.
    "decode, split, 28/4 heads": Case("decode", (777, 3), heads=(28, 4)),
    "MLA, 32 heads": Case("MLA", (23, 50, 7), heads=(32, 1)),
}
FIRST = {"decode": "decode 16 x 4096", "prefill": "prefill 8 x 1024", "MLA": "MLA 64 x 4096, 16 heads"}
TOLERANCE = 0.01
BUILD_DEADLINE_S = 600


def _contenders(session: Session, data: Data) -> dict[str, Callable]:
    found = {"ferrule": data.planned(attention)}
    if peer := flashinfer(session):
        takes_group = data.case.heads[0] // data.case.heads[1] in (1, 2, 3, 4, 8)
        for name, options in FLASHINFER[data.case.kind].items():
            if name != "CUDA cores" or takes_group:
                found[name] = data.planned(peer, **options)
    return found


def _require_right(data: Data, contenders: dict[str, Callable]) -> None:
    rows, right = data.spot_checks()
    for name, call in contenders.items():
        error = (call().flatten(0, -3)[rows] - right).norm(dim=(1, 2)) / right.norm(dim=(1, 2))
        if not error.max() < TOLERANCE:
            raise AssertionError(f"{name} is off by {error.max():.3g} of the float64 result")


def _peers(times: dict[str, float], kind: str) -> dict[str, float]:
    theirs = [times[name] for name in FLASHINFER[kind] if name in times]
    shown = ("fa2", "sdpa") if kind == "prefill" else ("sdpa",)
    return ({"flashinfer": min(theirs)} if theirs else {}) | {name: times[name] for name in shown if name in times}


def _device_time(name: str, session: Session) -> None:
    data = Data(CASES[name])
    contenders, kind = _contenders(session, data), data.case.kind
    if wrapped := kind != "decode" and data.planned(attention, backend="triton"):
        contenders["portable"] = wrapped
    if dense := session.peers and data.dense():
        contenders["sdpa"] = dense
    _require_right(data, contenders)
    times = device.device_medians(contenders, ())
    session.say(", ".join(f"{contender} {us:.1f}" for contender, us in times.items()))
    peers = _peers(times, kind) | ({"portable": times["portable"]} if wrapped else {})
    session.row(name, "us", times["ferrule"], peers=peers)
    if kind == "prefill":
        session.note(f"TFLOP/s, {name}", ", ".join(f"{who} {data.flops() / us / 1e6:.0f}" for who, us in times.items()))


def _host_time(session: Session) -> None:
    for name, case in SMALL.items():
        data = Data(case)
        contenders = _contenders(session, data)
        _require_right(data, contenders)
        times = host.call_medians(contenders)
        session.say(", ".join(f"{contender} {us:.1f}" for contender, us in times.items()))
        session.row(f"host, {name}", "us", times["ferrule"], peers=_peers(times, case.kind))


def first_call(contender: str, kind: str) -> Callable[[], float]:
    """From the wrapper's constructor to the first result, with nothing compiled or tuned."""
    data, library, options = Data(CASES[FIRST[kind]]), attention, {}
    if contender == "flashinfer":
        empty = pathlib.Path(os.environ["FERRULE_CACHE_DIR"]).with_name("flashinfer")
        os.environ["FLASHINFER_WORKSPACE_BASE"] = str(empty)
        library, options = importlib.import_module("flashinfer"), {"use_tensor_cores": True} if kind == "decode" else {}
        library.jit.env.FLASHINFER_AOT_DIR = empty

    def measure() -> float:
        start = time.perf_counter()
        call = data.planned(library, **options)
        call()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        _require_right(data, {contender: call})
        return seconds

    return measure


def _cold(kind: str, session: Session) -> None:
    contenders = ("ferrule", "flashinfer") if flashinfer(session) else ("ferrule",)
    with isolated.prepared(isolated.Group(first_call, contenders, (kind,))) as processes:
        seconds = {name: process.measure(BUILD_DEADLINE_S) for name, process in processes.items()}
    session.row(f"first call, {kind}", "s", seconds.pop("ferrule"), peers=seconds)


PARTS = {
    **{f"device, {name}": functools.partial(_device_time, name) for name in CASES},
    "host": _host_time,
    **{f"first call, {kind}": functools.partial(_cold, kind) for kind in FIRST},
}
