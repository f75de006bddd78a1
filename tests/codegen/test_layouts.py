"""Any layout gives eager's values, dtype and strides, by either walk."""

import itertools
import random

import pytest
import torch

import ferrule
from ferrule.codegen import planner, tiles
from ferrule.codegen.schema import Limits
from ferrule.codegen.traversal import divisor, traverse
from ferrule.op.layout import Layout, View, normalize, output_strides
from tests.ops.selection import some

from .layouts import assert_same, broadcastable, compare_with_eager, random_shape, random_tensor
from .operators import add, plus, where


@pytest.mark.parametrize("batch", some(range(6), 3, "layouts"))
def test_random_calls_equal_eager(batch):
    for seed in range(40 * batch, 40 * batch + 40):
        compare_with_eager(seed, "cpu", most_elements=5000)


def test_output_strides_equal_eager():
    for seed in range(3000):
        chance = random.Random(seed)
        shape = random_shape(chance, 200, sizes=[1, 1, 2, 3, 4])
        inputs = [random_tensor(chance, broadcastable(chance, shape), torch.float32) for _ in range(3)]
        if len(shape) == 4 and chance.random() < 0.5:
            inputs = [torch.ones(shape).to(memory_format=torch.channels_last) for _ in range(2)] + inputs[: seed % 2]
        expected = torch.mul(*inputs) if len(inputs) == 2 else torch.addcmul(*inputs)
        views = [View(tuple(each.shape), each.stride()) for each in inputs]
        assert output_strides(tuple(expected.shape), views) == expected.stride(), views


def test_channels_last_plus_a_bias():
    x, bias = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(3, 1, 1)
    assert add(x, bias).stride() == (60, 1, 15, 3)
    assert_same(add(x, bias), x + bias)


def test_a_rank_past_any_template():
    a, b = torch.randn([2] * 12), torch.randn([2] * 12).permute(*reversed(range(12)))
    condition = torch.rand([2, 1] * 6) > 0.5
    assert_same(where(condition, a, b), torch.where(condition, a, b))


def test_axes_are_dropped_ordered_and_merged():
    images, bias = (60, 1, 15, 3), (0, 1, 0, 0)
    assert normalize((2, 3, 4, 5), [bias, images], leader=1) == Layout((3, 40), ((1, 0), (1, 3)))
    assert normalize((4, 1, 6), [(6, 99, 1), (-6, 7, -1)], leader=0) == Layout((24,), ((1,), (-1,)))


@pytest.mark.parametrize("bits", [32, 64])
def test_division_by_multiplying(bits):
    chance, limit = random.Random(bits), 2 ** (bits - 1)
    for size in [
        1,
        2,
        3,
        7,
        limit - 1,
        limit // 2 + 1,
        *(chance.randrange(1, 2 ** chance.randint(1, bits - 1)) for _ in range(300)),
    ]:
        multiplier, shift = divisor(size, bits)
        assert multiplier < 2**bits
        last = (limit - 1) // size * size
        for number in (0, size - 1, size, last - 1, last, limit - 1, chance.randrange(limit)):
            assert ((number * multiplier >> bits) + number) >> shift == number // size


def walk(sizes, *strides, limit=2**31 - 1):
    return traverse(Layout(sizes, strides), 2, Limits(), limit)


def test_only_crossing_layouts_are_tiled():
    assert not walk((4096, 4096), (1, 0), (1, 4096)).form.tiled
    assert not walk((4096, 4096), (0, 1), (1, 4096)).form.tiled
    assert walk((4096, 4096), (4096, 1), (1, 4096)).tiles[0].sides == (64, 64)
    assert walk((2**20, 3), (3, 1), (1, 2**20)).tiles[0].sides == (1024, 4)
    assert not walk((4, 4, 2**20), (4, 1, 16), (1, 4, 16)).form.tiled


def test_index_width_follows_the_largest_offset():
    assert walk((512, 4194305), (1, 0), (1, 512)).form.index_bits == 64
    assert walk((2, 2), (1, 2**31), (1, 2)).form.index_bits == 64
    assert walk((2, 2), (1, -(2**31)), (1, 2)).form.index_bits == 64
    assert walk((2**31 - 1,), (1,), (1,)).form.index_bits == 64  # the last tile runs past it
    assert walk((2, 2), (1, 2**31 - 2), (1, 2)).form.index_bits == 32


@pytest.mark.parametrize("shape", [(3, 40), (40, 3)])
def test_a_small_view_whose_offsets_pass_2_to_the_31(shape):
    memory = torch.empty(2**31 + 2**20, dtype=torch.uint8)  # only the pages that are touched exist
    strides = [2**30 + 16 if size == 3 else 1 for size in shape]
    x, out = memory.as_strided(shape, strides), memory.as_strided(shape, strides, 64)
    x.copy_(torch.arange(120).view(shape))
    for y in (torch.full(shape, 5, dtype=torch.uint8), torch.tensor(5, dtype=torch.uint8).expand(shape)):
        assert_same(add(x, y, out=out.zero_()), x + 5)
        assert_same(add(y, x), x + 5)


CONFIGS = [
    {"max_tile_size": 1},
    {"max_tile_size": 100, "max_num_warps": 3},
    {"max_grid_size": 2, "max_tile_size": 64},
    {"max_grid_size": 1, "prefer_flat": True, "max_tile_size": 16},
]


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_config_changes_no_result(config):
    operator = ferrule.pointwise(plus, config=config)
    a = torch.randn(2, 8, 5) if config["max_tile_size"] == 1 else torch.randn(3, 16, 24)
    for b in (a + 1, a[0, 0], a.transpose(1, 2).contiguous().transpose(1, 2), a[:, :, :1]):
        assert_same(operator(a, b), a + b)
        assert_same(operator(a[:, 1:, 1:], b[..., :1].mean()), a[:, 1:, 1:] + b[..., :1].mean())


def test_past_the_devices_grid_limit_programs_loop(monkeypatch):
    monkeypatch.setattr(planner, "MAX_PROGRAMS", 3)
    operator, a = ferrule.pointwise(plus), torch.randn(130, 130)
    for b in (a, a.t()):
        assert "LOOPS=True" in operator.source(a, b)
        assert_same(operator(a, b), a + b)


def test_narrow_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_FEW_TILES", 0)
    operator = ferrule.pointwise(plus)
    for rows, columns in itertools.product([3, 24, 200], repeat=2):
        a, b = torch.randn(2, rows, columns), torch.randn(2, columns, rows).mT
        assert_same(operator(a, b), a + b)
