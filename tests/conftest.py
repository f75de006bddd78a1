import functools
import gc
import logging
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

import ferrule
from ferrule import log

pytest_plugins = ["tests.standin.plugin", "tests.services"]


def _with_room(function):
    return function()


# CPython keeps frames in chunks of 16 KB, and maps and unmaps one whenever a recursion crosses an edge, as Triton's
# front end does all the time. A frame of 1 MB gets a chunk of 2 MB, and the rest holds every frame beneath it.
_with_room.__code__ = _with_room.__code__.replace(co_stacksize=1 << 17)


def pytest_collection_modifyitems(items):
    for item in items:
        item.runtest = functools.partial(_with_room, item.runtest)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    """Full collections need not walk the imported libraries, and workers that fill the cores need no threads."""
    gc.collect()
    gc.freeze()
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """The user's caches and settings are neither read nor written."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FERRULE_")]:
            patch.delenv(name)
        base = tmp_path_factory.getbasetemp()
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("TRITON_CACHE_DIR", str(shared / "triton"))
        # Only the interpreter tests the Triton kernels of generated operators, matmul and quantizing.
        patch.setenv("FERRULE_CPU_BACKEND", "interpreter")
        with ferrule.settings(cpu_backend="interpreter"):
            yield


@pytest.fixture(autouse=True)
def cache_dir(private_environment, tmp_path, monkeypatch):
    """Each test has a tuning database of its own, which the programs that it starts share."""
    folder = tmp_path / "ferrule-cache"
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(folder))
    monkeypatch.setattr(log, "_warned", {})
    with ferrule.settings(cache_dir=folder):
        yield folder


@pytest.fixture
def ctrl_c():
    """SIGINT interrupts this process and those that it starts. A background job begins with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def warnings_logged(caplog):
    """A function that lists ferrule's warnings so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "ferrule" and r.levelno >= logging.WARNING]


@pytest.fixture
def run_python(tmp_path, pytestconfig):
    """Runs source text as a script in a new process. `via` goes between Python and the script."""

    def run(source, *arguments, via=(), check=True, timeout=240, **variables):
        script = tmp_path / "program.py"
        script.write_text(textwrap.dedent(source))
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(pytestconfig.rootpath)]))
        command = [sys.executable, *via, str(script), *map(str, arguments)]
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)
        assert not check or done.returncode == 0, done.stderr
        return done

    return run
