"""Generated operators and products: an example gets Python's launches, and any other call the right values."""

import pytest
import torch

import ferrule
from ferrule.errors import ArgumentError, ExportError

from . import cases, pretending
from .replaying import Replayer

on_cpu = cases.Maker(lambda x: x)


def moved(standin, value):
    if isinstance(value, ferrule.quant.FP4Tensor):
        fields = {name: standin.to_gpu(getattr(value, name)) for name in ("data", "scales", "global_scale")}
        return cases.dataclasses.replace(value, **fields)
    return standin.to_gpu(value) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("case", cases.OPERATORS + cases.PRODUCTS)
def test_every_layout_and_size_gets_the_right_values(case, standin, bundled, monkeypatch):
    function, calls = case(on_cpu)
    replayer = Replayer(monkeypatch)
    # Without descriptors, whose bytes cannot be read back.
    monkeypatch.setattr("ferrule.products.choice.HOPPER", "sm_100")
    bundle = bundled({"call": ferrule.Example(function, *calls[0])})
    assert not [limit for limit in bundled.last.limits if "GROUP_SLOTS" not in limit]
    for arguments in (each for each in calls if each[0].numel() < 50_000):
        expected = cases.results_of(function, arguments)
        given = [*cases.flat(arguments), *(torch.full(each.shape, 77).to(each.dtype) for each in expected)]
        bundle.call(*(moved(standin, each) for each in given))
        for launch in standin.take():
            replayer.run(launch, [*(each for each in given if isinstance(each, torch.Tensor)), *pretending._kept[-3:]])
        torch.testing.assert_close(given[-len(expected) :], list(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case", [cases.broadcasting, cases.product, cases.product_with_fp4_weights])
def test_calls_that_are_planned_like_the_example_get_pythons_launches(case, standin, bundled):
    function, calls = case(on_cpu)
    with ferrule.settings(mode="deterministic"):
        bundle = bundled({"call": ferrule.Example(function, *calls[0])})
        for arguments in calls[:2]:
            arguments = [moved(standin, each) for each in arguments]
            out, expected = function(*arguments), standin.take()
            bundle.call(*cases.flat(arguments), out)
            assert standin.take() == expected != []


def test_an_operator_checks_what_it_checks_in_python(standin, bundled):
    x = standin.tensor(6, 8)
    axpy = bundled(ferrule.Example(cases.axpy, x, x[0], 2.0, out=x)).axpy
    whole = standin.tensor(56)
    for arguments, message in [
        ((x, standin.tensor(7), 2.0, 1, x), "the shape of 'y' does not broadcast"),
        ((x, whole[:8], 2.0, 1, x[:5]), "'out0' must have the shape of the result"),
        ((x, whole[:8], 2.0, 1, x[:1].expand(6, 8)), "more than one element of 'out0'"),
        ((whole[:48].view(6, 8), x[0], 2.0, 1, whole[8:].view(6, 8)), "'out0' overlaps 'x'"),
        ((x, x[0], 2.0, 1, x), "'out0' overlaps 'y'"),
        ((x, whole[:8], 2.0, -1, x), r"SIGN is compiled in, and this branch has it only as 1 \(it is -1\)"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            axpy(*arguments)
    assert not standin.take()
    axpy(x, whole[:8], 2.0, 1, x)
    assert len(standin.take()) == 1


def test_what_cannot_be_exported_says_why(bundled):
    x = torch.empty(4, 8, device="meta")
    with pytest.raises(ExportError, match=r"something other than `kernel\[grid\]\(...\)`, an elementwise operator or"):
        bundled({"total": ferrule.Example(lambda x: ferrule.ops.sum(x, 1), x)})
    with pytest.raises(ExportError, match="K is 8 in one and 4 in the other"):
        bundled(ferrule.Example(ferrule.matmul, x, x))
