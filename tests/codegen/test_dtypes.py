"""Promotion, compute types, scalars and storage types."""

import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.codegen.dtypes import FP8

from .layouts import DTYPES, assert_same
from .operators import add, copy, div, greater, mul, plus, where


@pytest.mark.parametrize(("operator", "eager"), [(mul, torch.mul), (div, torch.div), (greater, torch.gt)])
def test_every_pair_promotes_as_in_eager(operator, eager):
    tensors = [torch.zeros(shape, dtype=dtype) for dtype in DTYPES for shape in [(0,), ()]]
    for a, b in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        if a.ndim or (torch.is_tensor(b) and b.ndim):  # nothing to run
            assert operator(a, b).dtype == eager(a, b).dtype, (a, b)


def test_three_ranks_of_operand_at_once():
    @ferrule.pointwise
    @triton.jit
    def total(a, b, c):
        return a + b + c

    for full, lone, number in itertools.product(DTYPES, DTYPES, [True, 2, 2.5]):
        a, b = torch.zeros(0, dtype=full), torch.zeros((), dtype=lone)
        inner = torch.zeros((), dtype=torch.result_type(b, number))
        assert total(a, b, number).dtype == torch.result_type(a, inner)


def test_the_default_dtype_is_followed_after_a_warm_call():
    x = torch.arange(4)
    assert div(x, 3).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(div(x, 3), x / 3)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("method", "dtype", "result", "seen"),
    [
        ("DEFAULT", torch.bfloat16, torch.bfloat16, 32),
        ("NO_OPMATH", torch.float16, torch.float16, 16),
        ("INT_TO_FLOAT", torch.int8, torch.float32, 32),
        ("COMPLEX_TO_FLOAT", torch.float64, torch.float64, 64),
        ("BOOL_TO_LONG", torch.bool, torch.int64, 64),
        ("bool_to_long", torch.int8, torch.int8, 8),
        (torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT, torch.int16, torch.int16, 16),
    ],
)
def test_the_function_sees_the_compute_type(method, dtype, result, seen):
    @ferrule.pointwise(promotion_methods=[((0,), method)])
    @triton.jit
    def width(x):
        return x.dtype.primitive_bitwidth

    assert_same(width(torch.ones(3, dtype=dtype)), torch.full((3,), seen, dtype=result))


def test_each_output_is_computed_in_its_own_type():
    @ferrule.pointwise(promotion_methods=[(0, 1, "DEFAULT"), (0, 1, "INT_TO_FLOAT"), (0, 1, "ALWAYS_BOOL")])
    @triton.jit
    def three(a, b):
        return a + b, a * b, a == b

    a, b = torch.tensor([2**40 + 1, 2**50]), torch.tensor([2**40, 2**50])
    total, product, equal = three(a, b)
    assert torch.equal(total, a + b) and torch.equal(equal, a == b)
    assert_same(product, a.float() * b.float())


@pytest.mark.parametrize("promoted", [(0, 1), (0,)])
def test_scalars_keep_their_precision(promoted):
    @ferrule.pointwise(is_tensor=[True, False], promotion_methods=[(*promoted, "DEFAULT")])
    @triton.jit
    def scale(x, factor):
        return x * factor

    x = torch.linspace(1, 2, 50, dtype=torch.float64)
    for factor in (3.1415926, 1e-300, np.float64(0.1), np.float32(0.1), 2**53 - 1):
        assert torch.equal(scale(x, factor), x * float(factor))
    assert torch.equal(scale(x.float(), 0.1), x.float() * 0.1)
    assert torch.equal(scale(x.half() / 1000, 100_000.0), ((x.half() / 1000).float() * 100_000).half())
    assert torch.equal(scale(torch.arange(3), 2**40 + 1), torch.arange(3) * (2**40 + 1))


def test_a_comparison_rounds_its_scalar_as_eager_does():
    x = torch.tensor([0.1], dtype=torch.bfloat16)
    assert x.float() > 0.1
    assert torch.equal(greater(x, 0.1), x > 0.1)


def test_integers_meet_half_types_as_in_eager():
    a, b = torch.tensor([257, 70_000]), torch.tensor([-256, -60_000])
    for dtype in (torch.bfloat16, torch.float16):
        assert torch.equal(add(a, b.to(dtype)), a + b.to(dtype))


def test_declared_number_types():
    operator = ferrule.pointwise(plus, dtypes=[None, float])
    assert_same(operator(torch.arange(3), 1), torch.arange(3) + 1.0)
    with pytest.raises(TypeError, match=r"'b' is declared int, but is 0\.5"):
        ferrule.pointwise(plus, dtypes=[None, int])(torch.ones(3), 0.5)


def test_the_widest_integers():
    top = torch.tensor([2**64 - 1, 5], dtype=torch.uint64)
    assert greater(top, 2**63 + 1).tolist() == [True, False]
    assert add(torch.tensor([0, -1]), -(2**63)).tolist() == [-(2**63), 2**63 - 1]
    for dtype in (torch.uint16, torch.uint32, torch.uint64):
        x = torch.tensor([torch.iinfo(dtype).max, 7], dtype=dtype)
        assert add(x, x).tolist() == [torch.iinfo(dtype).max - 1, 14]
    with pytest.raises(RuntimeError, match="'b' is an int that does not fit in 64 bits"):
        add(top, 2**64)
    with pytest.raises(RuntimeError, match=r"no common dtype for 'a' \(torch.uint64\), 'b' \(torch.int8\)"):
        add(top, torch.ones(2, dtype=torch.int8))


def test_true_plus_true_is_true(warnings_logged):
    @ferrule.pointwise
    @triton.jit
    def only_first(a, b):
        return a & ~b

    @ferrule.pointwise
    @triton.jit
    def through_a_helper(a, b):
        return plus(a, b)

    a, b = torch.tensor([True, True, False, False]), torch.tensor([True, False, True, False])
    assert add(a, b).tolist() == through_a_helper(a, b).tolist() == [True, True, True, False]
    assert add(a, True).all()
    assert only_first(a, b).tolist() == [False, True, False, False]
    assert not warnings_logged()


@pytest.mark.parametrize("backend", ["interpreter", "halide"])
def test_booleans_that_are_both_added_and_inverted(backend):
    @triton.jit
    def either(a, b, TIMES: tl.constexpr):
        for _ in tl.static_range(TIMES + TIMES):
            a += b
        return a

    @ferrule.pointwise
    @triton.jit
    def neither(a, b):
        return ~either(a, b, 1), ~(a + b), a + True

    @triton.jit
    def inverted(x):
        return ~x

    @ferrule.reduction(identity=0, map=inverted)
    @triton.jit
    def not_all(a, b):
        return tl.where(a, a + b, b)

    if backend == "halide":
        pytest.importorskip("halide")
    a, b = torch.tensor([True, True, False, False]), torch.tensor([True, False, True, False])
    with ferrule.settings(cpu_backend=backend):
        for found in (neither(a, b), [each[0] for each in neither.foreach([a], [b])]):
            assert_same(torch.stack(found), torch.stack([~(a + b), ~(a + b), a + True]))
        assert not_all(a).item() and not_all.foreach([a])[0].item()


def test_floored_division_and_nan():
    @ferrule.pointwise
    @triton.jit
    def operations(a, b):
        return ferrule.math.floor_divide(a, b), ferrule.math.remainder(a, b), ferrule.math.maximum(a, b)

    for a, b in [([-7, 7, -7], [2, -2, -2]), ([-7.5, torch.nan, 1.0], [2.0, 1.0, torch.nan])]:
        a, b = torch.tensor(a), torch.tensor(b)
        for got, expected in zip(operations(a, b), (a // b, a % b, a.maximum(b)), strict=True):
            assert_same(got, expected)


@pytest.mark.parametrize("dtype", sorted(FP8, key=str), ids=str)
def test_fp8_is_storage(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    for _ in range(2):
        assert_same(mul(codes, 1.7).float(), (codes.float() * 1.7).to(dtype).float())
    assert_same(copy(codes.view(16, 16).t(), out=torch.empty(16, 16)), codes.float().view(16, 16).t())
    x = torch.linspace(-500, 500, 999)
    assert_same(add(x, 0, out=torch.empty(999, dtype=dtype)).float(), x.to(dtype).float())
    with pytest.raises(RuntimeError, match="no common dtype"):
        add(codes, torch.ones(256))


def test_lazy_negation():
    x = torch.tensor([0.0, -1.5, 2.0])
    assert_same(add(x, 1), x + 1)
    negated = torch._neg_view(x)
    assert torch.equal(copy(negated).view(torch.int32), (-x).view(torch.int32))
    assert_same(add(negated, 1), 1 - x)
    assert_same(add(torch._neg_view(torch.arange(3)), 1), 1 - torch.arange(3))
    imaginary = torch.complex(x, x + 1).conj().imag
    assert_same(add(imaginary, x), torch.full((3,), -1.0))
    assert_same(add(x, 1, out=torch._neg_view(torch.empty(3))).resolve_neg(), x + 1)


def test_an_input_that_decides_no_dtype_keeps_its_own():
    condition, a = torch.tensor([True, False]), torch.ones(2, dtype=torch.bfloat16)
    assert_same(where(condition, a, 3), torch.where(condition, a, 3))


@pytest.mark.parametrize("value", [torch.ones(2, dtype=torch.complex64), 1j], ids=["tensor", "number"])
def test_complex_inputs_are_refused_by_name(value):
    with pytest.raises(RuntimeError, match=r"plus: 'b' .*complex"):
        add(torch.ones(2), value)


def test_constants_defaults_and_keywords():
    @ferrule.pointwise
    @triton.jit
    def step(x, slope=0.5, MODE: tl.constexpr = "leak"):
        if MODE == "leak":
            x = tl.where(x < 0, x * slope, x)
        return x

    x = torch.tensor([-2.0, 2.0])
    for _ in range(2):
        assert step(x).tolist() == [-1, 2]
        assert step(slope=0.25, x=x).tolist() == [-0.5, 2]
        assert step(x, MODE=None).tolist() == step(x, 0, "off").tolist() == [-2, 2]


def test_the_bare_decorator_keeps_a_mask_a_mask(warnings_logged):
    @ferrule.pointwise
    @triton.jit
    def unless(mask, x):
        return tl.where(~mask, x + 1, 0)

    for x in (torch.tensor([1, 2]), torch.tensor([1.0, 2.0])):
        assert_same(unless(torch.tensor([True, False]), x), torch.tensor([0, 3], dtype=x.dtype))
    assert not warnings_logged()


def test_floats_are_truncated_only_when_asked():
    @triton.jit
    def ratio(a, b):
        return a / b

    x = torch.tensor([1, 7])
    with pytest.raises(ferrule.FerruleError, match="INT_TO_FLOAT"):
        ferrule.pointwise(ratio)(x, 2)
    assert ferrule.pointwise(ratio, promotion_methods=[(0, 1, "DEFAULT")])(x, 2).tolist() == [0, 3]
