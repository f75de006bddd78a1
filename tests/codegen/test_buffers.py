import random

import pytest
import torch

import ferrule
from ferrule import StridedBuffer

from .layouts import assert_same, random_shape, random_tensor
from .operators import add, copy, plus


def flipped(x, axes):
    strides = [-stride if axis in axes else stride for axis, stride in enumerate(x.stride())]
    return StridedBuffer(x, strides=strides, offset=sum((x.shape[axis] - 1) * x.stride(axis) for axis in axes))


def test_flip_is_a_copy():
    for seed in range(40):
        chance = random.Random(seed)
        x = random_tensor(chance, random_shape(chance, 3000), torch.float32)
        axes = [axis for axis in range(x.ndim) if chance.random() < 0.5]
        assert_same(copy(flipped(x, axes)), x.flip(axes))
        out = torch.empty(x.shape)
        target = flipped(out, axes)
        assert copy.instantiate(x.ndim)(x, out0=target) is target
        assert_same(out, x.flip(axes))
        assert out._version == 1


def test_another_dtype_shape_and_offset():
    x = torch.arange(12.0)
    assert_same(copy(StridedBuffer(x, dtype=torch.int32)), x.view(torch.int32))
    halves = StridedBuffer(x[2:], (3, 2), (4, 1), torch.bfloat16, offset=-1)
    assert_same(copy(halves), x.view(torch.bfloat16).as_strided((3, 2), (4, 1), 3))
    codes = torch.arange(8, dtype=torch.uint8)
    backwards = StridedBuffer(codes, strides=[-1], dtype=torch.float8_e5m2, offset=7)
    assert_same(copy(backwards, out=torch.empty(8)), codes.flip(0).view(torch.float8_e5m2).float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": 1}, "reaches bytes 4 to 36 of a storage that has 32"),
        ({"strides": (-1,), "offset": 6}, "reaches bytes -4 to 28"),
        ({"dtype": torch.float64}, "reaches bytes 0 to 64"),
        ({"shape": (2, 4)}, "one stride for each size"),
        ({"shape": (-1,)}, "no negative size"),
        ({"shape": (2.0,)}, "shape must be whole numbers"),
        ({"dtype": "float32"}, "dtype must be a torch.dtype"),
    ],
)
def test_what_leaves_the_storage_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        StridedBuffer(torch.zeros(8), **options)


def test_a_misaligned_element_is_refused():
    with pytest.raises(ValueError, match="starts at byte 1 of its storage, which is no multiple of 4"):
        StridedBuffer(torch.zeros(16, dtype=torch.uint8)[1:], (2,), dtype=torch.float32)


def test_bounds_and_overlap_are_checked_at_each_call():
    x = torch.arange(8.0)
    backwards = flipped(x, [0])
    for _ in range(2):
        assert_same(copy(backwards, out=torch.empty(8)), x.flip(0))
    with pytest.raises(RuntimeError, match="single memory location"):
        copy(backwards, out=x)
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        add(torch.ones(2, 8), 1, out=backwards)
    x.untyped_storage().resize_(16)
    with pytest.raises(RuntimeError, match="storage that has 16"):
        copy(backwards)


def test_tiles_are_tuned_in_the_background():
    operator, x = ferrule.pointwise(plus), torch.arange(8.0)
    with ferrule.settings(mode="background", tune_generated=True):
        for _ in range(8):
            assert_same(operator(flipped(x, [0]), 1), x.flip(0) + 1)
