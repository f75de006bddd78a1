"""Outputs that the caller passes: in place, resized, cast, and refused with nothing written."""

import itertools
import random
import warnings

import pytest
import torch
import triton

import ferrule
from ferrule.errors import OperandError
from ferrule.launch import arguments
from ferrule.op.layout import View
from ferrule.op.overlap import Region, check_output

from .layouts import assert_same
from .operators import add, copy, sum_and_product


def test_any_subset_of_the_outputs():
    a, b = torch.randn(5), torch.randn(3, 1)
    for _ in range(2):
        first, second = torch.empty(3, 5), torch.empty(5, 3).t()
        for given in [
            {"out0": first},
            {"out1": second},
            {"out": (first, second)},
            {"out": [None, second]},
            {"out": None},
        ]:
            total, product = sum_and_product(a, b, **given)
            assert torch.equal(total, a + b) and torch.equal(product, a * b)
        assert sum_and_product(a, b, out1=second)[1] is second


def test_in_place_advances_the_version_each_time():
    x = torch.zeros(6)
    view = x[:3]
    for calls in range(1, 4):
        assert add(view, 1, out0=view) is view
        assert (x._version, x.tolist()) == (calls, [calls] * 3 + [0] * 3)


def test_autograd_notices_a_write_to_a_saved_tensor():
    x = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()
    add(x, 1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outputs_may_swap_their_inputs_places():
    a, b = torch.arange(5.0), torch.full((5,), 2.0)
    total, product = a + b, a * b
    sum_and_product(a, b, out=(b, a))
    assert torch.equal(b, total) and torch.equal(a, product)


def test_a_result_is_rounded_before_it_is_widened():
    a, b = torch.randn(2, 100).bfloat16()
    assert torch.equal(add(a, b, out=torch.empty(100)), torch.add(a, b, out=torch.empty(100)))


def test_resizing():
    a, b = torch.randn(4, 3).t(), torch.randn(4)
    for _ in range(2):
        with warnings.catch_warnings(action="error"):
            out = add(a, b, out=torch.empty(0))
        assert out.stride() == torch.add(a, b, out=torch.empty(0)).stride()
        assert_same(out, a + b)
        with pytest.warns(UserWarning, match=r"'out0' was resized from \(2,\) to \(3, 4\)") as caught:
            assert_same(add(a, b, out=torch.empty(2)), a + b)
        assert caught[0].filename == __file__


def test_numbers_alone_fill_the_output():
    assert_same(add(2, 0.5), torch.add(2, 0.5))
    assert copy(7, out=torch.empty(2, 2)).tolist() == [[7, 7], [7, 7]]


REFUSALS = {
    "a narrowing cast": (lambda x: add(x, 0.5, out=x), "result type torch.float32 can't be cast to .*int64 of 'out0'"),
    "an expanded output": (lambda x: add(x[4:8], 1, out=x[:1].expand(4)), "more than one element of 'out0'"),
    "overlapping windows": (lambda x: add(x[:4].view(2, 2), 1, out=x[8:11].unfold(0, 2, 1)), "more than one element"),
    "a shifted input": (lambda x: add(1, x[:4], out=x[1:5]), "'out0' and 'b' refer to a single memory location"),
    "a transposed input": (lambda x: add(x.view(4, 4).t(), 1, out=x.view(4, 4)), "'out0' and 'a'"),
    "a broadcast part of itself": (lambda x: add(x, x[0], out=x), "'out0' and 'b'"),
    "a strided overlap": (lambda x: add(x[:12:2], 1, out=x[2:14:2]), "'out0' and 'a'"),
    "a narrower view": (lambda x: add(x.view(torch.int32)[:16], 1, out=x), "'out0' and 'a'"),
    "one tensor twice": (lambda x: sum_and_product(x[:4], 1, out0=x[4:8], out1=x[4:8]), "'out1' and 'out0'"),
    "growing in place": (lambda x: add(x, torch.ones(2, 16).long(), out=x), r"'out0' has the shape \(16,\), which"),
    "growing into an input": (lambda x: add(x[2:6], 1, out=x[:0]), "'out0' and 'a'"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refused_with_nothing_written(case):
    call, message = REFUSALS[case]
    x = torch.arange(16)
    with pytest.raises(RuntimeError, match=message):
        call(x)
    assert torch.equal(x, torch.arange(16)) and x._version == 0


def test_a_warm_plan_still_sees_overlap():
    x = torch.zeros(64)
    for start in (0, 32, 8, 0):
        add(x[:8], 1, out=x[start : start + 8])
    for source, target in [(0, 1), (7, 0), (0, 7)]:
        with pytest.raises(RuntimeError, match="single memory location"):
            add(x[source : source + 8], 1, out=x[target : target + 8])


def test_interleaved_views_do_not_overlap():
    x = torch.arange(24.0).view(4, 6)
    expected = torch.cat([x[:, 3:] + 1, x[:, 3:]], 1)
    for _ in range(2):
        add(x[:, 3:], 1, out=x[:, :3])
        assert torch.equal(x, expected)


def test_overlap_equals_enumeration():
    def covered(region):
        shape, strides = region.view
        starts = [sum(map(int.__mul__, index, strides)) for index in itertools.product(*map(range, shape))]
        return [region.address + start * region.itemsize + byte for start in starts for byte in range(region.itemsize)]

    outcomes = set()
    for seed in range(1500):
        chance = random.Random(seed)
        shape = tuple(chance.randint(1, 3) for _ in range(chance.randint(0, 3)))
        read, written = (
            Region(
                name,
                4096 + 4 * chance.randint(0, 6),
                chance.choice([2, 4]),
                View(shape, tuple(chance.randint(-7, 9) for _ in shape)),
            )
            for name in "ab"
        )
        source, target = covered(read), covered(written)
        safe = len(set(target)) == len(target) and (source == target or not set(source) & set(target))
        outcomes.add(safe)
        try:
            check_output("test", written, [(read, True)])
        except OperandError:
            assert not safe, (read, written)
        else:
            assert safe, (read, written)
    assert outcomes == {False, True}


def test_inference_tensors():
    with torch.inference_mode():
        x = torch.zeros(3)
        for _ in range(2):
            add(x, 1, out=x)
    assert add(x, 1).tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="'out0' is an inference tensor"):
        add(x, 1, out=x)


def test_instantiate_neither_broadcasts_nor_allocates():
    call, a = add.instantiate(2), torch.randn(3, 4) * 10
    for _ in range(2):
        assert_same(call(a, a, out0=torch.empty(4, 3).t()), a + a)
        assert_same(call(a, 2, out0=torch.empty(3, 4, dtype=torch.int32)), (a + 2).int())
    with pytest.raises(RuntimeError, match=r"allocates nothing\. Pass out0="):
        call(a, a)
    with pytest.raises(
        RuntimeError, match=r"'b' has the shape \(1, 4\), but instantiate\(2\) needs the shape \(3, 4\)"
    ):
        call(a, a[:1], out0=torch.empty(3, 4))
    with pytest.raises(RuntimeError, match=r"'a' has the shape \(4,\), but instantiate\(2\) needs 2 dimension"):
        call(a[0], a[0], out0=torch.empty(4))


def test_an_input_may_be_called_out():
    @ferrule.pointwise
    @triton.jit
    def tanh_gradient(out, grad):
        return grad * (1 - out * out)

    x, target = torch.full((2,), 0.5), torch.empty(2)
    for _ in range(2):
        assert tanh_gradient(x, 2.0, out=target) is target
        assert target.tolist() == [1.5, 1.5]


def test_a_tuple_of_outputs_leaves_nothing_behind_for_each_shape():
    before = len(arguments._tokens)
    for size in range(3):
        x = torch.empty(size, 0)
        sum_and_product(x, x, out=(x.clone(), x.clone()))
    assert len(arguments._tokens) == before
