import functools
import inspect
import re
import sys
from unittest import mock

import pytest
import torch

import ferrule
from ferrule import FerruleError
from ferrule.compat import flashinfer
from ferrule.compat.flashinfer import sampling, utils
from tests.attention import reference
from tests.targets import collecting

from . import flashinfer_cases
from .flashinfer_cases import noise


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture
def modules():
    """`sys.modules` without FlashInfer. Only those entries are restored, since torch cannot be imported twice."""

    def take():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "flashinfer"}

    earlier = take()
    yield sys.modules
    take()
    sys.modules.update(earlier)


@pytest.fixture
def in_torch():
    """The interpreter would take minutes over hundreds of rows."""
    with ferrule.settings(cpu_backend="auto"):
        yield


def test_it_stands_in_for_flashinfer(modules):
    ferrule.compat.flashinfer.install()
    ferrule.compat.flashinfer.install()
    import flashinfer.sampling as theirs
    from flashinfer import rmsnorm
    from flashinfer.cascade import merge_state

    assert (theirs, rmsnorm, merge_state) == (sampling, flashinfer.rmsnorm, ferrule.attention.merge_state)
    with pytest.raises(ModuleNotFoundError, match=r"flashinfer\.comm"):
        import flashinfer.comm as comm  # noqa: F401


def test_it_cannot_replace_a_flashinfer_that_is_imported(modules):
    modules["flashinfer"] = theirs = mock.Mock()
    with pytest.raises(FerruleError, match="imported already"):
        flashinfer.install()
    assert modules["flashinfer"] is theirs and "flashinfer.norm" not in modules


def test_a_missing_name_says_so_when_it_is_used():
    from ferrule.compat.flashinfer import mm_fp4
    from ferrule.compat.flashinfer.decode import Absent

    class Derived(Absent): ...

    with pytest.raises(NotImplementedError, match=r"has no flashinfer\.mm_fp4"):
        mm_fp4(1, out=2)
    with pytest.raises(NotImplementedError, match=r"has no flashinfer\.decode\.Absent"):
        Derived()
    for use in (lambda: mm_fp4.member, lambda: flashinfer.mm_fp4):
        with pytest.raises(AttributeError, match=r"has no flashinfer\.mm_fp4"):
            use()
    assert not hasattr(flashinfer, "mm_fp4") and not hasattr(sampling, "chain_speculative_sampling")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_and_activations(dtype):
    flashinfer_cases.norms("cpu", dtype, 3, 24)
    flashinfer_cases.activations("cpu", dtype, 3, 24)


def test_on_hopper_one_tokens_heads_are_normed_in_whole_vectors():
    heads = torch.zeros(1, 48, 128, dtype=torch.bfloat16)[:, :32]
    with collecting("sm_90") as launches:
        flashinfer.rmsnorm(heads, torch.ones(128, dtype=heads.dtype), out=heads)
    assert set(re.findall(r"st\.global\S*", launches[0].compile("sm_90").asm["ptx"])) == {"st.global.v4.b32"}


def test_layernorm_takes_float32_parameters():
    x, (gamma, beta) = noise(3, 8, dtype=torch.bfloat16), noise(2, 8)
    right = torch.nn.functional.layer_norm(x.double(), (8,), gamma.double(), beta.double(), 1e-6)
    flashinfer_cases.close(flashinfer.layernorm(x, gamma, beta), right)


def test_gradients_pass_through_a_norm_and_an_activation():
    inputs = [noise(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 4), (4,))]
    assert torch.autograd.gradcheck(lambda *each: flashinfer.silu_and_mul(flashinfer.gemma_rmsnorm(*each)), inputs)


def test_a_layer_compiles_as_one_graph():
    def layer(x, residual, weight):
        flashinfer.fused_add_rmsnorm(x, residual, weight)
        return flashinfer.silu_and_mul(flashinfer.rmsnorm(x, weight, out=x)), x, residual

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    found, right = (run(noise(2, 8), noise(2, 8).cos(), noise(8)) for run in (compiled, layer))
    torch.testing.assert_close(found, right, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: flashinfer.silu_and_mul(x[:, :3]), r"halves the last axis, but the input's shape is \[2, 3\]"),
        (lambda x: flashinfer.rmsnorm(x, torch.ones(1), out=x), r"in the shape \(4,\)"),
        (lambda x: flashinfer.rmsnorm(noise(2, 4), torch.ones(4), out=x[:1]), "The shape of out"),
        (lambda x: flashinfer.gemma_rmsnorm(noise(2, 4), torch.ones(4), out=x[:1]), "The shape of out"),
        (lambda x: flashinfer.silu_and_mul(noise(2, 8), x[:1]), "The shape of out"),
        (lambda x: sampling.top_k_sampling_from_probs(x, ints(1, 1, 1), ints(0, 1, 1)), "each of the 2 input rows"),
        (lambda x: flashinfer.fused_add_rmsnorm(x, torch.ones(4), torch.ones(4)), "must be like the input"),
        (lambda x: flashinfer.fused_add_rmsnorm(x, x, torch.ones(4)), "single memory location"),
        (lambda x: sampling.sampling_from_probs(x, return_valid=True), "does not support return_valid"),
        (lambda x: sampling.sampling_from_probs(x * torch.nan, check_nan=True), "has a NaN"),
        (lambda x: sampling.top_k_top_p_sampling_from_probs(x, 1, 1.0, None, "p_first"), "filter_apply_order"),
    ],
)
def test_a_bad_call_writes_nothing(call, message):
    with pytest.raises(FerruleError, match=message):
        call(x := torch.full((2, 4), 2.0))
    assert (x == 2).all()


@pytest.mark.parametrize(
    ("name", "arguments", "tokens"),
    [
        ("sampling_from_probs", (), {0, 1, 2, 3}),
        ("sampling_from_logits", (), {0, 1, 2, 3}),
        ("top_k_sampling_from_probs", (3,), {1, 2, 3}),
        ("top_p_sampling_from_probs", (0.5,), {2, 3}),
        ("min_p_sampling_from_probs", (0.45,), {1, 2, 3}),
        ("top_k_top_p_sampling_from_probs", (2, 0.5), {3}),  # 0.4 is over half of what top-k leaves
        ("top_k_top_p_sampling_from_probs", (2, 0.5, None, "joint"), {2, 3}),
        ("top_k_top_p_sampling_from_logits", (3, 0.75), {2, 3}),
        ("top_k_top_p_sampling_from_logits", (3, 0.75, None, "joint"), {1, 2, 3}),
    ],
)
@pytest.mark.usefixtures("in_torch")
def test_each_sampler_draws_the_tokens_that_its_filters_keep(name, arguments, tokens):
    probs = torch.tensor([0.1, 0.2, 0.3, 0.4]).repeat(200, 1)
    draw = functools.partial(getattr(sampling, name), probs.log() if "logits" in name else probs, *arguments)
    drawn = draw(seed=1, offset=4)
    assert set(drawn.tolist()) == tokens and drawn.dtype == torch.int32 and torch.equal(drawn, draw(seed=1, offset=4))


@pytest.mark.usefixtures("in_torch")
def test_sampling_with_temperatures_and_indices():
    logits, temperatures = torch.tensor([[0.0, 1.0], [2.0, 0.0]]), torch.tensor([0.5, 2.0])
    torch.testing.assert_close(sampling.softmax(logits, temperatures), (logits / temperatures[:, None]).softmax(1))
    torch.testing.assert_close(sampling.softmax(logits), logits.softmax(1))
    drawn = sampling.sampling_from_logits(logits, torch.tensor([1, 0] * 20), temperature=1e-3)
    assert drawn.tolist() == [0, 1] * 20 and drawn.dtype == torch.int64


@pytest.mark.usefixtures("in_torch")
def test_with_indices_a_filter_follows_its_input_row():
    probs = torch.tensor([[0.4, 0.6], [0.4, 0.6]])
    drawn = sampling.top_k_sampling_from_probs(probs, ints(1, 2), ints(1, 0).repeat(40), seed=0)
    assert set(drawn[0::2].tolist()) == {0, 1} and set(drawn[1::2].tolist()) == {1}


# Two requests of 7 and 3 keys, in pages of 4. The caches are NHD.
K, V = noise(2, 4, 4, 2, 16)
TABLE, LENGTHS, PAGING = torch.tensor([[2, 0], [3, -1]]).int(), ints(7, 3), (ints(0, 2, 3), ints(2, 0, 3), ints(3, 3))
WORKSPACE = torch.empty(1 << 16, dtype=torch.uint8)


def attended(q, counts, scale=0.25, values=V, **options):
    keys = [[cache[pages].flatten(0, 1)[:length] for cache in (K, values)] for pages, length in (([2, 0], 7), ([3], 3))]
    results = [reference.attention(x, *kv, scale, **options) for x, kv in zip(q.split(counts), keys, strict=True)]
    return tuple(torch.cat(each).float() for each in zip(*results, strict=True))


def test_a_graph_wrapper_as_engines_set_it_up():
    buffers = [torch.zeros(size, dtype=torch.int32) for size in (3, 8, 2)]
    wrapper, q = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(WORKSPACE, *buffers), noise(2, 4, 16)
    wrapper._backend = "fa2"
    wrapper._int_workspace_buffer = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)._int_workspace_buffer
    options = {"window_left": 4, "logits_soft_cap": 3.0, "sm_scale": 0.5, "data_type": torch.float32}
    with ferrule.settings(mode="deterministic"):
        flashinfer.fast_decode_plan(
            wrapper, None, *PAGING[1:], 4, 2, 16, 4, **options, global_override_indptr_cpu=ints(0, 2, 3, 9)
        )
        torch.testing.assert_close(wrapper.run(q, (K, V)), attended(q, [1, 1], 0.5, window=4, cap=3.0)[0])
    assert isinstance(wrapper, flashinfer.BatchDecodeWithPagedKVCacheWrapper) and wrapper.is_cuda_graph_enabled
    assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale) == (4, 3, 0.5)
    assert wrapper.resolved_backend == "triton" and "last_page_len" in inspect.signature(wrapper.plan).parameters


def test_after_a_capture_page_ids_are_checked_by_an_assertion():
    buffers = [torch.zeros(size, dtype=torch.int32) for size in (3, 8, 2)]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, "NHD", True, False, *buffers)
    plan = functools.partial(wrapper.plan, ints(1, 3, 4), last_page_len=PAGING[2], data_type=torch.float32)
    plan = functools.partial(plan, num_qo_heads=4, num_kv_heads=2, head_dim=16, page_size=4)
    plan(ints(1, 1, 1, 1))
    wrapper._graphs.captured_cache = len(K)
    plan(ints(-7, 2, 0, 3, 99))  # No request has the first or the last.
    for stray in (-1, len(K)):
        with pytest.raises(RuntimeError, match="outside the captured cache"):
            plan(ints(0, 2, stray, 3))
    torch.testing.assert_close(wrapper.run(q := noise(2, 4, 16), (K, V)), attended(q, [1, 1])[0])


def test_an_engines_batches_meet_no_tuning_and_no_new_binary():
    """Prompts of any length, and a graph that is captured on requests of one key."""
    cache, options = (torch.empty(4096, 1, 2, 64).half(),) * 2, {"backend": "fa2"}
    workspace, buffers = torch.empty(1 << 24, dtype=torch.uint8), [torch.zeros(size).int() for size in (2, 4096, 1)]
    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, **options)
    decode = ferrule.attention.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", True, False, *buffers, **options)
    with collecting("sm_90") as launches:
        for queries, keys in ((1, 1), (3, 300), (20, 4000), (4000, 4000)):
            prefill.plan(ints(0, queries), ints(0, keys), torch.arange(keys), ints(1), 4, 2, 64, 1, causal=True)
            prefill.run(torch.empty(queries, 4, 64).half(), cache)
        decode.plan(ints(0, 1), ints(0), ints(1), 4, 2, 64, 1)
        decode.run(torch.empty(1, 4, 64).half(), cache)
    attends = [launch for launch in launches if "ROWS" in launch.arguments]
    assert [launch.named("ROWS") for launch in attends] == [128] * 4 + [16]
    assert all(launch.named("load") < 0 for launch in attends)
    assert {launch.named("PARTS") for launch in launches if "PARTS" in launch.arguments} == {32}


def test_the_options_of_forward_replace_the_plans():
    wrapper, q = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE), noise(5, 4, 16)
    vectors = [each.clone() for each in (ints(0, 3, 5), *PAGING)]
    wrapper.begin_forward(*vectors, 4, 2, 16, 4, sm_scale=2.0, window_left=1, q_data_type=torch.float32)
    for vector, next_batch in zip(vectors, ([0, 1, 5], [0, 1, 3], [1, 1, 1], [2, 2]), strict=True):
        vector.copy_(ints(*next_batch))
    found = wrapper.forward_return_lse(q, (K, V), causal=True, sm_scale=0.5, logits_soft_cap=0.0, k_scale=3.0)
    torch.testing.assert_close(found, attended(q, [3, 2], 1.5, causal=True))
    with mock.patch.object(type(wrapper), "_adopt") as plan:
        torch.testing.assert_close(wrapper.forward(q, (K, V), causal=True), attended(q, [3, 2], causal=True)[0])
    assert wrapper._causal and not plan.called


def plan_by_the_module(wrapper, *args):
    """As SGLang does before a replay, once it has filled the buffers."""
    workspaces = wrapper._float_workspace_buffer, wrapper._int_workspace_buffer
    wrapper._cached_module.plan(*workspaces, wrapper._pin_memory_int_workspace_buffer, *args)


@pytest.mark.parametrize("masked", [False, True])
def test_a_prefill_graph_follows_its_module_and_keeps_the_options_of_forward(masked):
    buffers = [torch.zeros(size).int() for size in (3, 3, 8, 2)] + [torch.zeros(9).byte(), torch.zeros(3).int()]
    wrapper, q = (
        flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, "NHD", True, *buffers, "fa2"),
        noise(5, 4, 16),
    )
    assert wrapper._cached_module is None and wrapper._backend == "fa2"
    options = {"custom_mask": torch.ones(5, dtype=torch.bool) if masked else None, "q_data_type": torch.float32}
    wrapper.begin_forward(ints(0, 1, 5), ints(0, 1, 2), ints(1, 1), ints(1, 1), 4, 2, 16, 4, **options)
    with ferrule.settings(mode="deterministic"):
        wrapper.forward(q, (K, V), causal=not masked, logits_soft_cap=3.0)
        wrapper._graphs.captured_queries, wrapper._graphs.captured_cache = len(q), len(K)
        wrapper._window_left, wrapper._paged_kv_indices_buf[:3] = -1, PAGING[1]
        causal = [torch.ones(rows, keys).tril(keys - rows).flatten() for rows, keys in ((3, 7), (2, 3))]
        wrapper._custom_mask_buf[:4] = flashinfer.segment_packbits(torch.cat(causal), ints(0, 21, 27), "little")[0]
        plan_by_the_module(
            wrapper, ints(0, 3, 5), PAGING[0], LENGTHS, 5, 2, 4, 2, 4, True, 16, 16, False, -1, -1, False, 0
        )
        torch.testing.assert_close(wrapper.run(q, (K, V)), attended(q, [3, 2], causal=True, cap=3.0)[0])
    with pytest.raises(FerruleError, match="has been captured"):
        wrapper.forward(q, (K, V), window_left=2)
    with pytest.raises(FerruleError, match="_window_left cannot be set to 2"):
        wrapper._window_left = 2


def test_an_mla_graph_follows_its_module():
    buffers, q, cache = [torch.zeros(size).int() for size in (3, 3, 8, 2)], noise(2, 4, 32), K.flatten(2)
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(WORKSPACE, True, *buffers)
    wrapper.plan(ints(0, 1, 2), ints(0, 1, 2), ints(1, 1), ints(1, 1), 4, 16, 16, 4, False, 0.5, q.dtype, q.dtype)
    wrapper.plan, wrapper._causal, wrapper._sm_scale, wrapper._kv_indices_buf[:3] = None, False, 0.5, PAGING[1]
    wrapper._graphs.captured_cache = len(cache)
    plan_by_the_module(wrapper, ints(0, 1, 2), ints(0, 2, 3, 0), LENGTHS, 4, 16, False)
    keys = cache[[2, 0]].flatten(0, 1)[:7], cache[3, :3]
    right = torch.stack([(0.5 * x @ k.T).softmax(1) @ k[:, :16] for x, k in zip(q, keys, strict=True)])
    torch.testing.assert_close(wrapper.run(query=q, kv_cache=cache), right)


def test_options_by_position_have_flashinfers_order():
    q, sizes, dtypes = noise(2, 4, 16), (4, 2, 16, 4), [torch.float32] * 3
    scaled, plain = attended(q, [1, 1], 0.5, window=4, cap=3.0)[0], attended(q, [1, 1])[0]
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE)
    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
    decode.plan(*PAGING, *sizes, "NONE", 4, 3.0, *dtypes, None, 0.5, None, None, True, None, LENGTHS, window_right=-1)
    prefill.plan(ints(0, 1, 2), *PAGING, *sizes, 16, None, None, True, "NONE", False, 0.5, 4, 3.0, None, None, *dtypes)
    for wrapper, leading in ((decode, ("NONE", None)), (prefill, (True, "NONE", False))):
        torch.testing.assert_close(wrapper.run(q, (K, V)), scaled)
        torch.testing.assert_close(wrapper.forward(q, (K, V)), plain)
        torch.testing.assert_close(wrapper.forward(q, (K, V), *leading, None, 2.0, 4, 3.0, 0.5), 2 * scaled)
        wrapper.end_forward()
    flashinfer.fast_decode_plan(decode, *PAGING, *sizes, "NONE", 4, 3.0, *dtypes, 0.5)
    torch.testing.assert_close(decode.run(q, (K, V)), scaled)
    with pytest.raises(FerruleError, match="pos_encoding_mode was passed both"):
        decode.forward(q, (K, V), "NONE", pos_encoding_mode="NONE")

    ragged, keys = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE), (K.flatten(0, 1), V.flatten(0, 1))
    ragged.plan(ints(0, 2), ints(0, 16), 4, 2, 16, 16, None, None, True, "NONE", False, 4, 3.0, 0.5, 1, 1e4, *dtypes)
    right = reference.attention(q, *keys, 0.5, causal=True, window=4, cap=3.0)[0].float()
    torch.testing.assert_close(ragged.run(q, *keys), right)
    torch.testing.assert_close(ragged.forward(q, *keys, True, "NONE", False, 4, 3.0, 0.5), right)


def test_trtllms_dtypes_and_query_counts():
    q, out = noise(2, 4, 16), torch.empty(2, 4, 16, dtype=torch.float16)
    decode = functools.partial(flashinfer.decode.trtllm_batch_decode_with_kv_cache, kv_layout="NHD")
    decode(q, (K, V), WORKSPACE, TABLE, LENGTHS.to(torch.uint32), 7, 0.25, out=out)
    torch.testing.assert_close(out, attended(q, [1, 1])[0].half())
    with pytest.raises(FerruleError, match="query has 6 rows, but there are 2 requests"):
        decode(noise(6, 4, 16), (K, V), WORKSPACE, TABLE, LENGTHS, 7, q_len_per_req=2)


@pytest.mark.parametrize("queries", [1, 2])
def test_trtllms_decode(queries):
    q, sinks, cache = noise(2 * queries, 4, 16), noise(4), torch.stack([K, V], 1).transpose(2, 3)
    decode = functools.partial(flashinfer.decode.trtllm_batch_decode_with_kv_cache, q_len_per_req=queries)
    batch = WORKSPACE, TABLE, LENGTHS, 7
    out, lse = attended(q, [queries] * 2, 0.5, causal=True, window=3, sinks=sinks)
    found = decode(q, cache, *batch, 0.5, 2.0, 3, sinks=sinks, return_lse=True, backend="auto", o_sf_scale=None)
    torch.testing.assert_close(found, (2 * out, lse))
    found = decode(q, cache, *batch, torch.tensor(0.5), torch.tensor([2.0]), 3, sinks=sinks, return_lse=True)
    torch.testing.assert_close(found, (2 * out, lse))
    torch.testing.assert_close(decode(q, cache[:, :1], *batch), attended(q, [queries] * 2, 1.0, K, causal=True)[0])
    with pytest.raises(NotImplementedError, match="does not support mask"):
        decode(q, cache, *batch, mask=torch.zeros(1))


@pytest.mark.parametrize("causal", [True, False])
def test_trtllms_prefill(causal):
    q, out = noise(5, 4, 16), torch.empty(5, 4, 16)
    batch = WORKSPACE, TABLE, LENGTHS, 3, 7, 0.25, 1.0, 2, ints(0, 3, 5), ints(0, 7, 10)
    flashinfer.prefill.trtllm_batch_context_with_kv_cache(q, (K, V), *batch, out=out, kv_layout="NHD", causal=causal)
    torch.testing.assert_close(out, attended(q, [3, 2], causal=causal)[0])


def test_helpers_for_numbers_and_tensors():
    assert [utils.next_positive_power_of_2(x) for x in (-1, 0, 1, 4, 5)] == [1, 1, 1, 4, 8]
    assert [utils.last_positive_power_of_2(x) for x in (0, 1, 3, 4, 5)] == [0, 1, 2, 4, 4]
    assert (utils.ceil_div(9, 4), utils.round_up(9, 4), utils.MaskMode.CUSTOM.value) == (3, 12, 2)
    assert utils.version_at_least("2.10.0+cu128", "2.9") and not utils.version_at_least("2.9", "2.10")
    assert utils.canonicalize_torch_dtype("half") is torch.float16 and not utils.is_float8(K)
    torch.testing.assert_close(utils.get_indptr(LENGTHS), torch.tensor([0, 7, 10]))
    assert utils.get_shuffle_matrix_a_row_indices(torch.empty(32, 1), 128)[:10].tolist() == [*range(0, 32, 4), 1, 5]
    utils.check_shape_dtype_device(LENGTHS, [2], torch.int32, None, "lengths")
    with pytest.raises(ValueError, match="The shape of lengths"):
        utils.check_shape_dtype_device(LENGTHS, [3], None, None, "lengths")


def test_helpers_for_devices():
    assert utils.get_compute_capability("sm_121") == (12, 1)
    supported = {name for name in utils.__all__ if name.startswith("is_sm") and getattr(utils, name)("sm_121")}
    assert supported == {"is_sm120f_supported", "is_sm121a_supported", "is_sm12x_supported"}
    assert utils.device_support_pdl("sm_90") and not utils.resolve_enable_pdl(None, torch.device("cpu"))
    assert utils.get_device_index(torch.device("cuda", 3)) == 3
    with pytest.raises(utils.GPUArchitectureError, match="must be an NVIDIA GPU"):
        utils.get_device_sm_count(torch.device("cpu"))
