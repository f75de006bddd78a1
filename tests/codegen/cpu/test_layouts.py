"""The generators' property tests on Halide, and the layouts that its tiles and passes make special."""

import ctypes
import itertools
import math
import mmap

import pytest
import torch
import triton

import ferrule
from ferrule.codegen.cpu import execution, passes, tile_pass
from tests.codegen import test_layouts
from tests.codegen.layouts import assert_same, compare_with_eager
from tests.codegen.operators import add, copy, eager_swiglu, plus, sum_and_product, swiglu
from tests.codegen.rows import operators as rows
from tests.codegen.rows import test_values
from tests.codegen.rows.operators import close, moments, normed, peak, recurrence, running_total, total
from tests.ops.selection import WHOLE, some


@pytest.fixture
def short_passes(monkeypatch):
    """So that small tensors take vectors, several tiles, threads and several passes."""
    monkeypatch.setattr(tile_pass, "SMALL", 0)
    monkeypatch.setattr(tile_pass, "GRAIN", 64)
    monkeypatch.setattr(tile_pass.Style.__new__, "__defaults__", (4, 700, True, ""))
    for name, value in {"LONGEST_ALONG": 100, "LONGEST_ACROSS": 12, "OUTER_ROWS": 24, "CROSSING": 20}.items():
        monkeypatch.setattr(passes, name, value)


@pytest.mark.parametrize("seed", some(range(300), 10, "cpu pointwise"))
def test_random_calls_equal_eager(short_passes, seed):
    compare_with_eager(seed, "cpu", most_elements=20_000)


@pytest.mark.parametrize("seed", some(range(60), 1, "cpu rows"))
def test_random_reductions_and_scans_equal_eager(short_passes, seed):
    rows.check_random_layout(seed, "cpu", 20_000, sizes=(2, 3, 8, 17, 40, 130, 300))


@pytest.fixture
def fenced():
    """A function that gives two random matrices, against memory that faults before the one and after the other."""
    page, pages = mmap.PAGESIZE, 32
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 2) * page), dtype=torch.float32)
    for at in (0, pages + 1):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + at * page), page, 0)
    inside = memory[page // 4 : -page // 4].normal_()
    return lambda *shape: (inside[: math.prod(shape)].view(shape), inside[-math.prod(shape) :].view(shape))


def test_every_size_around_a_vector_and_a_block_stays_within_its_tensor(short_passes, fenced):
    for height, width in itertools.product([1, 7, 8, 9, 16, 31, 32, 33, 41, 71], repeat=2):
        for a, b in zip(fenced(height, width), fenced(width, height), strict=True):
            frame = torch.full((height + 2, width + 2), math.nan)
            assert torch.equal(add(a, b.t(), out=frame[1:-1, 1:-1]), a + b.t())
            assert frame.isnan().sum() == frame.numel() - a.numel()
            for dim in (0, 1):
                close(total(a, dim), a.double().sum(dim))
                if WHOLE:
                    close(running_total(a, dim), a.double().cumsum(dim))
                    close(normed(a, dim=dim)[0], a.double() * (a.double().square().mean(dim, True) + 1e-5).rsqrt())


def test_every_length_of_a_row_counts_each_element_once():
    for length in [*range(1, 140), 255, 256, 257, 16383, 16384, 16384 + 33, 65536, 65537, 65536 + 31, 200_001]:
        x = torch.randint(-99, 99, (17, length))
        assert torch.equal(total(x, 1), x.sum(1)), length


def test_a_map_that_reads_nothing_still_runs_for_each_element():
    @triton.jit
    def one(x):
        return 1

    count = ferrule.reduction(rows.add, identity=0, map=one)
    assert count(torch.ones(2, 5), 1).tolist() == [5] * 2 and count(torch.ones(2, 500), 1).tolist() == [500] * 2


def test_a_state_of_several_parts_along_and_across_rows():
    x = torch.randn(300, 70) + 100
    for dim in (0, 1):
        for found, expected in zip(moments(x, dim=dim), torch.var_mean(x.double(), dim), strict=True):
            close(found, expected)
    ties = torch.randint(5, (3, 50, 40)).float().transpose(1, 2)
    assert torch.equal(peak(ties, (1, 2))[1], ties.flatten(1).argmax(1))


def test_long_sums_keep_their_precision():
    x = torch.full((1,), 0.1).expand(2**25)
    assert total(x).item() == pytest.approx(x[0].item() * 2**25, rel=2e-5)
    assert running_total(x[: 2**20], 0)[-1].item() == pytest.approx(x[0].item() * 2**20, rel=1e-4)


@pytest.mark.parametrize(("dim", "reverse"), [(1, True), (0, False)])
def test_a_scan_keeps_its_order_over_many_blocks(dim, reverse):
    b = torch.randint(-99, 99, (20, 2500)).movedim(1, dim).contiguous()
    assert rows.satisfies_recurrence(recurrence(b | 1, b, dim, reverse), b | 1, b, dim, reverse)


def test_a_rows_bits_do_not_depend_on_the_batch():
    x = torch.randn(20, 1000)
    with ferrule.settings(batch_invariant=True):
        for length in (1000, 100, 9):
            part = x[:, :length]
            found = total(part[1].clone(), 0), total(part, 1)[1], total(part.t().contiguous(), 0)[1]
            assert found[0] == found[1] == found[2]
        if WHOLE:
            rows.check_invariance("cpu", length=70_000, batch=17)
        assert "several dimensions" in total.explain(x).refusals["halide"]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1, 1)])
def test_tensors_with_one_element_or_none(shape):
    test_values.test_tensors_with_one_element_or_none(shape, keepdim=False)
    assert_same(add(torch.ones(shape), torch.tensor(2.0)), torch.full(shape, 3.0))


def test_offsets_past_2_to_the_31():
    test_layouts.test_a_small_view_whose_offsets_pass_2_to_the_31((3, 40))
    x = torch.empty(2**32 + 2**20, dtype=torch.uint8).as_strided((3, 40), (2**31 + 16, 1))  # few pages are touched
    x.copy_(torch.arange(120).view(3, 40))
    assert torch.equal(total(x, 0), x.sum(0)) and torch.equal(total(x, 1), x.sum(1))


@pytest.mark.skipif(not WHOLE, reason="takes seconds")
def test_more_than_2_to_the_31_elements():
    x = torch.ones(1, dtype=torch.uint8).expand(2**31 + 5)
    assert total(x).item() == len(x)
    last = torch.zeros(2**15 + 1, 1)
    last[-1] = 1
    assert peak(last.expand(-1, 2**16))[1].item() == 2**31


def test_overlapping_reversed_negated_and_fp8_inputs():
    x = torch.arange(400.0)
    windows = x.unfold(0, 40, 3)
    assert torch.equal(add(windows, windows), windows * 2)
    assert torch.equal(copy(ferrule.StridedBuffer(x, strides=[-1], offset=399)), x.flip(0))
    test_values.test_fp8_negated_views_and_buffers()


@ferrule.pointwise
@triton.jit
def rotated(a, b, c):
    return b + 1, c * 2, a - b


def test_outputs_may_be_inputs_and_are_written_where_they_lie():
    a, b, c = torch.randn(3, 1003).unbind()
    expected, addresses = rotated(a, b, c), [each.data_ptr() for each in (a, b, c)]
    found = rotated(a, b, c, out=(a, b, c))
    assert all(map(torch.equal, found, expected)) and [each.data_ptr() for each in found] == addresses
    expected = a + b, a * b
    assert all(map(torch.equal, sum_and_product(a, b, out1=a), expected))
    expected, c = c * 2, c.clone()
    assert torch.equal(add(c, c, out=c[:0]), expected)  # it grows over the input


def test_the_kernel_is_given_the_tensors_own_memory(monkeypatch):
    a, b = torch.randn(64, 300).bfloat16(), torch.randn(300, 128).bfloat16()[:, ::2].t()
    out, seen = torch.empty_like(a), []
    words = ctypes.POINTER(ctypes.c_uint64)
    kernel = ctypes.CFUNCTYPE(ctypes.c_int, words, words)(lambda walk, words: seen.append(words[:3]) or 0)
    monkeypatch.setattr(execution.CpuLaunch, "_prepare", lambda *_: (ctypes.cast(kernel, ctypes.c_void_p).value, ()))
    ferrule.pointwise(plus)(a, b, out=out)
    assert seen == [[a.data_ptr(), b.data_ptr(), out.data_ptr()]]


def test_rows_may_be_overwritten_by_what_follows_from_them():
    x = torch.randn(5, 300)
    y, z = x.clone(), x.clone()
    close(normed(y, dim=1, out0=y)[0], torch.nn.functional.rms_norm(x.double(), [300], eps=1e-5))
    close(running_total(z, 1, out=z), x.double().cumsum(1))


def test_gradients_and_torch_compile():
    a, b = torch.randn(20, 30, requires_grad=True), torch.randn(30, requires_grad=True)
    expected = torch.autograd.grad(eager_swiglu(a, b).sum(), (a, b))
    for function in (swiglu, torch.compile(lambda a, b: swiglu(a, b), fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(function(a, b).sum(), (a, b)), expected)
