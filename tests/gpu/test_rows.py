"""Generated reductions and scans on a real GPU, with the tiles that it really gets."""

import time

import pytest
import torch
import triton

import ferrule
from ferrule.codegen.reduction import OverRows
from tests.codegen import combos
from tests.codegen.rows import persistent, unaligned
from tests.codegen.rows.operators import (
    add,
    check_invariance,
    check_random_layout,
    check_reductions,
    check_scans,
    close,
    normed,
    peak,
    running_total,
    total,
)
from tests.launch.helpers import library_calls, python_calls
from tests.ops import vectors

pytestmark = pytest.mark.gpu


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


@pytest.mark.parametrize(
    ("shape", "dims", "dtype"),
    [
        ((7, 33), (1,), torch.float32),
        ((3001, 24), (1,), torch.float16),
        ((300, 4096), (1,), torch.bfloat16),
        *[((8193, length), (1,), torch.bfloat16) for length in (131, 577, 768, 1025)],
        ((301, 5121), (1,), torch.float32),
        ((2100, 40_001), (1,), torch.float32),
        ((300, 151_936), (1,), torch.bfloat16),
        ((140, 300_001), (1,), torch.bfloat16),
        ((3, 1_000_008), (1,), torch.bfloat16),
        ((5, 300_001), (1,), torch.bfloat16),
        ((6, 5000), (0,), torch.float32),
        ((100, 150_000), (0,), torch.bfloat16),
        ((200_003, 16), (0,), torch.float64),
        ((40, 64, 56, 56), (0, 2, 3), torch.float16),
        ((40, 24, 49, 49), (0, 2, 3), torch.bfloat16),
    ],
)
def test_each_walk_of_a_reduction(shape, dims, dtype):
    check_reductions(normal(*shape, dtype=dtype), dims)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        ((7, 33), 1, torch.float32),
        ((300, 2000), 1, torch.bfloat16),
        ((200, 20_001), 1, torch.float32),
        ((700, 8000), 0, torch.float32),
        ((2, 1_200_004), 1, torch.float32),
        ((1_100_001,), 0, torch.float64),
        ((70_000, 24), 0, torch.float32),
    ],
)
def test_each_walk_of_a_scan(shape, dim, dtype, reverse):
    check_scans(normal(*shape, dtype=dtype), dim, reverse)


@pytest.mark.parametrize("seed", range(100, 116))
def test_random_layouts(seed):
    check_random_layout(seed, "cuda", 2_000_000, sizes=(2, 3, 8, 17, 64, 96, 1001, 4096))


@pytest.mark.parametrize(("length", "batch"), [(100, 64), (4096, 64), (150_001, 40)])
def test_a_rows_bits_do_not_depend_on_the_batch(length, batch):
    check_invariance("cuda", length, batch)


def test_a_split_scan_of_booleans():
    @ferrule.scan(identity=False)
    @triton.jit
    def parity(a, b):
        return a ^ b

    x = normal(3_000_001) > 0
    assert torch.equal(parity(x, 0), x.cumsum(0) % 2 == 1)


def test_split_results_repeat_across_streams_and_graph_replays():
    x = normal(2**24)

    def run():
        return total(x), running_total(x, 0), normed(x)[0]

    expected, found = run(), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(4)] * 3:
        with torch.cuda.stream(stream):
            found.append(run())
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found.append(run())
    for _ in range(2):  # what the first replay leaves in the scratch must not reach the second
        x.neg_()
        graph.replay()
    assert all(torch.equal(*pair) for results in found for pair in zip(results, expected, strict=True))


def test_rows_past_2_to_the_31_elements():
    x = torch.ones(2**31 + 24, device="cuda", dtype=torch.int8)
    x[-3] = 5
    assert total(x).item() == 2**31 + 28
    assert [each.item() for each in peak(x)] == [5, 2**31 + 21]
    assert total(x.view(-1, 8), 1)[-2:].tolist() == [8, 12]
    wrapped = running_total(x, 0, dtype=torch.int8)
    assert wrapped[-4:].tolist() == [21, 26, 27, 28] and wrapped[2**30 : 2**30 + 2].tolist() == [1, 2]


def test_the_smallest_fallback_tiles(monkeypatch):
    monkeypatch.setattr(OverRows, "shrinks", (64,))
    with ferrule.settings(verify=True):  # drops the plans that other tests left, and later these
        for x in (normal(300_001) + 1, normal(700, 96)):
            close(total(x, 0), x.double().sum(0))
            close(running_total(x, 0), x.double().cumsum(0))


@pytest.mark.parametrize("shape", [(32_768, 577), (300, 60_001)])
def test_a_tuned_reduction(shape):
    with ferrule.settings(tune_generated=True):
        check_reductions(normal(*shape, dtype=torch.bfloat16), (1,))


def test_a_recurring_reduction_is_tuned_between_its_calls_and_captures(caplog, warnings_logged):
    def check(found):
        torch.testing.assert_close(found.double(), expected[: len(found)], rtol=1e-2, atol=1e-2)

    caplog.set_level("INFO", "ferrule")
    x, operator = normal(20_000, 1024, dtype=torch.bfloat16), ferrule.reduction(add, identity=0)
    expected, waits, give_up = x.double().sum(1), [], time.monotonic() + 120
    check(operator(x, 1))
    while not any("(tuned (background)" in each for each in caplog.messages):
        started = time.monotonic()
        assert started < give_up
        found = operator(x, 1)
        waits.append(time.monotonic() - started)
        check(found)
        if len(waits) % 1000 == 220:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                found = [operator(x, 1) for _ in range(30)][-1]
            graph.replay()
            check(found)
    print(f"Of {len(waits)} calls, the longest took {[round(each, 3) for each in sorted(waits)[-5:]]} s.")
    for rows in range(19_001, 19_060, 2):
        with python_calls() as calls:
            found = operator(x[:rows], 1)
        check(found)
    assert not library_calls(calls) and not warnings_logged()


@pytest.mark.parametrize(("rows", "length"), [(5, 96), (3001, 7168)])
def test_dependent_reductions_and_groups(rows, length):
    persistent.check_groups("cuda", rows, length)


@pytest.mark.parametrize("seed", range(8))
def test_mixed_order_in_random_layouts(seed):
    persistent.check_mixed_order("cuda", seed, (1, 3, 17, 64, 96, 201))


@pytest.mark.parametrize(("rows", "length"), [(3, 77), (20_001, 768), (3001, 4096), (1001, 5120)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_norm_backwards(rows, length, dtype):
    persistent.check_norm_backwards("cuda", rows, length, dtype)


def test_a_combo_kernel():
    combos.check("cuda")
    combos.check_fused("cuda")


@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [(160_001, 7, torch.bfloat16), (30_001, 49, torch.bfloat16), (90_001, 13, torch.float32)],
)
def test_unaligned_short_rows(rows, length, dtype):
    unaligned.check_operators("cuda", rows, length, dtype)
    unaligned.check_rows("cuda", rows, length, dtype, gap=2, offset=int(length == 13))


@pytest.mark.parametrize(("rows", "length"), [(2001, 577), (1101, 1023), (140, 20_001), (3, 400_001)])
def test_unaligned_scans(rows, length):
    unaligned.check_rows("cuda", rows, length, torch.float32, gap=2)


@pytest.mark.parametrize(("rows", "length"), [(30_001, 49), (9001, 1023), (9001, 1501), (2001, 4097)])
def test_unaligned_persistent_rows(rows, length):
    unaligned.check_persistent("cuda", rows, length, torch.bfloat16)


@pytest.mark.parametrize(("length", "dtype"), [(280, torch.bfloat16), (1025, torch.float32), (768, torch.float64)])
def test_huge_rows(length, dtype):
    unaligned.check_huge_rows("cuda", 30_000, length, dtype)


@pytest.mark.parametrize(("name", "length"), [*((name, 577) for name in unaligned.FUSED), ("masked softmax", 8191)])
def test_unaligned_fused_rows(name, length):
    unaligned.check_fused("cuda", name, 1001, length)


@pytest.mark.parametrize(("length", "columns", "dtype"), [(5003, 577, torch.bfloat16), (400_001, 3, torch.float32)])
def test_unaligned_columns(length, columns, dtype):
    unaligned.check_columns("cuda", length, columns, dtype)


@pytest.mark.parametrize("shape", [(64, 512, 7, 7), (8, 256, 49, 49), (1, 64, 301, 301)])
def test_unaligned_groups_of_channels(shape):
    unaligned.check_group_norm("cuda", shape, 32, torch.bfloat16)


@pytest.mark.parametrize("seed", range(12))
def test_unaligned_pads(seed):
    unaligned.check_pad("cuda", seed, 10_001)


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_a_large_pads_backward(mode):
    unaligned.check_pad_backward("cuda", mode, (4, 64, 130, 129), (3, 2, 0, 4))


@pytest.mark.parametrize("shape", [(5003, 424), (70_001, 21)])
def test_compound_states_down_columns(shape):
    vectors.check_folds_down_columns(*shape, "cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("length", [256, 40_001, 1_500_000])
def test_a_vector_is_folded_as_its_elements_would_be(length, dtype):
    vectors.check_folds(length, dtype, "cuda")


@pytest.mark.parametrize("length", [264, 2501, 65_536])
def test_shared_operands(length):
    vectors.check_shared_operands(length, "cuda")
