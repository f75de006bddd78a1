"""A binary that does not fit the GPU gives way to a smaller tile."""

import math

import pytest
import torch

import ferrule
from ferrule.codegen.lists.planner import LaunchGroup
from ferrule.launch.launcher import Launcher
from ferrule.triton_api import OutOfResources, binary_loader

from .operators import plus
from .rows import operators as rows
from .rows.conftest import tiny_tiles  # noqa: F401

SIDES = ("TILE", "WIDTH", "HEIGHT", "ROWS", "BLOCK")


@pytest.fixture
def refusing(monkeypatch):
    """Makes the interpreter refuse the launches that a rule picks. Returns the names of the kernels that it refused."""
    interpret = Launcher._interpret

    def refusing(is_too_large):
        def launch(launcher, kernel, args, kwargs, arguments, *rest):
            if is_too_large(kernel.__name__, arguments):
                refused.append(kernel.__name__)
                raise OutOfResources(2, 1, "shared memory")
            interpret(launcher, kernel, args, kwargs, arguments, *rest)

        refused = []
        monkeypatch.setattr(Launcher, "_interpret", launch)
        return refused

    return refusing


def tile_above(limit):
    def size(arguments):
        return math.prod(value for name, value in arguments.items() if name in SIDES)

    return lambda name, arguments: size(arguments) > limit


@pytest.mark.parametrize(("limit", "refusals"), [(1024, 1), (64, 2)])
def test_an_elementwise_operator_in_place_acts_once_and_remembers(refusing, limit, refusals):
    operator, refused = ferrule.pointwise(plus), refusing(tile_above(limit))
    x, y = torch.zeros(40, 36), torch.randn(36, 40).T
    for calls in (1, 2):
        assert torch.equal(operator(x, y, out=x), y * calls)
    assert refused == ["plus_tiled"] * refusals


def test_the_error_is_tritons_when_nothing_fits(refusing):
    refusing(tile_above(1))
    with pytest.raises(OutOfResources):
        ferrule.pointwise(plus)(torch.ones(9), 1)


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize(("shape", "dim"), [((2, 100), 1), ((200,), 0), ((520,), 0), ((17, 5), 0)])
def test_every_walk_of_rows_with_a_smaller_tile(refusing, shape, dim):
    refused, x = refusing(tile_above(32)), torch.randn(shape)
    with ferrule.settings(verify=True):  # drops the plans that other tests left
        rows.check_reductions(x, (dim,))
        rows.check_scans(x, dim, reverse=True)
    assert {name.split("_")[0] for name in refused} >= {"total", "normed", "running", "recurrence"}


def test_an_invariant_row_keeps_its_bits(refusing):
    x = torch.randn(100, 40).T
    with ferrule.settings(batch_invariant=True):
        expected = rows.total(x, 1), rows.normed(x, dim=1)[0]
    refused = refusing(tile_above(512))
    with ferrule.settings(batch_invariant=True):
        found = rows.total(x, 1), rows.normed(x, dim=1)[0]
    assert refused and all(map(torch.equal, found, expected))


def test_the_items_of_a_group_that_does_not_fit_run_alone(monkeypatch):
    refused = []
    monkeypatch.setattr(LaunchGroup, "loads", lambda group, *operands: len(refused) == 2 or refused.append(group))
    tensors = [torch.ones(3), torch.ones(4, dtype=torch.int32), torch.ones(5)]
    operator = ferrule.pointwise(plus)
    sums = rows.total.foreach(tensors[::2])
    operator.foreach(tensors, 1, out=tensors)
    assert [each.item() for each in sums] == [3, 5]
    assert [each.tolist() for each in tensors] == [[2] * 3, [2] * 4, [2] * 5]
    assert len(refused) == 2


@pytest.mark.versions
def test_the_binary_decides(gpu, monkeypatch):
    x, y = gpu.tensor(256, 256), gpu.tensor(256, 256).T
    ferrule.pointwise(plus)(x, y)
    [usual] = gpu.take()
    monkeypatch.setattr(binary_loader, "max_shared_mem", lambda device: usual.shared - 1)
    ferrule.pointwise(plus)(x, y)
    [smaller] = gpu.take()
    assert smaller.shared < usual.shared and smaller.grid[0] > usual.grid[0]
