"""What `plan` and `run` refuse, and that the message names the argument."""

import gc
import weakref

import pytest
import torch

import ferrule
from ferrule import attention

from .cases import Batch, Case, indptr

TABLE = {"indptr": indptr([2, 1]), "indices": torch.tensor([4, 0, 2]), "last_page_len": torch.tensor([16, 3])}
SIZES = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": 8, "page_size": 16}
Q, CACHE = torch.zeros(2, 4, 8).half(), torch.zeros(5, 2, 16, 2, 8).half()


def decoder(workspace=0, backend="auto", **changes):
    wrapper = attention.BatchDecodeWithPagedKVCacheWrapper(torch.empty(workspace), backend=backend)
    wrapper.plan(**TABLE | SIZES | changes)
    return wrapper


def refused(message):
    return pytest.raises(ferrule.FerruleError, match=message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"last_page_len": [17, 3]}, r"last_page_len\[0\] is 17, but a last page holds from 1 to page_size = 16"),
        ({"last_page_len": [16, 0]}, r"last_page_len\[1\] is 0"),
        ({"last_page_len": [16]}, "last_page_len has 1 entries, but there are 2 requests"),
        ({"indices": [4, -1, 2]}, r"indices\[1\] is -1"),
        ({"indices": [4, 2**31, 2]}, r"indices\[1\] is 2147483648"),
        ({"num_pages": 4}, r"indices\[0\] is 4, but a page id must be from 0 to 3"),
        ({"indices": [4, 0]}, "indices has 2 entries, but the requests' pages end at 3"),
        ({"indices": torch.zeros(3)}, "indices must be a vector of integers, not torch.float32"),
        ({"indices": [4, [0], 2]}, r"indices must be a vector of integers, not \[4, \[0\], 2\]"),
        ({"indices": TABLE["indices"].to("meta")}, "indices is on the meta device"),
        ({"indptr": [0, 3, 2]}, r"indptr\[2\] is 2, but it must not be negative or less than"),
        ({"seq_lens": [32, 4]}, r"seq_lens\[1\] is 4"),
        ({"num_qo_heads": 5}, r"num_qo_heads \(5\) must be a multiple of num_kv_heads \(2\)"),
        ({"head_dim": 257}, "head_dim must be a whole number from 1 to 256, not 257"),
        ({"page_size": 0}, "page_size must be a whole number"),
        ({"pos_encoding_mode": "ALIBY"}, "no pos_encoding_mode 'ALIBY'. Did you mean 'ALIBI'"),
        ({"pos_encoding_mode": "ROPE_LLAMA", "head_dim": 7}, "head_dim must be even"),
        ({"logits_soft_cap": -1.0}, "logits_soft_cap must be one positive"),
        ({"sm_scale": float("nan")}, "sm_scale must be one positive"),
        ({"logits_soft_cap": 1e39}, "logits_soft_cap must be one positive"),
        ({"q_data_type": torch.float64}, "q_data_type must be one of"),
        ({"q_data_type": "float8_e5m2", "kv_data_type": "half"}, "kv_data_type must be one of torch.float8_e5m2,"),
        ({"kv_data_type": "bfloat16"}, "kv_data_type must be one of torch.float16, torch.float8"),
        ({"block_tables": torch.zeros(2, 2)}, "does not support block_tables"),
        ({"causal": True}, "no option 'causal'"),
        ({"fixed_split_size": 1, "backend": "triton"}, "needs 320 bytes of float_workspace_buffer, which has 0"),
        ({"backend": "hopper"}, "it is for sm_90, not cpu"),
        ({"backend": "cudnn"}, "no backend 'cudnn'"),
    ],
)
def test_a_bad_plan(changes, message):
    with refused(message):
        decoder(**changes)


@pytest.fixture(scope="module", params=["torch", "triton"])
def warm(request):
    wrapper = decoder(backend=request.param)
    wrapper.run(Q, CACHE, sinks=None, window_left=-1)
    return wrapper


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q.float()}, "q is torch.float32, but the plan's q_data_type is torch.float16"),
        ({"q": Q[:1]}, r"q must have the shape \[2, 4, 8\], not \[1, 4, 8\]"),
        ({"q": None}, "'q' must be a tensor, not NoneType"),
        ({"q": torch._neg_view(Q)}, "'q' is sparse, nested or lazily negated"),
        ({"q": Q.to("meta")}, "q must be on cpu, not meta"),
        ({"paged_kv_cache": CACHE[:4]}, "There are 4 pages in paged_kv_cache's keys, but the plan reads number 4"),
        ({"paged_kv_cache": CACHE.transpose(2, 3)}, "as NHD the page size is 2, but the plan has 16"),
        ({"paged_kv_cache": list(CACHE.unbind(1))}, "not a list"),
        ({"paged_kv_cache": (CACHE[:, 0],) * 3}, "must be a pair"),
        ({"paged_kv_cache": CACHE[:, 0]}, "Axis 1 of paged_kv_cache holds the keys and values"),
        ({"paged_kv_cache": (CACHE[:, 0], CACHE[:, 1].float())}, "paged_kv_cache's values is torch.float32"),
        ({"paged_kv_cache": CACHE.mT.contiguous().mT}, "last axis of paged_kv_cache's keys must have the stride 1"),
        ({"out": Q.float()}, "out must be torch.float16"),
        ({"out": Q[:1].expand(2, 4, 8)}, "out is expanded"),
        ({"lse": torch.zeros(4, 2)}, r"lse must have the shape \[2, 4\]"),
        ({"window_left": 3}, "window_left is 3, but the plan has -1"),
        ({"q_len_per_req": 2}, "q_len_per_req is 2, but the plan has 1"),
        ({"k_scale": torch.ones(2)}, "k_scale must be one positive"),
        ({"sinks": torch.ones(2)}, r"sinks must have the shape \[4\]"),
        ({"variant_args": (1,)}, "There are 1 variant_args, but there is no variant"),
        ({"enable_pdl": True}, "enable_pdl is True, but"),
    ],
)
def test_a_bad_run_after_a_good_one(warm, changes, message):
    with refused(message):
        warm.run(**{"q": Q, "paged_kv_cache": CACHE} | changes)


@pytest.mark.parametrize(
    ("mask", "changes", "message"),
    [
        ("bool", {"custom_mask": torch.ones(5, dtype=torch.bool)}, "custom_mask must have 81 elements of torch.bool"),
        ("packed", {"packed_custom_mask": torch.ones(11)}, "packed_custom_mask must have 11 elements of torch.uint8"),
        ("items", {"custom_mask": torch.ones(81, dtype=torch.bool)}, "cannot have a custom mask too"),
        ("items", {"prefix_len_ptr": None}, "need prefix_len_ptr"),
        ("items", {"token_pos_in_items_len": 1}, "token_pos_in_items_len = 1"),
        ("items", {"max_item_len_ptr": [0]}, r"max_item_len_ptr\[0\] is 0, but that request has a longer item"),
        ("none", {"page_size": 1}, "no option 'page_size'"),
        ("none", {"use_fp16_qk_reduction": True}, "does not support use_fp16_qk_reduction"),
    ],
)
def test_a_bad_mask(mask, changes, message):
    batch = Batch(Case("ragged", ((9, 9),), mask=mask))
    with refused(message):
        batch.plan(batch.wrapper(), **changes)


def test_too_many_and_too_few_arguments():
    wrapper = attention.BatchPrefillWithRaggedKVCacheWrapper(torch.empty(0))
    with refused("after pos_encoding_mode by keyword"):
        wrapper.plan([0, 1], [0, 1], 2, 2, 8, 8, None, None, True, "NONE", False)
    with pytest.raises(TypeError, match=r"Wrapper.plan\(\) missing .* 'head_dim_qk'"):
        wrapper.plan([0, 1], [0, 1], 2, 2)


def test_a_bad_single_request():
    with refused(r"custom_mask must have the shape \[1, 2\], not \[2, 1\]"):
        attention.single_prefill_with_kv_cache(Q[:1], Q, Q, custom_mask=torch.ones(2, 1, dtype=torch.bool))
    with refused("k is torch.float32, but must be torch.float16 like q"):
        attention.single_decode_with_kv_cache(Q[0], Q.float(), Q)


def test_bad_small_operations():
    lse, none = torch.zeros(2, 4), indptr([])[:0]
    with refused("v is expanded"):
        attention.merge_state_in_place(Q[:1].expand(2, 4, 8), lse, Q, lse)
    with refused("nnz must be a whole number from 0"):
        attention.get_batch_indices_positions(indptr([]), none, -1)
    with refused(r"positions must have the shape \[1\]"):
        attention.get_batch_indices_positions(indptr([]), none, 1, positions=none)
    with refused("kv_indptr needs an entry for each request and one more"):
        attention.get_seq_lens(none, none, 4)


def test_disabling_the_split_overrides_its_size():
    assert decoder(backend="triton", fixed_split_size=1, disable_split_kv=True)._plan.frame.slots == 0


def test_mla_takes_whole_lengths():
    wrapper = attention.BatchMLAPagedAttentionWrapper(torch.empty(0))
    with refused(r"kv_len_arr\[0\] is 17"):
        wrapper.plan([0, 1], [0, 1], [0], [17], 4, 32, 16, 16, False, 0.1, torch.half, torch.half)
    with refused("has no plan"):
        wrapper.run(Q, Q, CACHE, CACHE)


def test_a_plan_keeps_its_own_page_table_and_survives_a_failed_one():
    batch = Batch(Case("decode", ((1, 9),)))
    wrapper = batch.plan(batch.wrapper())
    batch.indices.fill_(-1)
    with refused("indices"):
        batch.plan(wrapper)
    batch.require(*batch.run(wrapper))


def test_a_plan_keeps_its_own_mask():
    batch = Batch(Case("ragged", ((3, 9),), mask="packed"))
    (args, options), wrapper = batch.plan_arguments(), batch.wrapper()
    wrapper.plan(*args, **options)
    options["packed_custom_mask"].zero_()
    batch.require(*batch.run(wrapper))


def test_a_wrapper_is_freed_without_the_collector():
    wrapper = decoder(workspace=100)
    wrapper.run(Q, CACHE)
    gone = weakref.ref(wrapper._workspace)
    gc.disable()
    try:
        del wrapper
        assert gone() is None
    finally:
        gc.enable()
