import importlib.util

import pytest

import ferrule

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["test_*.py"]


@pytest.fixture(autouse=True)
def in_pytorch():
    """As a user has it. The tests of the kernels ask for the interpreter."""
    with ferrule.settings(cpu_backend="auto"):
        yield
