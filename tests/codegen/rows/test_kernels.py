"""What reaches the driver, and what the compiler makes of the kernels."""

import functools
import re

import pytest
import torch

import ferrule
from ferrule.codegen.rows import planner
from ferrule.codegen.rows.stages import OPTION_COUNT
from ferrule.launch import plans
from tests.launch.helpers import library_calls, python_calls

from .operators import moments, normed, peak, recurrence, running_total, total

pytestmark = pytest.mark.versions
meta = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def a_large_gpu(monkeypatch):
    monkeypatch.setattr(planner, "processors_of", lambda device: 132)


def plan_of(operator, *args, **kwargs):
    """Also the arguments that every launch of it starts with, as dtypes for tensors."""
    definition = operator._definition
    call = definition.infer(definition.bind(args, kwargs))
    plan = definition.planned(call)
    passed = [getattr(each, "dtype", each) for each in (*call.inputs[:-OPTION_COUNT], *call.outputs)]
    return plan, [*passed, *plan.numbers.values(), *[torch.int64] * bool(plan.scratch_words)]


def compiling(operator, target, *args, **kwargs):
    plan, arguments = plan_of(operator, *args, **kwargs)
    kernel = operator._definition.planner.kernel
    return [
        ferrule.compile_async(kernel(launch.spec), *arguments, **launch.constants, target=target)[0]
        for launch in plan.launches
    ]


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_walk_compiles(target, tiny_tiles, monkeypatch):
    monkeypatch.setattr(planner, "_WARP", 32)
    wide = meta(900, dtype=torch.int64)
    futures = [
        *compiling(normed, target, meta(4, 3, 40)[:, :2], dim=2),
        *compiling(normed, target, meta(2000), 0.1, meta(2000)),
        *compiling(peak, target, meta(2**14, 20, 2**14), 1),
        *compiling(recurrence, target, wide, wide, 0, True),
        *compiling(running_total, target, meta(3, 256, dtype=torch.bool), 0),
    ]
    with ferrule.settings(batch_invariant=True):
        futures += compiling(moments, target, meta(3, 64), dim=1)
    assert [future.result().name for future in futures] == [
        *("normed_row", "normed_split", "normed_merge", "peak_outer"),
        *("recurrence_split", "running_total_outer", "moments_looped"),
    ]


def accesses(ptx, kind):
    """How many move 16 bytes, and how many less."""
    found = re.findall(rf"\b{kind}\.global\S*", ptx)
    vectors = sum(bool(re.search(r"\.v4\.b32|\.v2\.b64", each)) for each in found)
    return vectors, len(found) - vectors


def test_inputs_move_in_vectors_and_nothing_adds_floats_atomically():
    cases = [
        compiling(total, "sm_90", meta(64, 8, 4096), (0, 2)),
        compiling(total, "sm_90", meta(16, 4096, 64), 1),
        compiling(running_total, "sm_90", meta(2**22), 0),
    ]
    for first, *_ in cases:
        ptx = first.result().asm["ptx"]
        vectors, narrow = accesses(ptx, "ld")
        assert vectors and not narrow and not re.search(r"\b(atom|red)\.\S*\.b?f\d", ptx)


@pytest.mark.parametrize("rows", [3, 1000])
def test_long_rows_of_an_odd_length_still_move_in_vectors(rows):
    kernels = [future.result().asm["ptx"] for future in compiling(normed, "sm_90", meta(rows, 150_001), dim=1)]
    assert accesses(kernels[0], "ld")[0] and accesses(kernels[-1], "st")[0]


@pytest.mark.parametrize(("length", "lanes"), [(197, 256), (577, 640), (768, 768), (1025, 1024), (5120, 5120)])
def test_whole_rows_of_any_length_move_in_vectors_and_idle_few_lanes(length, lanes):
    x = meta(8192, length)
    [launch], [future] = plan_of(normed, x, dim=1)[0].launches, compiling(normed, "sm_90", x, dim=1)
    chunks, binary = launch.spec.form.chunks, future.result()
    assert chunks * launch.constants["BLOCK"] == lanes
    assert accesses(binary.asm["ptx"], "ld") == (chunks, length % 2) and accesses(binary.asm["ptx"], "st")[0] == chunks
    assert binary.metadata.shared <= 64  # no row changes its layout


def test_a_split_rows_results_reach_its_elements_without_a_shuffle():
    _, merge = compiling(normed, "sm_90", meta(4, 150_000), dim=1)
    assert merge.result().asm["ptx"].count("st.shared") < 16


def test_a_row_that_fits_is_read_once():
    [future] = compiling(normed, "sm_90", meta(64, 8192), dim=1)
    ptx = future.result().asm["ptx"]
    assert accesses(ptx, "ld") == (accesses(ptx, "st")[0], 0)


@pytest.mark.parametrize("length", [7, 1000, 5000, 100_000, 3_000_000])
def test_an_invariant_plan_cuts_a_row_alike_in_any_batch(length):
    def cuts(operator, x):
        first = plan_of(operator, x, dim=1)[0].launches[0].constants
        return [first.get(name) for name in ("BLOCK", "parts", "steps", "SLOTS")]

    batches = [meta(1, length), meta(3, length), meta(4096, length), meta(length, 64).t()]
    with ferrule.settings(batch_invariant=True):
        for operator in (total, normed, running_total):
            assert all(cuts(operator, x) == cuts(operator, batches[0]) for x in batches)


def test_small_problems_share_a_binary_unless_their_rows_fill_a_block():
    blocks = {length: plan_of(total, meta(8, length), 1)[0].launches[0] for length in (5, 32, 64, 96, 128)}
    assert [length for length, launch in blocks.items() if launch.spec.form.vector > 1] == [64, 128]


def test_offsets_past_2_to_the_31_get_wide_indices():
    def bits(x, dim):
        return plan_of(total, x, dim)[0].launches[0].spec.form.index_bits

    assert [bits(meta(4194305, 512), 1), bits(meta(3, 2**30)[:, :4], 0), bits(meta(4096, 4096), 1)] == [64, 64, 32]


def test_the_warm_call_runs_no_python_and_dim_is_not_compiled_in(gpu):
    x = gpu.tensor(8, 4)
    total(x, 1), total(x, (-1,), True)
    with python_calls() as calls:
        result = total(x, 1)
    launches = gpu.take()
    assert not library_calls(calls) and len({launch.binary for launch in launches}) == 1
    assert launches[2].parameters[:2] == tuple(each.data_ptr().to_bytes(8, "little") for each in (x, result))


def test_both_launches_of_a_split_share_scratch(gpu):
    total(gpu.tensor(2**20))
    parts, merge = gpu.take()
    assert parts.parameters == merge.parameters and (parts.grid[0], merge.grid[0]) == (64, 1)


def test_scratch_is_planned_again_when_the_current_gpu_changes(gpu, monkeypatch):
    def allocator(device):
        planned.append(current[0])
        return allocate(device)[0], [(lambda: current[0], current[0])]

    allocate, planned, current = plans.allocator, [], [0]
    monkeypatch.setattr(plans, "allocator", allocator)
    x, out = gpu.tensor(2**20), gpu.tensor()
    for current[0] in (0, 0, 1):
        total(x, out=out)
    assert set(planned[1:]) == {1} and planned[0] == 0


def test_the_setting_reaches_a_warm_operator(gpu):
    x = gpu.tensor(4, 2048)
    total(x, 1)
    with ferrule.settings(batch_invariant=True):
        total(x, 1)
    total(x, 1)
    before, during, after = (launch.binary for launch in gpu.take())
    assert before == after != during
