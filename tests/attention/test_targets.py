"""The choice of a back end for GPUs that are absent."""

import sys
from unittest import mock

import pytest
import torch
import triton
from triton.experimental.gluon import language as gl

import ferrule
from ferrule import attention
from ferrule.attention import appending, backend_choice, kernel_configs, merge_ops, rope
from ferrule.attention.portable_kernel import attend
from ferrule.tune.write_analysis import RAW, effects_of
from tests.targets import pretending

from .cases import BRAIN, E4M3, Batch, Case

PREFILL = Case("paged", ((70, 70),), dims=(128, 128), page=16, mask="causal", dtype=BRAIN)
DECODE = PREFILL.but(kind="decode", lengths=((1, 600),))
LATENT = Case("mla", ((1, 70),), (64, 1), (512, 64), 16)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("target", "case", "chosen", "refusal"),
    [
        ("sm_90", PREFILL, "hopper", None),
        ("sm_90", LATENT, "hopper", None),
        ("sm_90", DECODE, "triton", None),
        ("sm_90", PREFILL.but(kv_dtype=E4M3), "triton", "only float16 and bfloat16"),
        ("sm_90", PREFILL.but(mask="bool"), "triton", "no custom mask"),
        ("sm_90", PREFILL.but(dims=(96, 96)), "triton", "head dims of 64"),
        ("sm_100", PREFILL, "triton", "for sm_90"),
        ("sm_75", PREFILL, "torch", "for sm_90"),
    ],
)
def test_the_choice_and_its_reasons(target, case, chosen, refusal):
    batch = Batch(case)
    with pretending(target):
        wrapper = batch.plan(batch.wrapper())
        assert wrapper.resolved_backend == wrapper.explain().backend == chosen
        if refusal:
            assert refusal in wrapper.explain().refusals["hopper"]
            with pytest.raises(ferrule.FerruleError, match=refusal):
                batch.plan(batch.wrapper(backend="fa3"))


@pytest.mark.parametrize(("case", "place"), [(PREFILL.but(form="joined"), 0), *((LATENT, each) for each in range(4))])
def test_an_unaligned_address_after_warm_calls_leaves_hopper(case, place):
    batch = Batch(case)
    aligned = batch.operands()
    moved = [x.new_empty(x.numel() + 1)[1:].view_as(x) if at == place else x for at, x in enumerate(aligned)]
    with pretending("sm_90") as launches:
        free, forced = (batch.plan(batch.wrapper(backend=name, workspace=0)) for name in ("auto", "hopper"))
        for operands in (aligned, aligned, moved, moved, aligned):
            free.run(*operands)
        forced.run(*aligned)
        with pytest.raises(ferrule.FerruleError, match="multiple of 16 bytes"):
            forced.run(*moved)
    assert [launch.kernel.fn is attend for launch in launches] == [False, False, True, True, False, False]


def test_a_gluon_without_an_operation_gets_the_portable_kernel(monkeypatch):
    for name in ("barrier", "thread_barrier"):
        monkeypatch.delattr(gl, name, raising=False)
    importers = "ferrule.attention.hopper.", "ferrule.triton_api.gluon_names"
    for name in [name for name in sys.modules if name.startswith(importers)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(backend_choice, "gluon_refusal", backend_choice.gluon_refusal.__wrapped__)
    batch = Batch(PREFILL)
    with pretending("sm_90"):
        explanation = batch.plan(batch.wrapper()).explain()
    assert explanation.backend == "triton" and "thread_barrier" in explanation.refusals["hopper"]


def test_a_hopper_binary_that_is_too_large_leaves_hopper():
    class TooLarge:
        def __getitem__(self, grid):
            return self.launch

        def launch(self, *args, **kwargs):
            raise triton.OutOfResources(240_000, 232_448, "shared memory")

    batch = Batch(PREFILL)
    with pretending("sm_90") as launches, mock.patch.object(kernel_configs, "hopper_kernel", TooLarge):
        free, forced = (batch.plan(batch.wrapper(backend=name, workspace=0)) for name in ("auto", "hopper"))
        batch.run(free), batch.run(free)
        with pytest.raises(ferrule.FerruleError, match="needs 240000 of shared memory"):
            batch.run(forced)
    assert [launch.kernel.fn for launch in launches] == [attend, attend]


@pytest.mark.parametrize("target", ["sm_107", "sm_130", "gfx1250", "gfx960"])
@pytest.mark.parametrize("case", [PREFILL, DECODE, LATENT.but(dtype=BRAIN)], ids=lambda case: case.kind)
def test_a_gpu_newer_than_the_table_gets_the_portable_kernel(target, case):
    batch = Batch(case)
    with pretending(target) as launches:
        batch.run(batch.plan(batch.wrapper()))
    assert launches[0].kernel.fn is attend


def test_every_launch_states_its_fp_fusion(monkeypatch):
    seen = {}

    class Recording:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, grid):
            return lambda *args, **kwargs: seen.update({self.name: kwargs.get("enable_fp_fusion")})

    small = [
        (merge_ops, "merge_stack"),
        (merge_ops, "merge_pair"),
        (rope, "rotate_tokens"),
        (appending, "append_tokens"),
    ]
    for module, name in small:
        monkeypatch.setattr(module, name, Recording(name))
    x, s, zero = torch.ones(1, 1, 16), torch.ones(1, 1), torch.zeros(1, dtype=torch.int32)
    attention.merge_states(x[None], s[None], backend="triton")
    attention.merge_state(x, s, x, s, backend="triton")
    attention.apply_rope_pos_ids(x, x, zero, backend="triton")
    table = zero, torch.tensor([0, 1]), zero + 1
    attention.append_paged_kv_cache(x, x, zero, zero, torch.ones(1, 2, 1, 1, 16), *table, backend="triton")
    with pretending("sm_90") as launches:
        for batch in map(Batch, (PREFILL, DECODE)):
            batch.run(batch.plan(batch.wrapper()))
    seen |= {
        getattr(each.kernel, "base_fn", each.kernel).__name__: each.kwargs["enable_fp_fusion"] for each in launches
    }
    assert seen == dict.fromkeys([*(name for _, name in small), "attend", "attend_on_hopper", "merge_splits"], True)


def test_the_cpus_default_is_torch():
    batch = Batch(DECODE)
    assert batch.plan(batch.wrapper()).resolved_backend == "torch"


def test_tuning_need_not_save_the_cache():
    tensors = frozenset(["q", "q_rest", "k", "v", "out", "lse", "partials", "table", "mask"])
    assert effects_of(attend, tensors).writes & {*tensors, RAW} == {"out", "lse", "partials"}


def test_skewed_lengths_are_balanced():
    batch = Batch(Case("decode", ((1, 32768), *[(1, 100)] * 63), heads=(8, 8), dims=(2, 2), page=16))
    with pretending("sm_90"):
        wrapper = batch.plan(batch.wrapper())
    records = wrapper.plan_tensors[0][: wrapper._plan.frame.merges_at].view(-1, 16)
    lengths = (records[:, 7] - records[:, 6]).tolist()
    assert sum(lengths) == sum(batch.keys) and lengths == sorted(lengths, reverse=True)
    assert max(lengths) <= sum(lengths) * 8 / (2 * 132) + 64
