import contextlib

import pytest
import triton

from ferrule.launch import activity
from ferrule.triton_api import binaries
from ferrule.workloads.launch_recorder import Recorder


@pytest.fixture
def file(tmp_path):
    return tmp_path / "workload.jsonl"


@pytest.fixture
def recording(file):
    """A context manager in which launches are recorded to `file`."""

    @contextlib.contextmanager
    def record(path=file, **options):
        activity.recorder = Recorder(path, **options)
        try:
            yield
        finally:
            activity.recorder = None

    return record


@pytest.fixture
def loads(standin):
    """The names of the binaries that the driver is given from now on."""
    names = []
    triton.knobs.runtime.kernel_load_end_hook.add(hook := lambda module, function, name, *_: names.append(name))
    yield names
    triton.knobs.runtime.kernel_load_end_hook.remove(hook)
    binaries._warmed.clear()
