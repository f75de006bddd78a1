"""`attention.paged`: its values, its schedule, what it refuses and what it launches."""

import itertools
import math
import random

import pytest
import torch
import triton

import ferrule
from ferrule import attention
from ferrule.attention import block_table_op, device_schedule
from ferrule.attention.work_items import RECORD, WorkItem
from tests.ops.selection import some
from tests.targets import fits, pretending

from . import block_tables
from .block_tables import VARIANT, Tabled, check
from .cases import BRAIN, E4M3, E5M2, Batch, Case, indptr

MODES = block_tables.modes()
BACKENDS = ["torch", "triton"]
DECODE = Case("decode", ((1, 600), (1, 9)), (8, 2), (128, 128), 16, dtype=BRAIN)
MIXED = DECODE.but(kind="paged", lengths=((70, 900), (1, 9)), mask="causal")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODES)
def test_a_mode(name, backend):
    check(MODES[name], backend)


@pytest.mark.parametrize("seed", some([str(each) for each in range(150)], 3, "block tables"))
def test_a_random_batch(seed):
    for backend in BACKENDS:
        check(block_tables.random_case(int(seed)), backend, index=(torch.int32, torch.int64)[int(seed) % 2])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_shared_prefix(backend):
    block_tables.sharing_a_prefix(MODES["decode"].but(lengths=((1, 9), (1, 0), (1, 140)), sinks=True), 160, backend)
    block_tables.sharing_a_prefix(MODES["mixed"].but(lengths=((9, 20), (1, 0), (3, 3))), 32, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["decode", "paged"])
def test_the_same_launches_serve_any_lengths(kind, backend):
    block_tables.replaying(kind, backend, "cpu", lambda call: call)


@pytest.mark.parametrize("case", [MODES["decode"], MODES["mixed"].but(cap=2.0, positions="ALIBI")], ids=range(2))
def test_a_variant(case):
    block_tables.with_a_variant(case, "auto")


@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2], ids=str)
def test_decoding_from_an_fp8_cache(kv_dtype):
    block_tables.decoding_fp8(kv_dtype, "triton")


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_scales_may_be_tensors(backend):
    block_tables.with_tensor_scales(Case("decode", ((1, 9), (1, 3)), (2, 1)), backend)


def test_a_state_with_sinks_merges_with_one_without():
    batch = Tabled(Case("decode", ((1, 12), (1, 3)), sinks=True))
    q, k, v, table, kv_lens, _ = batch.tensors
    first = attention.paged(q, k, v, table, kv_lens.clamp(max=4), return_lse=True)
    rest = attention.paged(q, k, v, table[:, 1:], (kv_lens - 4).clamp(min=0), sinks=batch.sinks, return_lse=True)
    batch.require(*attention.merge_state(*first, *rest))


@pytest.mark.parametrize("backend", BACKENDS)
def test_other_forms_of_the_queries_and_results(backend):
    batch = Tabled(Case("paged", ((3, 9), (2, 2)), mask="causal"))
    q, *others = batch.tensors
    out, lse = attention.paged(
        q.mT.contiguous().mT, *others, return_lse=True, lse_base="ln", lse_layout="HN", backend=backend
    )
    batch.require(out, lse.T / math.log(2))
    assert attention.paged(own := q.clone(), *others, out=own, backend=backend) is own and torch.equal(own, out)


def test_new_sizes_need_no_python(monkeypatch):
    batches = [
        Tabled(Case("paged", ((3, keys), (rows, 9)), (2, 1), mask="causal")) for rows, keys in enumerate((9, 20, 30), 2)
    ]
    with ferrule.settings(verify=True):  # any change of settings drops the plans that are kept
        batches[0].attend(backend="triton"), batches[1].attend(backend="triton")
        monkeypatch.setattr(block_table_op, "check", None)
        batches[2].require(*batches[2].attend(backend="triton"))


def test_new_sizes_need_no_python_without_an_lse(monkeypatch):
    batches = [Tabled(Case("decode", ((1, 9),) * requests, (2, 1))) for requests in (2, 3, 4)]
    with ferrule.settings(verify=True):
        expected = attention.paged(*batches[2].tensors, backend="torch")
        attention.paged(*batches[0].tensors, backend="triton"), attention.paged(*batches[1].tensors, backend="triton")
        monkeypatch.setattr(block_table_op, "check", None)
        torch.testing.assert_close(attention.paged(*batches[2].tensors, backend="triton"), expected, atol=5e-3, rtol=0)


def test_it_compiles_as_one_graph_with_all_its_operands():
    batch, biases = Tabled(Case("decode", ((1, 9), (1, 3)), sinks=True)), torch.linspace(-1, 1, 9)

    def layer(*tensors):
        varied = attention.paged(*tensors, variant=VARIANT, variant_args=(biases, 2), sm_scale=0.5, sinks=batch.sinks)
        return varied + attention.paged(*tensors, shared_prefix=(tensors[3][0], 4), k_scale=2.0)

    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(*batch.tensors), layer(*batch.tensors))


@pytest.mark.parametrize("seed", range(4))
def test_the_schedule_of_a_large_batch(seed):
    """Hopper's, which the interpreter cannot follow: each tile's keys are cut into splits, and the longest go first."""
    pick = random.Random(seed).choice
    short = [(pick([0, 1, 40]), pick([0, 50, 300])) for _ in range(pick([2, 300]))]
    queries, keys = zip(*short, (pick([20, 70]), 60_000), strict=True)
    q, cache = torch.empty(sum(queries) + 5, 8, 64).half(), torch.empty(1, 64, 2, 64).half()
    with pretending("sm_90") as launches:
        attention.paged(q, cache, cache, torch.zeros(len(keys), 1000).int(), torch.tensor(keys), indptr(queries))
    launch = launches[0]
    table = launch.named("table").fill_(-7)
    programs = triton.cdiv(launch.named("tiles"), int(device_schedule.OWN_TILES.value))
    options = {name: value for name, value in launch.arguments.items() if name != "launch_pdl"}
    device_schedule.schedule_batch[(programs,)](**options | {"PDL": False})

    count, merges_at = table[launch.named("count_at")], launch.named("merges_at")
    records = table[:merges_at].view(-1, RECORD.value)
    items = [WorkItem(*each) for each in records[:count, :15].tolist()]
    assert not records[count:].any()
    slots = [work.slot for work in items if work.slot >= 0]
    assert slots and slots == list(range(len(slots))) and len(slots) <= launch.named("extras") + launch.named("merges")
    firsts = [work.kv_end - work.kv_start for work in items if work.part == 0]
    assert all(later < earlier + 64 for earlier, later in itertools.pairwise(firsts))
    reached = {}
    for work in items:
        assert work.kv_start == reached.get((work.request, work.first_row), 0)
        reached[work.request, work.first_row] = work.kv_end
    assert reached == {
        (request, row): max(min(row // 4 + 32, rows) + length - rows, 0)
        for request, (rows, length) in enumerate(zip((*queries, 5), (*keys, 0), strict=True))
        for row in range(0, 4 * rows, 128)
    }
    merges = table[merges_at : launch.named("count_at")].view(-1, 8)
    assert merges[:, 4].sum() == len(slots)


@triton.jit
def _even(request, head, position, key, biases, step):
    return key % step == 0


Q, CACHE = torch.zeros(2, 4, 8).half(), torch.zeros(5, 4, 2, 8).half()
GOOD = {"q": Q, "k_cache": CACHE, "v_cache": CACHE}
GOOD |= {"block_table": torch.tensor([[4, 0], [1, -1]]), "kv_lens": torch.tensor([7, 4])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[:1]}, "each of the 2 requests has one query, but q has 1 rows"),
        ({"q": Q[:, :3]}, r"num_qo_heads \(3\) must be a multiple"),
        ({"q": Q.to(E4M3)}, "k_cache is torch.float16, but must be torch.float8_e4m3fn like q"),
        ({"q": Q[..., :4]}, r"k_cache must have the shape \[5, 4, 2, 4\]"),
        ({"v_cache": CACHE[:4]}, r"v_cache must have the shape \[5, 4, 2, 8\]"),
        ({"v_cache": None}, "'v_cache' must be a tensor"),
        ({"block_table": GOOD["block_table"].T}, "last axis of block_table must have the stride 1"),
        ({"block_table": GOOD["block_table"].float()}, "'block_table' is float32"),
        ({"kv_lens": [7, 4]}, "'kv_lens' must be a tensor"),
        ({"kv_lens": GOOD["kv_lens"].to("meta")}, "kv_lens must be on cpu"),
        ({"q_indptr": indptr([2])}, r"q_indptr must have the shape \[3\]"),
        ({"sinks": torch.zeros(2)}, r"sinks must have the shape \[4\]"),
        ({"k_scale": torch.ones(2)}, "k_scale must be a number or one float32"),
        ({"v_scale": torch.ones(1, device="meta")}, "v_scale must be on cpu"),
        ({"sm_scale": -1.0}, "sm_scale must be one positive number"),
        ({"logits_soft_cap": torch.ones(())}, "logits_soft_cap cannot be a tensor"),
        ({"out": CACHE.view(-1)[:64].view(2, 4, 8)}, "'out'.*'k_cache'"),
        ({"shared_prefix": 4}, "shared_prefix must be a tuple"),
        ({"shared_prefix": (torch.tensor([2]), 4), "window_left": 3}, "depend on their positions"),
        ({"variant": block_tables._biased}, "variant must be an attention.CustomVariant"),
        ({"variant": VARIANT}, "There are 0 variant_args, but the variant's functions take 2"),
        ({"variant": VARIANT, "variant_args": (Q.mT, 1)}, r"variant_args\[0\] becomes a pointer"),
        ({"variant": VARIANT, "variant_args": (Q, 1), "backend": "torch"}, "cannot call a variant's jit functions"),
    ],
)
def test_a_bad_call_after_a_good_one(changes, message):
    attention.paged(**GOOD)
    with pytest.raises(ferrule.FerruleError, match=message):
        attention.paged(**GOOD | changes)


@pytest.mark.parametrize("q_indptr", [None, indptr([1, 1])], ids=["decode", "mixed"])
@pytest.mark.parametrize(
    ("changes", "on_the_host", "on_the_device"),
    [
        ({"kv_lens": torch.tensor([7, 5])}, r"block_table\[1, 1\] is -1", "a page id is out of range"),
        ({"block_table": torch.tensor([[4, 5], [1, 1]])}, "the cache has 5 pages", "a page id is out of range"),
        ({"block_table": torch.tensor([[2**32, 0], [1, 1]])}, "is 4294967296", "a page id is out of range"),
        ({"kv_lens": torch.tensor([9, 4])}, r"kv_lens\[0\] is 9", "more than its pages hold"),
        ({"kv_lens": torch.tensor([7, -1])}, r"kv_lens\[1\] is -1", "a length is negative"),
        ({"q_indptr": torch.tensor([0, 2, 1])}, r"q_indptr\[2\] is 1", "q_indptr must rise"),
        ({"q_indptr": torch.tensor([0, 1, 3])}, "q has 2 rows", "q_indptr must rise"),
        ({"q_indptr": torch.tensor([1, 1, 2])}, "must start at 0", "q_indptr must rise"),
        ({"shared_prefix": (torch.tensor([5]), 1)}, "the cache has 5 pages", "a page id is out of range"),
    ],
)
def test_bad_data(changes, on_the_host, on_the_device, q_indptr):
    for backend, message in zip(BACKENDS, (on_the_host, on_the_device), strict=True):
        with pytest.raises(ferrule.FerruleError, match=message):
            attention.paged(**GOOD | {"q_indptr": q_indptr} | changes, backend=backend)


def test_two_variants_get_two_binaries():
    """Their hooks have the same source, and differ only in the function that they close over."""
    keys = set()
    for function in (block_tables._dilated, _even):
        with pretending("sm_90") as launches:
            attention.paged(**GOOD, variant=attention.CustomVariant(mask_mod=function), variant_args=(Q, 2))
        keys.add(launches[0].compile("sm_90").hash)
    assert len(keys) == 2


def test_a_bad_variant():
    for mods, message in [
        ((), "needs a score_mod"),
        ((max,), "must be a @triton.jit"),
        ((VARIANT.score_hook,), "must take"),
    ]:
        with pytest.raises(ferrule.FerruleError, match=message):
            attention.CustomVariant(*mods)


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (DECODE, ["attend", "merge_splits"]),
        (DECODE.but(window=127), ["attend"]),
        (DECODE.but(lengths=((1, 9),) * 257), ["schedule_batch", "attend"]),
        (MIXED, ["schedule_batch", "attend_on_hopper", "merge_splits"]),
    ],
)
def test_the_launches_on_hopper(case, kernels):
    with pretending("sm_90") as launches:
        Tabled(case).attend()
    assert [launch.kernel.fn.__name__ for launch in launches] == kernels


def test_a_middle_sized_batch_is_split_for_three_programs_on_each_processor():
    cache, programs = torch.empty(1, 16, 8, 128).half(), []
    for requests in (8, 12, 13, 16, 23):
        q, table = torch.empty(requests, 32, 128).half(), torch.zeros(requests, 256).int()
        with pretending("sm_90") as launches:
            attention.paged(q, cache, cache, table, torch.zeros(requests).int())
        programs.append(round(8 / launches[0].named("share")))
    assert programs == [264, 330, 264, 330, 264]


def test_a_batch_that_would_just_need_a_second_wave_gets_fewer_stages():
    cache, stages = torch.empty(1, 16, 8, 128).half(), []
    for requests in (16, 32, 48, 64):
        q, table = torch.empty(requests, 32, 128).half(), torch.zeros(requests, 64).int()
        with pretending("sm_90") as launches:
            attention.paged(q, cache, cache, table, torch.zeros(requests).int())
        stages.append(launches[0].configs("sm_90")[0].num_stages)
    assert stages == [3, 2, 3, 2]


@pytest.mark.versions
@pytest.mark.parametrize(
    ("target", "case"),
    [("sm_90", MIXED.but(sinks=True)), ("sm_80", DECODE.but(dims=(64, 64), dtype=E4M3, out_dtype=BRAIN))],
    ids=["mixed", "FP8"],
)
def test_the_kernels_compile_with_no_assertions_but_ours(target, case):
    batch = Tabled(case)
    with pretending(target) as launches:
        batch.attend(shared_prefix=(batch.tensors[3][0], 16))
    for binary in (launch.compile(target) for launch in launches[len(launches) // 2 :]):
        assertions = [line for line in binary.asm["ttgir"].splitlines() if "tt.assert" in line]
        assert fits(binary, target) and all("attention.paged" in line for line in assertions)
        assert not (assertions and "wgmma" in binary.asm["ptx"])


def test_a_wrappers_later_plan_takes_over_the_launches_only_if_its_pages_fit():
    batch = Batch(Case("decode", ((1, 9), (1, 3))))
    wrapper = batch.plan(batch.wrapper(backend="triton"))
    batch.run(wrapper)
    first, later = wrapper._plan, Batch(batch.case.but(lengths=((1, 5), (1, 7)), seed=1))
    later.require(*later.run(later.plan(wrapper)))
    assert wrapper._plan is first
    later.indices[0] = len(later.pools[0])
    with pytest.raises(ferrule.FerruleError, match="but the plan reads number"):
        later.run(later.plan(wrapper))
