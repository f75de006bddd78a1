"""Short rows, scans, persistent rows and pads move in vectors at any alignment. The interpreter checks the bounds."""

import math

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule import ops
from ferrule.codegen.indexed import padded_rows
from ferrule.codegen.rows import planner, tiling
from ferrule.codegen.rows.stages import row_map_of
from ferrule.codegen.rows.within_blocks import chunks_max, chunks_sum
from ferrule.ops import padding
from tests.families import empty
from tests.fusion.scenarios import as_on_a_gpu
from tests.launch.helpers import python_calls
from tests.ops import vectors
from tests.ops.selection import WHOLE, some
from tests.targets import collecting

from . import unaligned
from .operators import normed, running_total, total
from .test_kernels import accesses

BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(tiling, "LARGE", 1)
    monkeypatch.setattr(padded_rows, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(tiling, "SMALL_ROWS", 0)
    with ferrule.settings(verify=True):  # drops the plans that other tests left, and later these
        yield


SHORT = [(7, BF16), (12, BF16), (31, BF16), (49, BF16), (62, BF16), (3, FP32), (13, FP32), (127, FP32)]


@pytest.mark.parametrize(("length", "dtype"), some(SHORT, 1, "short rows"))
def test_short_rows(all_large, length, dtype):
    unaligned.check_operators("cpu", 11, length, dtype)
    unaligned.check_rows("cpu", 11, length, dtype, gap=2, offset=length % 3)


@triton.jit
def _one_peak(x):
    return x, 1


@row_map_of(_one_peak)
@triton.jit
def _peaks_of_rows(chunks, masks, count):
    peak = chunks_max([tl.max(x, 2) for x in chunks], masks)
    return peak, chunks_sum([tl.sum((x == peak[:, :, None]).to(tl.int32), 2) for x in chunks], masks)


@ferrule.reduction(identity=(-math.inf, 0), map=_one_peak)
@triton.jit
def peak_and_ties(a, m, b, n):
    return tl.maximum(a, b), tl.where(a >= b, m, 0) + tl.where(b >= a, n, 0)


@pytest.mark.parametrize("length", [13, 280, 1029])
def test_a_row_map_sees_each_element_once(all_large, length):
    x = -torch.randint(1, 9, (5, length)).bfloat16()
    assert "= row_map(" in peak_and_ties.source(x, 1)
    peak, ties = peak_and_ties(x, 1)
    assert torch.equal(peak, x.amax(1)) and torch.equal(ties, (x == peak[:, None]).sum(1).bfloat16())


@pytest.mark.parametrize(("length", "dtype"), [(280, BF16), (259, FP32), (70, torch.float64)])
def test_huge_rows(all_large, length, dtype):
    unaligned.check_huge_rows("cpu", 6, length, dtype)


@pytest.mark.parametrize("length", [1024, 1157])
def test_weights_are_loaded_after_a_long_row_is_reduced(all_large, length):
    x, weight = torch.randn(3, length), torch.randn(length)
    assert "again = fetch" in normed.source(x, 0.5, weight, 1)
    torch.testing.assert_close(normed(x, 0.5, weight, 1)[0], torch.rms_norm(x, (length,), weight, 0.5))


@pytest.mark.parametrize(("length", "dtype"), [(49, BF16), (259, FP32)])
def test_nans_and_infinities_in_whole_rows(all_large, length, dtype):
    vectors.check_folds(length, dtype, "cpu")


LONG = [(5, 127, "looped"), (4, 257, "looped"), (1, 639, "split"), (2, 511, "split")]


@pytest.mark.parametrize(("rows", "length", "walk"), some(LONG, 1, "long scans"))
def test_long_scans(tiny_tiles, all_large, rows, length, walk):
    dtype = BF16 if length == 127 else FP32  # wider elements would rather keep their one block
    source = running_total.source(torch.empty(rows, length, dtype=dtype), 1)
    assert f"def running_total_{walk}(" in source and "head = head_of(" in source
    if WHOLE:
        unaligned.check_rows("cpu", rows, length, dtype)
    unaligned.check_scans(torch.randn(rows, length, dtype=dtype), 1, reverse=rows > 3)


MIXED = [(1, 45, FP32), (19, 22, BF16), (35, 13, FP32), (11, 71, BF16), (9, 127, BF16), (3, 577, FP32), (2, 1501, BF16)]


@pytest.mark.parametrize(("rows", "length", "dtype"), some(MIXED, 1, "mixed"))
def test_persistent_rows(all_large, monkeypatch, rows, length, dtype):
    monkeypatch.setattr(tiling, "TILE", 128)
    monkeypatch.setattr(planner, "processors_of", lambda device: 1)
    unaligned.check_persistent("cpu", rows, length, dtype)


MATRICES = [(131, 3, BF16), (72, 21, BF16), (45, 150, BF16), (203, 13, FP32), (1101, 5, FP32), (33, 67, torch.float64)]


@pytest.mark.parametrize(("length", "columns", "dtype"), some(MATRICES, 1, "matrices"))
def test_down_columns(all_large, monkeypatch, length, columns, dtype):
    monkeypatch.setattr(tiling, "FEWEST_JOINED", 4)
    monkeypatch.setattr(tiling, "SMALL_LENGTH", 8)
    monkeypatch.setattr(planner, "processors_of", lambda device: 2)
    assert "partial_row(fetch" in total.source(torch.empty(length, columns, dtype=dtype), 0)
    unaligned.check_columns("cpu", length, columns, dtype)


def test_one_plan_serves_columns_of_many_sizes(all_large, monkeypatch):
    monkeypatch.setattr(tiling, "FEWEST_JOINED", 4)
    monkeypatch.setattr(tiling, "SMALL_LENGTH", 8)
    planned = []
    for length, columns in [(41, 19), (42, 21), (43, 23), (44, 25), (47, 27)]:
        x = torch.randint(-9, 9, (length, columns), generator=torch.Generator().manual_seed(length)).float()
        with python_calls() as calls:
            found = total(x, 0)
        assert torch.equal(found, x.sum(0))
        planned.append(planner.RowPlanner._joined.__code__ in calls)
    assert planned[0] and not planned[-1]


IMAGES = [
    ((2, 16, 7, 7), BF16),
    ((1, 64, 9), BF16),
    ((2, 6, 14, 14), BF16),
    ((1, 10, 3, 11), FP32),
    ((1, 4, 9001), FP32),
]


@pytest.mark.parametrize(("shape", "dtype"), some(IMAGES, 1, "groups"))
def test_groups_of_channels(all_large, shape, dtype):
    with collecting("sm_90") as launches:
        ops.group_norm(empty(*shape, dtype=dtype), 2, empty(shape[1], dtype=dtype))
    assert "peel(" in launches[0].kernel.src
    unaligned.check_group_norm("cpu", shape, 2, dtype)


FUSED = [(name, length) for name in unaligned.FUSED for length in (37, 127, 577, 639, 1023, 8191)]


@pytest.mark.parametrize(("name", "length"), some(FUSED, 1, "fused rows"))
def test_fused_rows(all_large, name, length):
    with as_on_a_gpu():
        unaligned.check_fused("cpu", name, 3, length)


@pytest.mark.parametrize("seed", some(range(80), 8, "pads"))
def test_pads(all_large, seed):
    unaligned.check_pad("cpu", seed, 2)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_large_pads_backward_adds_only_its_borders(all_large, monkeypatch, mode):
    monkeypatch.setattr(padding, "FEWEST_TO_FOLD", 1)
    unaligned.check_pad_backward("cpu", mode, (2, 3, 5), (4, 1, 0, 2))
    y = ops.pad(torch.ones(2, 3, 5, requires_grad=True), (4, 1, 0, 2), mode)
    with collecting("sm_90") as launches:
        y.backward(torch.ones_like(y))
    assert [each.named("count") for each in launches] == [2 * 3 * 5, 2 * 5 * 4, 2 * 5 * 1, 2 * 2 * 5]


def _norm_backward(length):
    x = empty(32768, length)
    ops._fused_rms_norm_backward(x, x, [length], empty(32768, 1, dtype=FP32), empty(length), [True, True])


CALLS = {
    "short sum": lambda: ops.sum(empty(1 << 16, 49), 1),
    "short softmax": lambda: ops.softmax(empty(1 << 18, 7), 1),
    "whole scan": lambda: ops.cumsum(empty(4096, 577), 1),
    "looped scan": lambda: ops.cumsum(empty(2048, 1023), 1),
    "split scan": lambda: ops.cumsum(empty(3, 1_000_001), 1),
    "mixed order": lambda: _norm_backward(49),
    "fused": lambda: ferrule.fuse(lambda x: (x * 2).softmax(-1))(empty(4096, 577)),
    "long fused": lambda: ferrule.fuse(lambda x: (x * 2).softmax(-1))(empty(256, 8191)),
    "columns": lambda: ops.argmax(empty(4099, 577), 0),
    "groups": lambda: ops.group_norm(empty(128, 512, 7, 7), 32, empty(512), empty(512)),
    "constant pad": lambda: ops.pad(empty(64, 50_257), (0, 47)),
    "reflect pad": lambda: ops.pad(empty(32, 256, 256), (3, 3, 3, 3), "reflect"),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", some(CALLS, 3, "unaligned binaries"))
def test_they_compile_to_whole_vectors(name):
    with as_on_a_gpu(), collecting("sm_90") as launches:
        CALLS[name]()
    binary = launches[0].compile("sm_90")
    ptx = binary.asm["ptx"]
    assert accesses(ptx, "ld")[0] or "cp.async.cg" in ptx
    assert accesses(ptx, "st")[0] or name in ("short sum", "columns")
    assert binary.metadata.shared <= 256 or name in ("mixed order", "columns")  # no row changes its layout
