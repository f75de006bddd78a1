"""Suite `export`: the host time of a launch from C++, and what an export takes."""

import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

import ferrule
from benchmarks.host import CALLS, Burst, burst_medians, repeat
from benchmarks.session import Session
from ferrule.bundles.cpp_sources import RUNTIME

_WAYS = ("bundle", "lazy", "floor")  # as in export.cpp
_built = SimpleNamespace()


def _compile(bundle: Path) -> ctypes.CDLL:
    headers = (
        RUNTIME / "include",
        bundle / "include",
        sysconfig.get_path("include"),
        Path(triton.__file__).parent / "backends/nvidia/include",
    )
    compiler = [
        *shlex.split(os.environ.get("CXX", "c++")),
        "-std=c++17",
        "-O2",
        "-fPIC",
        *(f"-I{each}" for each in headers),
    ]
    sources = [Path(__file__).with_suffix(".cpp"), bundle / "src/programs.cpp", *(RUNTIME / "src").glob("*.cpp")]
    objects = [bundle / f"{source.stem}.o" for source in sources]
    compiler.append(f'-DFERRULE_BUNDLE_FOLDER="{bundle}"')
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda source, to: subprocess.run([*compiler, "-c", source, "-o", to], check=True), sources, objects
            )
        )
    subprocess.run([*compiler, "-shared", "-Wl,-Bsymbolic", *objects, "-o", bundle / "loops.so", "-ldl"], check=True)
    library = ctypes.CDLL(str(bundle / "loops.so"))
    library.burst.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    return library


@contextlib.contextmanager
def prepare(session: Session, chosen: list[str]) -> Iterator[None]:
    from benchmarks import export_cases

    for _, function, arguments in export_cases.CASES.values():
        function(*arguments)  # tunes
    with tempfile.TemporaryDirectory() as folder, torch.cuda.stream(torch.cuda.Stream()):
        start = time.perf_counter()
        exported = ferrule.export(export_cases.exports, Path(folder, "bundle"))
        middle = time.perf_counter()
        _built.loops = _compile(exported.folder)
        seconds = f"{middle - start:.1f} s to export, and {time.perf_counter() - middle:.1f} s to build"
        session.note(
            "The bundle", f"{len(exported.functions)} functions and {exported.binaries} binaries took {seconds}"
        )
        _built.cases, _built.loaded = export_cases.CASES, ferrule.load_bundle(exported.folder)
        torch.cuda.synchronize()
        yield


def _from_cpp(name: str, way: str, arguments: tuple) -> Burst:
    numbers = [
        (x.data_ptr(), *x.shape) if isinstance(x, torch.Tensor) else (x,) for x in arguments if not isinstance(x, float)
    ]
    words = [word for each in numbers for word in each]
    given = torch.cuda.current_stream().cuda_stream, (ctypes.c_int64 * len(words))(*words)

    def burst(calls: int) -> None:
        if _built.loops.burst(name.encode(), _WAYS.index(way), calls, *given):
            raise RuntimeError(f"{name} failed in C++ ({way})")

    return burst


def _warm_call(name: str, session: Session) -> None:
    case, function, arguments = _built.cases[name]
    returned = function(*arguments)
    passed = arguments if returned is None else (*arguments, returned)
    out = [each for each in passed if isinstance(each, torch.Tensor)][-1]
    expected = out.clone()
    bursts = {way: _from_cpp(name, way, passed) for way in _WAYS}
    bursts["loaded"] = functools.partial(repeat, functools.partial(_built.loaded[name], *passed))
    for way, burst in bursts.items():
        for calls in (1, CALLS):
            out.fill_(torch.nan)
            burst(calls)
            if not torch.equal(out, expected):
                raise AssertionError(f"{way} does not give Python's bits")
    bursts["python"] = functools.partial(repeat, functools.partial(function, *arguments))
    times = burst_medians(bursts)
    session.row(case, "us", times["bundle"], floor=times["floor"], peers={"python": times["python"]})
    session.row(f"{case}, lazy host", "us", times["lazy"], floor=times["floor"])
    session.row(f"{case}, load_bundle in Python", "us", times["loaded"])


PARTS = {
    name: functools.partial(_warm_call, name)
    for name in ("add", "blend", "softmax", "shifted_silu", "matmul", "product")
}
