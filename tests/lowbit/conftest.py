import pytest
import torch

import ferrule


@pytest.fixture(autouse=True)
def seeded_on_the_torch_backend():
    torch.manual_seed(0)
    with ferrule.settings(cpu_backend="auto"):
        yield
