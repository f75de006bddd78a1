"""Generated operators and products: an example gets Python's launches, and any other call the right values."""

import types

import pytest
import torch
import triton

import ferrule
from ferrule.errors import ArgumentError, ExportError
from ferrule.gemm import spaces

from . import cases, pretending
from .replaying import Replayer

on_cpu = cases.Maker(lambda x: x)


def moved(standin, value):
    if isinstance(value, ferrule.quant.FP4Tensor):
        fields = {name: standin.to_gpu(getattr(value, name)) for name in ("data", "scales", "global_scale")}
        return cases.dataclasses.replace(value, **fields)
    return standin.to_gpu(value) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("case", cases.OPERATORS + cases.PRODUCTS + cases.OTHERS)
def test_every_layout_and_size_gets_the_right_values(case, standin, bundled, monkeypatch):
    function, calls = case(on_cpu)
    replayer = Replayer(monkeypatch)
    # Without descriptors, whose bytes cannot be read back.
    monkeypatch.setattr("ferrule.gemm.backend_choice.HOPPER", "sm_100")
    bundle = bundled({"call": ferrule.Example(function, *calls[0])})
    assert not [limit for limit in bundled.last.limits if "GROUP_SLOTS" not in limit and case not in cases.OTHERS[2:]]
    for arguments in (each for each in calls if each[case is cases.decoding].numel() < 50_000):
        expected = cases.results_of(function, arguments)
        given = [*cases.flat(arguments), *(torch.full(each.shape, 77).to(each.dtype) for each in expected)]
        bundle.call(*(moved(standin, each) for each in given))
        for launch in standin.take():
            replayer.run(launch, [*(each for each in given if isinstance(each, torch.Tensor)), *pretending._kept[-3:]])
        for found, wanted in zip(given[-len(expected) :], expected, strict=True):
            torch.testing.assert_close(found.double(), wanted.double(), rtol=1e-3, atol=1e-4)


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


def test_the_general_product_falls_back_on_a_config_that_fits(standin, bundled, monkeypatch):
    def with_a_wrong_estimate(kernel, family, at):
        default, *others = spaces.space_of(family)
        configs = [triton.Config(default.kwargs, num_warps=default.num_warps, num_stages=24), *others]
        return ferrule.autotune([configs[at]], [])(kernel)

    function, calls = cases.product(on_cpu)
    with ferrule.settings(mode="deterministic"), monkeypatch.context() as patch:
        patch.setattr("ferrule.gemm.fallback.spaces", types.SimpleNamespace(untuned=with_a_wrong_estimate))
        bundle = bundled({"call": ferrule.Example(function, *calls[0])})
    a, b = (moved(standin, each) for each in calls[2])  # too few rows for the example's plan
    bundle.call(a, b, moved(standin, a.new_empty(len(a), b.shape[1], device="cpu")))
    assert len(standin.take()) == 1 and not bundled.last.limits


def test_an_operator_checks_what_it_checks_in_python(standin, bundled):
    x = standin.tensor(6, 8)
    axpy = bundled(ferrule.Example(cases.axpy, x, x[0], 2.0, out=x)).axpy
    whole, wide = standin.tensor(56), standin.tensor(11, 16)
    for arguments, message in [
        ((x, standin.tensor(7), 2.0, 1, x), "of 'y' does not broadcast with the shape"),
        ((x, whole[:8], 2.0, 1, x[:5]), "'out0' must have the shape of the result"),
        ((x, whole[:8], 2.0, 1, x[:1].expand(6, 8)), "more than one element of 'out0'"),
        ((whole[:48].view(6, 8), x[0], 2.0, 1, whole[8:].view(6, 8)), "'out0' overlaps 'x'"),
        ((x, x[0], 2.0, 1, x), "'out0' overlaps 'y'"),
        ((wide[:6, :8], x[0], 2.0, 1, wide[:6, 4:12]), "'out0' overlaps 'x'"),
        ((wide[:6, :8], x[0], 2.0, 1, wide[5:, :8]), "'out0' overlaps 'x'"),
        ((x, whole[:8], 2.0, -1, x), r"SIGN is compiled in, and this branch has it only as 1 \(it is -1\)"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            axpy(*arguments)
    assert not standin.take()
    for given, out in [(x, x), (wide[:6, :8], wide[:6, 8:]), (wide[:6, ::2], wide[:6, 1::2])]:
        axpy(given, whole[:8], 2.0, 1, out)
        assert len(standin.take()) == 1


def test_a_split_row_gets_pythons_two_launches(standin, bundled):
    function, calls = cases.long_rows(on_cpu)
    bundle = bundled({"call": ferrule.Example(function, *calls[0])})
    for (x,) in calls:
        out, expected = function(x := standin.to_gpu(x)), standin.take()
        bundle.call(x, out)
        for ours, theirs in zip(standin.take(), expected, strict=True):
            assert (ours.binary, ours.grid, ours.attributes) == (theirs.binary, theirs.grid, theirs.attributes)
            assert sum(a != b for a, b in zip(ours.parameters, theirs.parameters, strict=True)) == 1  # the scratch
        assert len(expected) == 2


def test_what_cannot_be_exported_says_why(standin, bundled):
    @ferrule.dispatch(race=True)
    def chosen(x): ...

    for name in ("one", "other"):
        chosen.register(name)(lambda x: ferrule.ops.neg(x))
    negated = bundled({"negated": ferrule.Example(lambda x: chosen(x, backend="one"), torch.ones(4))}).negated
    negated(standin.tensor(9), standin.tensor(9))
    assert [each.name for each in standin.take()] == ["neg_flat"]
    x = torch.empty(4, 8, device="meta")
    with pytest.raises(ExportError, match="chosen races its back ends"):
        bundled({"same": ferrule.Example(lambda x: chosen(x), x)})
    with pytest.raises(ExportError, match="K is 8 in one and 4 in the other"):
        bundled(ferrule.Example(ferrule.matmul, x, x))
    with pytest.raises(ExportError, match="'torch' has no kernel to export"):
        bundled({"gram": ferrule.Example(lambda x: ferrule.matmul(x, x.T, backend="torch"), x)})


def test_a_planned_operator_does_not_run_on_a_tensor_from_elsewhere(standin, bundled):
    def step(x):
        ferrule.ops.add(counter, 1.0, out=counter)
        return ferrule.ops.neg(x)

    counter = standin.tensor(4)
    step(x := standin.tensor(8))
    standin.take()
    with pytest.raises(ExportError, match="is from elsewhere"):
        bundled(ferrule.Example(step, x))
    assert not standin.take()
