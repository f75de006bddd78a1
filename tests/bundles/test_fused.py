"""Fused functions in a bundle: eager's values at other sizes than the example's, and refusals that say why."""

import pytest
import torch
import torch.nn.functional as F

import ferrule
from benchmarks import fusion_cases
from ferrule.errors import ExportError, FerruleError
from tests.ops.selection import some

from . import pretending
from .replaying import Replayer


def shifted(x, bias):
    return x[1:].relu() + bias


def gated(x, bias, power=2):
    value, gate = (x + bias).chunk(2, -1)
    return (value * F.silu(gate)).pow_(power) / x.shape[0]


def with_an_operator(x, bias):
    return ferrule.ops.softmax(ferrule.fuse(torch.add)(x, bias), -1).unsqueeze(0) * 2


def normalized(x, bias):
    return fusion_cases.residual_and_norm(x, x.exp(), bias)


def rotated(x, bias):
    first, second = x.chunk(2, -1)
    return x * bias + torch.cat([-second, first], -1), torch.cat([x.sin(), x[:, 3:] * 2], -1)


SLOW = [(rotated, (6,)), (gated, (6, 1)), (with_an_operator, (6,)), (normalized, (6, 1))]


@pytest.mark.parametrize(("function", "examples"), [(shifted, (6,)), *some(SLOW, 0, "exported")])
def test_other_sizes_get_eagers_values(function, examples, standin, bundled, monkeypatch):
    def inputs(rows):
        return [torch.randn(rows, 64), torch.randn(64)]

    replayer, fused = Replayer(monkeypatch), ferrule.fuse(function)
    bundle = bundled({"call": [ferrule.Example(fused, *inputs(rows)) for rows in examples]})
    for rows in (*examples, 11):
        expected = fusion_cases.outputs_of(function, arguments := inputs(rows))
        given = [*arguments, *(torch.full_like(each, 77) for each in expected)]
        bundle.call(*map(standin.to_gpu, given))
        for launch in standin.take():
            replayer.run(launch, [*given, *pretending._kept[-3:]])
        torch.testing.assert_close(given[2:], expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(FerruleError, match="captured only for"):
        bundle.call(*map(standin.to_gpu, [torch.ones(64, 11).t(), *given[1:]]))


WEIGHT = torch.ones(())


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: x.cumsum(0) + 1, "not fused whole: cumsum is left to PyTorch"),
        (lambda x: x.mul_(2) + 1, "writes to an argument"),
        (lambda x: x * WEIGHT, "reads a tensor from elsewhere"),
        (lambda x: x + 1 if x.sum() > 0 else x, "depends on a tensor's data"),
    ],
)
def test_a_function_that_is_not_fused_whole_is_refused(function, why, tmp_path):
    with pytest.raises(ExportError, match=why):
        ferrule.export({"call": ferrule.Example(ferrule.fuse(function), torch.ones(3))}, tmp_path, targets="sm_90")
