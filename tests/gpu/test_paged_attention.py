"""`attention.paged` on a GPU, and the wrappers' planning from tensors on it."""

import math

import pytest
import torch

import ferrule
from ferrule import attention
from tests.attention import block_tables
from tests.attention.block_tables import Tabled, check
from tests.attention.cases import BRAIN, E4M3, E5M2, Batch, Case
from tests.attention.cases import check as check_wrapper

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_config")]

MODES = block_tables.modes(grow=9, dims=128)
# Cases with these heads share their binaries.
DECODE = Case("decode", ((1, 5000), (1, 0), (1, 77)), (8, 2), (128, 128), 16, dtype=BRAIN)
MIXED = DECODE.but(kind="paged", lengths=((300, 300), (0, 9), (1, 0), (130, 50), (1, 3000), (70, 9000)), mask="causal")


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


@pytest.mark.parametrize("name", MODES)
def test_a_mode(name):
    check(MODES[name], "auto", "cuda")


@pytest.mark.parametrize("requests", [1, 32, 33, 200, 256, 257, 1500])
def test_decoding(requests):
    """At the edges of each way to schedule."""
    lengths = ((1, 20_000), *((1, each * 37 % 700) for each in range(requests - 1)))
    check(DECODE.but(lengths=lengths[::-1]), "auto", "cuda")


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_mixed_batches(backend):
    many = ((2000, 2000), *((each % 3, each * 7 % 500) for each in range(600)))
    for lengths in (MIXED.lengths, ((40, 30_000),), many):
        check(MIXED.but(lengths=lengths), backend, "cuda")


@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2], ids=str)
def test_decoding_from_an_fp8_cache(kv_dtype):
    block_tables.decoding_fp8(kv_dtype, "auto", "cuda")


def test_64_bit_indices():
    check(MIXED, "auto", "cuda", index=torch.int64)


@pytest.mark.parametrize("requests", [3, 40])
def test_a_shared_prefix_in_decoding(requests):
    lengths = ((1, 900), *((1, 13 * each) for each in range(requests - 1)))
    block_tables.sharing_a_prefix(DECODE.but(lengths=lengths), 4096, "auto", "cuda")


def test_a_shared_prefix_and_sinks_in_a_mixed_batch():
    case = MIXED.but(lengths=((300, 300), (1, 0), (1, 3000), (70, 9000)), sinks=True)
    block_tables.sharing_a_prefix(case, 1024, "auto", "cuda")


def test_sinks_in_mla():
    check_wrapper(Case("mla", ((1, 5000), (1, 0)), (16, 1), (512, 64), 16, dtype=BRAIN, sinks=True), "auto", "cuda")


@pytest.mark.parametrize(("case", "backend"), [(DECODE, "auto"), (MIXED, "auto"), (MIXED, "hopper")], ids=range(3))
def test_a_variant(case, backend):
    if backend not in ("auto", *attention.backend_choice.choose.supported()):
        pytest.skip("needs sm_90")
    block_tables.with_a_variant(case, backend, "cuda")


@pytest.mark.parametrize("kind", ["decode", "paged"])
def test_one_graph_serves_any_lengths(kind):
    block_tables.replaying(kind, "auto", "cuda", captured, grow=20, dims=128)


def test_alibis_slopes_are_captured():
    batch = Tabled(MODES["decode, ALiBi and a large group"], "cuda")
    out, lse = batch.attend()
    replay = captured(lambda: batch.attend(out=out, lse=lse))
    out.fill_(math.nan)
    replay()
    batch.require(out, lse)


def test_no_call_waits_and_calls_may_follow_each_other_closely():
    """Each call reuses the table and the workspace that the one before has freed."""
    batches = [Tabled(case.but(seed=seed), "cuda") for seed, case in enumerate((DECODE, MIXED, DECODE))]
    first = [batch.attend()[0] for batch in batches]
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [batch.attend()[0] for batch in batches * 30]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, later, first * 30))


def test_a_requests_bits_under_batch_invariance():
    batch = Tabled(DECODE, "cuda")
    q, k, v, table, kv_lens, _ = batch.tensors
    with ferrule.settings(batch_invariant=True):
        assert torch.equal(batch.attend()[0][:1], attention.paged(q[:1], k, v, table[:1], kv_lens[:1]))


@pytest.mark.parametrize("q_indptr", ["None", "torch.tensor([0, 1])"], ids=["decode", "mixed"])
def test_a_stray_page_fails_an_assertion(q_indptr, run_python):
    """In a process of its own, whose context the assertion ruins."""
    source = f"""
        import torch
        from ferrule import attention

        torch.set_default_device("cuda")
        q, cache = torch.ones(1, 1, 16).half(), torch.ones(2, 4, 1, 16).half()
        for keys in (4, 5):
            out = attention.paged(q, cache, cache, torch.tensor([[1, 2]]), torch.tensor([keys]), {q_indptr})
            print("keys", keys, "gave", out.sum().item(), flush=True)
    """
    done = run_python(source, check=False)
    assert done.returncode and "device-side assert" in done.stderr
    assert "keys 4 gave 16" in done.stdout and done.stdout.count("gave") == 1
    assert "a page id is out of range" in done.stdout + done.stderr


@pytest.mark.parametrize(("place", "keys"), [("cuda", 70_000), ("cuda", 30_000), ("cpu", 30_000)])
def test_a_plan_with_many_page_ids(place, keys):
    """The most are checked in place on the GPU. The others pass through pinned memory."""
    batch = Batch(DECODE.but(lengths=((1, keys), (1, 9)), page=1), "cuda")
    batch.indices = batch.indices.to(place)
    wrapper = batch.plan(batch.wrapper(workspace=1 << 24))
    batch.indices[20_000] = -1
    with pytest.raises(ferrule.FerruleError, match=r"indices\[20000\] is -1"):
        batch.plan(wrapper)
    batch.require(*batch.run(wrapper))


@pytest.mark.parametrize("case", [DECODE, MIXED], ids=["decode", "mixed"])
def test_scales_may_be_tensors(case):
    block_tables.with_tensor_scales(case, "auto", "cuda")
