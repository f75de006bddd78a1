"""What is refused at decoration, and at a call."""

import copy
import pickle

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule import compat
from tests.launch.helpers import define

from .layouts import assert_same
from .operators import add, plus, sum_and_product


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_inputs": 3}, "num_inputs is 3, but the function takes 2"),
        ({"is_tensor": [True]}, "is_tensor must be a list with one entry for each of the 2 inputs"),
        ({"is_tensor": [True, "no"]}, "is_tensor must be True or False for 'b'"),
        ({"dtypes": [None, torch.float32]}, "dtypes must be bool, int, float or None for 'b'"),
        ({"is_tensor": [True, True], "dtypes": [None, int]}, "is_tensor makes 'b' a tensor, but dtypes"),
        ({"num_outputs": 0}, "num_outputs must be a whole number"),
        ({"num_outputs": 2}, "2 by num_outputs, but 1 by a return statement"),
        ({"num_outputs": 1, "promotion_methods": [(0, "DEFAULT")] * 2}, "1 by num_outputs, but 2 by promotion_methods"),
        ({"promotion_methods": (0, 1, "DEFAULT")}, "must look like"),
        ({"promotion_methods": [(0, 2, "DEFAULT")]}, "names the input 2, but they run from 0 to 1"),
        ({"promotion_methods": [(0, "INT2FLOAT")]}, "Did you mean 'INT_TO_FLOAT'"),
        ({"config": {"max_tile": 8}}, "Did you mean 'max_tile_size'"),
        ({"config": {"max_grid_size": 0}}, "max_grid_size must be a whole number of at least 1"),
        ({"config": 512}, "config must be a dict"),
        ({"backward": 1}, "backward must be a jit function or a function of tensors"),
        ({"backward": plus}, r"must take 1 gradient\(s\) and then the 2 input\(s\)"),
    ],
)
def test_an_inconsistent_schema_fails_at_decoration(options, message):
    with pytest.raises(ValueError, match=f"plus: .*{message}"):
        ferrule.pointwise(**options)(plus)


def test_what_cannot_be_decorated():
    def nothing(x):
        tl.static_print(x)

    with pytest.raises(ValueError, match=r"directly above @triton\.jit, but was given the plain function nothing"):
        ferrule.pointwise(nothing)
    with pytest.raises(ValueError, match="returns nothing"):
        ferrule.pointwise(triton.jit(nothing))


def test_a_function_that_mixes_elements_is_refused():
    @triton.jit
    def peak(x):
        return x.max(0)

    for source in ("def f(a, b):\n    return tl.max(a, b)\n", "def f(a):\n    return a - peak(a)\n"):
        with pytest.raises(ValueError, match=r"f: `(tl|x)\.max\(.*\)` is not elementwise"):
            ferrule.pointwise(triton.jit(define(source, {"peak": peak})["f"]))


def test_more_results_than_declared():
    @triton.jit
    def pair(x):
        return x, x

    @ferrule.pointwise
    @triton.jit
    def through_a_call(x):
        return pair(x)

    with pytest.raises(ferrule.FerruleError, match="num_outputs is 1"):
        through_a_call(torch.ones(1))


def freed():
    x = torch.ones(3)
    x.untyped_storage().resize_(0)
    return x


CALLS = {
    "shapes": (
        lambda x: add(x, torch.ones(2, 4)),
        r"the shape \(2, 4\) of 'b' does not broadcast with the shape \(3,\) of 'a'",
    ),
    "devices": (lambda x: add(x, x.to("meta")), "'b' is on meta, but 'a' is on cpu"),
    "a list": (lambda x: add(x, [1, 2, 3]), "'b' must be a tensor or a number, not list"),
    "None": (lambda x: add(None, x), "'a' must be a tensor or a number, not NoneType"),
    "sparse": (lambda x: add(x, x.to_sparse()), "'b' is torch.sparse_coo"),
    "freed": (lambda x: add(x, freed()), "'b' has elements but no memory"),
    "too few": (lambda x: add(x), "missing the input 'b'"),
    "too many": (lambda x: add(x, x, x), "Pass outputs by keyword"),
    "twice": (lambda x: add(x, x, a=x), "'a' both by position and by keyword"),
    "unknown": (lambda x: add(x, x, out1=x), "no argument 'out1'"),
    "both spellings": (lambda x: add(x, x, out=x, out0=x), "both out= and out0="),
    "too few outputs": (lambda x: sum_and_product(x, x, out=x), r"2 output\(s\), but out= gives 1"),
    "a number as output": (lambda x: add(x, x, out=1), "'out0' must be a tensor, not int"),
    "a number for a tensor": (lambda x: ferrule.pointwise(plus, is_tensor=[True, True])(x, 1), "'b' must be a tensor,"),
    "a tensor for a number": (lambda x: ferrule.pointwise(plus, is_tensor=[True, False])(x, x), "'b' must be a number"),
}


@pytest.mark.parametrize("case", CALLS)
def test_a_bad_call_names_the_operand(case):
    call, message = CALLS[case]
    x = torch.ones(3)
    add(x, x)
    with pytest.raises(ferrule.FerruleError, match=message):
        call(x)


def test_an_operator_is_copied_and_pickled_like_a_function():
    assert copy.deepcopy(sum_and_product) is pickle.loads(pickle.dumps(sum_and_product)) is sum_and_product
    assert sum_and_product.__name__ == "sum_and_product"


def test_source_shows_the_entry_point_the_function_and_the_walk():
    a = torch.empty(512, 512, device="meta")
    text = add.source(a, a.t())
    assert all(part in text for part in ("def plus_tiled(", "return a + b", "def walk_tiled(", "WIDTH=64"))
    assert "def walk_flat(" not in text
    compile(text, "listing", "exec")


def test_flaggems_spelling():
    config = compat.CodeGenConfig(256, (65536, 65536, 65536), 2, True, prefer_1d_tile=True)

    @compat.pointwise_dynamic(is_tensor=[True, True, False], promotion_methods=[(0, 1, "DEFAULT")], config=config)
    @triton.jit
    def add_scaled(x, y, alpha):
        return x + y * alpha

    a, b = torch.randn(2, 70, 70)
    assert_same(add_scaled(a, b.t(), 3), torch.add(a, b.t(), alpha=3))
    assert "TILE=256 and num_warps=2" in add_scaled.source(a, b.t(), 3)
    assert_same(compat.pointwise_dynamic(f=plus)(a, b), a + b)
