"""The operator library on Halide, against PyTorch's OpInfo samples."""

import pytest
import torch

import ferrule
from ferrule.codegen.cpu import tile_pass
from ferrule.ops.table import TABLE
from tests.ops import test_table
from tests.ops.selection import some

# They loop until every element of a block is done.
INTERPRETED = ("gcd", "lcm")


@pytest.mark.parametrize("name", some([name for name in TABLE if name not in INTERPRETED], 16, "cpu"))
def test_samples_and_errors(name):
    test_table.test_samples_and_errors(name)


@pytest.mark.parametrize("name", some([name for name in TABLE if name not in INTERPRETED], 4, "cpu vectors"))
def test_samples_in_vectors(name, monkeypatch):
    monkeypatch.setattr(tile_pass, "SMALL", 0)
    monkeypatch.setattr(test_table, "WHOLE", False)  # one dtype of each
    test_table.test_samples_and_errors(name)


@pytest.mark.parametrize("name", INTERPRETED)
def test_the_rest_fall_back_and_say_why(name, automatic, warnings_logged):
    a, b = torch.randint(1, 999, (2, 5000))
    assert torch.equal(getattr(ferrule.ops, name)(a, b), getattr(torch, name)(a, b))
    [warning] = warnings_logged()
    assert "an operation across elements" in warning
