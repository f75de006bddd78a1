"""Every mode against the dense float64 reference."""

import math

import pytest
import torch

import ferrule
from ferrule import attention
from ferrule.attention import kernel_arguments, torch_backend

from .cases import E4M3, Batch, Case, check, modes, random_case

MODES = modes()
BOTH = pytest.mark.parametrize("backend", ["torch", "triton"])


@BOTH
@pytest.mark.parametrize("name", MODES)
def test_a_mode(name, backend):
    assert check(MODES[name], backend).resolved_backend == backend


@pytest.mark.parametrize(("backend", "seeds"), [("torch", range(80)), ("triton", range(150, 154))])
def test_random_batches(backend, seeds):
    for seed in seeds:
        check(random_case(seed), backend)


def test_the_torch_back_end_works_in_pieces(monkeypatch):
    monkeypatch.setattr(torch_backend, "_BUDGET", 300)
    check(Case("paged", ((9, 20), (9, 30), (9, 17)), mask="bool"), "torch")


def test_fp8_on_a_device_that_lacks_it(monkeypatch):
    monkeypatch.setattr(kernel_arguments, "reads_fp8_itself", lambda device: False)
    check(MODES["decode, FP8"].but(form="joined"), "triton")


@BOTH
def test_what_sees_nothing_is_zero(backend):
    batch = Batch(Case("paged", ((1, 0), (3, 1)), mask="causal"))
    out, lse = batch.run(batch.plan(batch.wrapper(backend=backend)))
    assert not out[:3].any() and (lse[:3] == -math.inf).all() and lse[3].isfinite().all()


@BOTH
def test_a_page_behind_the_window_may_be_stale(backend):
    """The page table also starts late, behind entries that are no pages."""
    batch = Batch(Case("decode", ((2, 9),), heads=(1, 1), window=3))
    batch.indices, batch.kv_indptr = torch.tensor([-7, 0, *batch.indices[1:]]), batch.kv_indptr + 1
    batch.require(*batch.run(batch.plan(batch.wrapper(backend=backend))))


def test_flashinfers_other_spellings():
    batch = Batch(Case("decode", ((1, 9),), kv_dtype=E4M3))
    wrapper = batch.wrapper()
    wrapper.plan(*batch.plan_arguments()[0], data_type="float8_e4m3fn", window_left=2**31 - 1)
    batch.require(*wrapper.run_return_lse(*batch.operands(), window_left=2**31 - 1))


@BOTH
def test_a_batch_of_none(backend):
    wrapper = attention.BatchDecodeWithPagedKVCacheWrapper(torch.empty(0), backend=backend)
    wrapper.plan([0], [], [], 4, 2, 16, 4)
    assert wrapper.run(torch.empty(0, 4, 16).half(), torch.empty(0, 2, 4, 2, 16).half()).shape == (0, 4, 16)


@BOTH
def test_views_as_operands_and_the_forms_of_the_lse(backend):
    batch = Batch(Case("paged", ((3, 40),), mask="causal", split=5))
    wrapper, (q, cache) = batch.plan(batch.wrapper(backend=backend)), batch.operands()
    out, lse = torch.zeros(3, 4, 40).half(), torch.zeros(4, 6)
    scattered = torch.stack([q, q], -1)[..., 0]
    given = wrapper.run(scattered, cache, out=out[..., 3:19], lse=lse[:, ::2], lse_base="ln", lse_layout="HN")
    batch.require(out[..., 3:19], lse[:, ::2].T / math.log(2))
    assert given.data_ptr() == out[..., 3:].data_ptr() and out._version
    assert not out[..., :3].any() and not out[..., 19:].any() and not lse[:, 1::2].any()


def test_keys_and_values_with_one_page_stride_and_two_slot_strides():
    batch = Batch(Case("decode", ((1, 7),), heads=(2, 2)))
    q, (k, v) = batch.operands()
    cache = k, v.transpose(1, 2).contiguous().transpose(1, 2)
    batch.require(*batch.plan(batch.wrapper(backend="triton")).run(q, cache, return_lse=True))


@pytest.mark.parametrize(("pages", "wide"), [(2**20, False), (2**21 + 1, True)])
def test_offsets_have_64_bits_in_a_large_cache(pages, wide):
    q, cache = torch.empty(1, 4, 16, device="meta"), torch.empty(pages, 16, 4, 16, device="meta")
    assert kernel_arguments.Geometry(q, None, cache[:1], cache, q, 0).wide == wide


def test_autocast_changes_nothing():
    batch = Batch(Case("decode", ((1, 9),), dtype=torch.float32))
    with torch.autocast("cpu"):
        results = batch.run(batch.plan(batch.wrapper()))
    batch.require(*results)


@pytest.mark.parametrize("room", [0, 288, 1 << 20])
def test_the_split_follows_the_workspace(room):
    batch = Batch(Case("decode", ((1, 520),), heads=(2, 1)))
    wrapper = batch.plan(batch.wrapper(backend="triton", workspace=room))
    batch.require(*batch.run(wrapper))
    args, options = batch.plan_arguments()
    wanted, of_integers = wrapper.workspace_size(*args, **options)
    assert (wanted, of_integers) == (5 * 2 * 18 * 4, 0)
    assert wrapper._plan.frame.slots == {0: 0, 288: 2, 1 << 20: 5}[room]


def test_a_workspace_of_the_size_asked_for_is_enough():
    batch = Batch(Case("decode", ((1, 8),), heads=(1, 1), dims=(2, 2), split=1))
    args, options = batch.plan_arguments()
    assert batch.wrapper(backend="triton").workspace_size(*args, **options) == (32, 0)
    assert batch.plan(batch.wrapper(backend="triton", workspace=32))._plan.frame.slots == 2


@BOTH
@pytest.mark.parametrize(
    "case", [Case("decode", ((1, 600), *[(1, 3)] * 4)), Case("paged", ((2, 70), (40, 41)), mask="causal")]
)
def test_a_request_has_the_same_bits_alone_and_in_a_batch(backend, case):
    batch = Batch(case.but(heads=(2, 1), dtype=torch.float32))
    (args, options), (q, cache), queries = batch.plan_arguments(), batch.operands(), case.lengths[0][0]
    with ferrule.settings(batch_invariant=True):
        together = batch.run(wrapper := batch.plan(batch.wrapper(backend=backend)))
        frame, (*starts, indices, last) = wrapper._plan.frame, args[:-4]
        wrapper.plan(*(each[:2] for each in starts), indices, last[:1], *args[-4:], **options)
    alone = wrapper.run(q[:queries], cache, return_lse=True)
    assert all(torch.equal(a, b[:queries]) for a, b in zip(alone, together, strict=True))
    again = wrapper._plan.frame
    assert (frame.machine, frame.split, frame.load, frame.many_parts) == (
        again.machine,
        again.split,
        -1,
        again.many_parts,
    )


@BOTH
def test_the_single_request_functions(backend):
    case = Case(
        "ragged", ((1, 140),), layout="HND", kv_dtype=E4M3, scales=(2.0, 0.5, 3.0), window=135, cap=5.0, heads=(2, 1)
    )
    q, k, v = (batch := Batch(case)).operands()
    options = {
        "kv_layout": "HND",
        "window_left": 135,
        "logits_soft_cap": 5.0,
        "backend": backend,
        **batch.scale_options(),
    }
    out, lse = attention.single_decode_with_kv_cache(q[0], k, v, return_lse=True, **options)
    batch.require(out[None], lse[None])

    batch = Batch(case.but(lengths=((5, 9),), mask="bool", positions="ROPE_LLAMA"))
    options |= {"custom_mask": batch.masks[0], "pos_encoding_mode": "ROPE_LLAMA", "return_lse": True}
    batch.require(*attention.single_prefill_with_kv_cache(*batch.operands(), **options))


@BOTH
def test_mla_with_metadata_and_joined_tensors(backend):
    batch = Batch(Case("mla", ((2, 9), (1, 4)), heads=(3, 1), dims=(32, 16), mask="causal"))
    (args, options), wrapper = batch.plan_arguments(), batch.wrapper(backend=backend)
    sizes = {"num_heads": 3, "head_dim_ckv": 32, "head_dim_kpe": 16, "page_size": 4, "sm_scale": batch.sm_scale}
    metadata = attention.MLAPlanMetadata.csr(*args[:4])
    wrapper.plan(metadata=metadata, causal=True, lse_mode="basee", query_layout="packed", **sizes, **options)
    q_nope, q_pe, *caches = batch.operands()
    for cache in (torch.cat(caches, -1), tuple(caches)):
        out, lse = wrapper.run(query=batch.q, kv_cache=cache, return_lse=True)
        batch.require(out, lse / math.log(2))
    with pytest.raises(ValueError, match="query_layout is 'packed', but query is a pair"):
        wrapper.run(q_nope, q_pe, *caches)
