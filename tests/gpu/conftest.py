import contextlib

import pytest

import ferrule


@pytest.fixture
def one_config(request, warnings_logged):
    """One binary for each case, but in the tests with "tuned" in their names. Nothing may warn."""
    with contextlib.nullcontext() if "tuned" in request.node.name else ferrule.settings(mode="deterministic"):
        yield
    assert not warnings_logged()
