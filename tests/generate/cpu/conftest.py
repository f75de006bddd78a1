import pytest

import ferrule
from ferrule.generate.cpu import binaries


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


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that get compiled, as in a process that has loaded none."""
    found, compile_kernel = [], binaries._compile
    monkeypatch.setattr(binaries, "_loaded", {})
    monkeypatch.setattr(binaries, "_failed", {})
    monkeypatch.setattr(binaries, "_compile", lambda kernel: found.append(kernel) or compile_kernel(kernel))
    return found
