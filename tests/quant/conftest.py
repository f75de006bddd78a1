import pytest

import ferrule


@pytest.fixture(params=["interpreter", "auto"], ids=["triton", "torch"])
def each_backend(request):
    with ferrule.settings(cpu_backend=request.param):
        yield
