"""A kernel's machine code: from memory, from the cache folder, or from Halide and the linker."""

import base64
import functools
import hashlib
import importlib.metadata
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ferrule import log
from ferrule.codegen.cpu.kernel_specs import KernelSpec
from ferrule.codegen.cpu.tile_loop import Library
from ferrule.errors import CompileError, summarize
from ferrule.launch import activity
from ferrule.launch.launcher import react
from ferrule.locks import Lock
from ferrule.settings import current
from ferrule.store.atomic import replacing
from ferrule.store.folder import cache_folder
from ferrule.store.json_files import FormatError
from ferrule.triton_api import JITFunction
from ferrule.triton_api.code import digest_of

_PACKAGE = Path(__file__).parent
_OLDEST_HALIDE = 21  # older releases did not honour strict floats everywhere
# Halide's compile time and stack grow steeply with a graph's depth, as in an unrolled loop.
_DEEPEST_IN_PROCESS = 200
_NO_LINKER = "there is no C compiler to link with. Install gcc or clang, or name one in CC"

_compiling = Lock()
_loaded: dict[tuple[KernelSpec, str], Library] = {}
_failed: dict[tuple[KernelSpec, str], str] = {}


@functools.cache
def _halide_version() -> str:
    """Empty if Halide cannot be imported."""
    try:
        importlib.import_module("halide")
        return importlib.metadata.version("halide")
    except ImportError:
        return ""


def _c_compiler() -> str | None:
    return next(filter(None, map(shutil.which, (os.environ.get("CC") or "cc", "gcc", "clang"))), None)


def missing_tools() -> str:
    """Why Halide cannot be used here, or an empty string."""
    if not (version := _halide_version()):
        return "Halide cannot be imported. Install the extra, as in pip install 'ferrule[cpu]'"
    if int(version.partition(".")[0]) < _OLDEST_HALIDE:
        return f"Halide {version} is installed, and {_OLDEST_HALIDE} is the oldest that will do. Upgrade it"
    return ""


@functools.cache
def _generator_digest() -> str:
    sources = sorted([*_PACKAGE.glob("lowering/*.py"), _PACKAGE / "tile_loop.c"])
    return digest_of(_halide_version(), [path.read_bytes() for path in sources])


def _target() -> str:
    from ferrule.codegen.cpu.lowering import objects

    return objects.resolved_target(current().cpu_target)


def identity(kernel: KernelSpec) -> str:
    return digest_of(kernel, _target(), _generator_digest())


def _path(name: str) -> Path:
    return cache_folder() / "cpu" / name


def _read(name: str) -> bytes | None:
    """Reads cached code. The file starts with a checksum, since loading damaged code would crash the process."""
    if current().disable_caches:
        return None
    try:
        checksum, text = _path(name).read_text().split()
        code = base64.b64decode(text)
    except (OSError, ValueError):
        return None
    return code if checksum == hashlib.sha256(name.encode() + code).hexdigest() else None


def _write(name: str, code: bytes) -> None:
    if current().disable_caches:
        return
    try:
        _path(name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(str(_path(name))) as file:
            print(hashlib.sha256(name.encode() + code).hexdigest(), base64.b64encode(code).decode(), file=file)
    except (OSError, FormatError) as error:
        log.warn_once("cpu cache", f"Code for the CPU cannot be kept for later runs: {error}")


def _run(tool: str, command: list[str], **options: object) -> None:
    deadline = current().compile_deadline
    try:
        done = subprocess.run(command, capture_output=True, timeout=deadline, check=False, **options)  # type: ignore[call-overload]
    except subprocess.TimeoutExpired:
        raise CompileError(f"{tool} did not finish within the compile_deadline of {deadline:g} s") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise CompileError(f"{tool} failed: {' '.join(lines[-2:])[-400:] or f'status {done.returncode}'}")


@functools.cache
def _driver_object(compiler: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
        _run(
            "the C compiler",
            [compiler, "-O2", "-fPIC", "-c", str(_PACKAGE / "tile_loop.c"), "-o", f"{folder}/driver.o"],
        )
        return Path(folder, "driver.o").read_bytes()


def _compile(kernel: KernelSpec) -> bytes:
    from ferrule.codegen.cpu.lowering import objects

    if not (compiler := _c_compiler()):
        raise CompileError(_NO_LINKER)
    with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
        job = kernel, _target(), f"{folder}/kernel.o"
        autoscheduler = kernel.schedule.autoscheduler  # it may abort, search for long, or start threads
        if autoscheduler or any(graph.depth() > _DEEPEST_IN_PROCESS for graph in kernel.program.graphs()):
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-P", "-m", objects.__name__]
            tool = f"the autoscheduler {autoscheduler!r}" if autoscheduler else "Halide"
            _run(tool, command, input=pickle.dumps(job), env=environment)
        else:
            objects.write_object(*job)
        Path(folder, "driver.o").write_bytes(_driver_object(compiler))
        link = [compiler, "-shared", "-s", "-Wl,-Bsymbolic", "driver.o", "kernel.o", "-lm", "-o", "kernel.so"]
        _run("the linker", link, cwd=folder)
        return Path(folder, "kernel.so").read_bytes()


def known_failure(kernels: list[KernelSpec]) -> str:
    """Why one of the kernels failed to compile earlier or is sure to fail, or an empty string."""
    if not _c_compiler() and not all(map(is_ready, kernels)):
        return _NO_LINKER
    target = _target()
    return next((_failed[kernel, target] for kernel in kernels if (kernel, target) in _failed), "")


def is_ready(kernel: KernelSpec) -> bool:
    return (kernel, _target()) in _loaded or _read(identity(kernel)) is not None


def obtain(kernel: KernelSpec, function: JITFunction) -> Library:
    """Loads or compiles the kernel, or raises CompileError. `function` names the kernel in messages."""
    key = kernel, _target()
    if library := _loaded.get(key):
        return library
    with _compiling:
        if key in _failed:
            raise CompileError(_failed[key])
        if key not in _loaded:
            started, name = time.perf_counter(), identity(kernel)
            cached = _read(name)
            if cached is None and current().mode == "frozen":
                problem = f"{function.__name__} needs a compile for the CPU in frozen mode."
                react(current().on_compile, ("compile", name), f"{problem} Make this call once before freezing.")
            try:
                _loaded[key] = Library(code := cached or _compile(kernel))
            except (OSError, CompileError) as error:
                _failed[key] = str(error) if isinstance(error, CompileError) else summarize(error)
                raise CompileError(_failed[key]) from error
            if cached is None:
                _write(name, code)
            activity.listener.compiled(function, time.perf_counter() - started, "disk cache" if cached else "compiled")
        return _loaded[key]
