import functools

import pytest

import ferrule
from ferrule.codegen.cpu import machine_code


@pytest.fixture(autouse=True)
def on_halide(monkeypatch):
    """Forced, so that no test passes by falling back."""
    pytest.importorskip("halide")
    monkeypatch.setenv("FERRULE_CPU_BACKEND", "halide")
    with ferrule.settings(cpu_backend="halide"):
        yield


@pytest.fixture
def automatic(on_halide, monkeypatch):
    monkeypatch.delenv("FERRULE_CPU_BACKEND")
    with ferrule.settings(cpu_backend="auto"):
        yield


@pytest.fixture(scope="session")
def compile_once():
    """Many tests ask for the same kernel."""
    compile_kernel = machine_code._compile
    return functools.cache(lambda kernel, target: compile_kernel(kernel))


@pytest.fixture
def compiles(compile_once, monkeypatch):
    """The kernels that get compiled, as in a process that has loaded none."""
    found = []
    monkeypatch.setattr(machine_code, "_loaded", {})
    monkeypatch.setattr(machine_code, "_failed", {})
    monkeypatch.setattr(
        machine_code, "_compile", lambda kernel: found.append(kernel) or compile_once(kernel, machine_code._target())
    )
    return found
