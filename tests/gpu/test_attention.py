"""Attention on a GPU: every mode against float64 and FlashInfer, and what needs real streams and graphs."""

import pytest
import torch

import ferrule
from ferrule import attention
from ferrule.attention import kernel_configs, resources
from ferrule.cli.families import back_ends
from tests.attention import helpers, huge, serving
from tests.attention.cases import BRAIN, E4M3, Batch, Case, check, modes

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_config")]

MODES = modes(grow=9, dims=128)
MANY = ((300, 300), (0, 9), (1, 0), (130, 50), (1, 3000), *((40 + each, 37 * each) for each in range(40)))
LARGE = Case("paged", MANY, heads=(12, 4), dims=(128, 128), page=16, dtype=BRAIN, mask="causal")
LATENT = Case(
    "mla", ((1, 5000), (1, 0), *((1, 1 + 13 * each) for each in range(150))), (16, 1), (512, 64), 16, dtype=BRAIN
)
HOPPER = {
    "causal": LARGE,
    "ragged heads of 64": LARGE.but(kind="ragged", dims=(64, 64), mask="none", layout="HND", dtype=torch.float16),
    "192 and 128, a window": LARGE.but(dims=(192, 128), page=5, window=100, split=30),
    "256, a cap": LARGE.but(dims=(256, 256), page=1, cap=3.0, layout="HND", form="joined"),
    "ALiBi, one long request": LARGE.but(lengths=((70, 9000),), positions="ALIBI", page=512),
    "MLA": LATENT.but(scales=(1.0, 0.5, 0.5)),
    "MLA, causal with 128 heads": LATENT.but(lengths=((3, 700), (2, 1)), heads=(128, 1), mask="causal", page=1),
}


@pytest.fixture
def hopper():
    if "hopper" not in attention.backend_choice.choose.supported():
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("name", HOPPER)
def test_hopper(name, hopper):
    assert check(HOPPER[name], "auto", "cuda").resolved_backend == "hopper"


@pytest.mark.parametrize("name", MODES)
def test_a_mode(name):
    check(MODES[name], "triton", "cuda")


@pytest.mark.parametrize("case", [LARGE.but(dims=(256, 256)), LATENT.but(kv_dtype=E4M3, scales=(1.0, 0.5, 2.0))])
def test_the_widest_heads(case):
    check(case, "triton", "cuda")


@pytest.mark.parametrize("backend", ["hopper", "triton", "torch"])
@pytest.mark.parametrize("name", ["causal", "192 and 128, a window", "256, a cap", "ALiBi, one long request", "MLA"])
def test_huge_scores(name, backend, request):
    """Whole and in unequal splits. The options are those of `test_hopper`, whose binaries serve again."""
    if backend == "hopper":
        request.getfixturevalue("hopper")
    case = HOPPER[name].but(scales=(1.0, 1.0, 1.0), lengths=((1 if name == "MLA" else 70, 1100),))
    for pages in (10_000, 512 // case.page):
        # In smaller scores, ALiBi's biases would still count.
        for score in (1e15, -1e15) if case.positions == "ALIBI" else huge.SCORES:
            huge.equal_scores(case.but(split=pages, cap=case.cap and 0.7), score, backend, "cuda")
        if name == "causal":
            huge.mixed_scores(case.but(split=pages), backend, "cuda")


def test_huge_scores_in_decoding_and_merges():
    case = MODES["decode, float32"].but(lengths=((1, 81),), split=20)
    huge.neighbouring_scores(case, "triton", "cuda")
    for score in huge.SCORES:
        huge.equal_scores(case, score, "triton", "cuda")
        huge.merging(score, "triton", "cuda")


@pytest.mark.parametrize("settings", [{"mode": "deterministic"}, {"batch_invariant": True}, {"mode": "tune"}], ids=str)
def test_a_config_that_is_too_large_is_passed_over(settings, monkeypatch):
    """Without the estimate, MLA's first config needs more shared memory than any GPU has."""
    monkeypatch.setattr(resources, "is_promising", lambda *_: True)
    with ferrule.settings(**settings):
        check(LATENT.but(lengths=((1, 700),), heads=(64, 1), page=8), "triton", "cuda")
    assert kernel_configs.tuned_attend.best_config is not kernel_configs._CONFIGS[64][0]


@pytest.mark.parametrize("case", [LARGE, LARGE.but(kind="ragged", dims=(256, 256))], ids=lambda case: case.kind)
def test_the_smallest_config(case, monkeypatch):
    monkeypatch.setattr(resources, "is_promising", lambda *_: False)
    check(case, "triton", "cuda")
    assert kernel_configs.tuned_attend.best_config.num_stages == 1


def test_doctor_names_the_back_end_that_prefill_gets():
    batch, lines = Batch(LARGE.but(lengths=((300, 300),)), "cuda"), back_ends(ferrule.device())
    table = [line.split() for line in lines]
    assert ["attention,", "prefill", batch.plan(batch.wrapper()).resolved_backend] in table
    assert ["generated,", "GPU", "triton"] in table


def test_the_torch_back_end():
    for case in MODES.values():
        check(case, "torch", "cuda")


@pytest.mark.parametrize(
    "case", [LARGE, LARGE.but(kind="decode", lengths=((1, 5000), (1, 70))), LATENT], ids=lambda c: c.kind
)
def test_a_tuned_call_guards_only_what_it_writes(case):
    """The tuner warns of a config that disagrees, and of copies past the budget, as that of the cache would be."""
    batch = Batch(case, "cuda", pages=20_000)
    wrapper = batch.plan(batch.wrapper(backend="triton"))
    kernel_configs.tuned_attend.cache.clear()
    with ferrule.settings(snapshot_budget=64 << 20, host_snapshot_budget=0):
        batch.require(*batch.run(wrapper))
    assert len(kernel_configs.tuned_attend.configs_timings) > 1


def test_what_hopper_cannot_take_at_run_time(hopper):
    batch = Batch(LARGE, "cuda")
    q, cache = batch.operands()
    shifted = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    batch.require(*batch.plan(batch.wrapper()).run(shifted, cache, return_lse=True))
    with pytest.raises(ferrule.FerruleError, match="multiple of 16 bytes"):
        batch.plan(batch.wrapper(backend="hopper")).run(shifted, cache)


@pytest.mark.parametrize("kind", ["decode", "paged"])
def test_pages_past_two_billion_elements(kind):
    batch = Batch(LARGE.but(kind=kind, lengths=((1 if kind == "decode" else 70, 100),), form="joined"), "cuda")
    (args, options), (q, cache) = batch.plan_arguments(), batch.operands()
    far = 2**32 // cache[0].numel()
    huge = cache.new_empty(far + len(cache), *cache.shape[1:])
    huge[far:] = cache
    wrapper = batch.wrapper()
    wrapper.plan(*(each + far if each is batch.indices else each for each in args), **options)
    batch.require(*wrapper.run(q, huge, return_lse=True))


def capture(wrapper, run):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


@pytest.mark.parametrize(
    "case",
    [
        LARGE.but(kind="decode", page=4),
        LARGE.but(heads=(64, 4), page=4),
        LARGE.but(mask="bool", page=4),
        LATENT.but(page=4),
    ],
    ids=lambda case: f"{case.kind} {case.mask}",
)
def test_replays_follow_later_plans(case):
    wrapper = serving.replaying(case, "cuda", "auto", capture)
    outside = Batch(case.but(lengths=((1, 1500),)), "cuda", pages=10 * serving.PAGES)
    with pytest.raises(ferrule.FerruleError, match=f"a captured run was given {serving.PAGES}"):
        outside.plan(wrapper)


def test_a_graph_of_a_plain_wrapper_keeps_its_plan():
    first, later = (Batch(LARGE.but(kind="decode", lengths=((1, keys),)), "cuda") for keys in (900, 850))
    wrapper, operands, results = first.plan(first.wrapper()), first.operands(), []
    wrapper.run(*operands, return_lse=True)
    replay = capture(wrapper, lambda: results.extend(wrapper.run(*operands, return_lse=True)))
    for _ in range(2):  # the second table would take the memory of the captured one
        later.plan(wrapper)
    replay()
    first.require(*results)


def test_one_request_in_a_graph():
    batch = Batch(LARGE.but(kind="ragged", lengths=((1, 900),), mask="none"), "cuda")
    q, k, v = batch.operands()
    attention.single_decode_with_kv_cache(q[0], k, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = attention.single_decode_with_kv_cache(q[0], k, v, return_lse=True)
    graph.replay()
    batch.require(out[None], lse[None])


@pytest.mark.parametrize("case", [LARGE.but(kind="decode"), LARGE, LATENT], ids=lambda case: case.kind)
def test_one_request_alone_and_among_63_others(case):
    queries = 50 if case.kind == "paged" else 1
    batch = Batch(case.but(lengths=((queries, 5000), *((1, 1 + 91 * each) for each in range(63)))), "cuda")
    (args, options), operands = batch.plan_arguments(), batch.operands()
    indices = next(place for place, each in enumerate(args) if each is batch.indices)
    first = [*(each[:2] for each in args[:indices]), batch.indices, args[indices + 1][:1], *args[indices + 2 :]]
    own = 2 if case.kind == "mla" else 1
    with ferrule.settings(batch_invariant=True, mode="tune"):
        together = batch.run(wrapper := batch.plan(batch.wrapper(workspace=1 << 25)))
        wrapper.plan(*first, **options)
        alone = wrapper.run(*(x[:queries] for x in operands[:own]), *operands[own:], return_lse=True)
    batch.require(*together)
    assert all(torch.equal(a, b[:queries]) for a, b in zip(alone, together, strict=True))


def test_dependent_launches_keep_their_order():
    """Each layer's queries are the last one's output, and all share a workspace."""
    batch = Batch(LARGE.but(kind="decode", lengths=((1, 2000),)), "cuda")
    wrapper, (q, cache) = batch.plan(batch.wrapper()), batch.operands()

    def chain(pdl):
        x = q
        for _ in range(200):
            x = wrapper.run(x, cache, q_scale=30.0, enable_pdl=pdl)
        return x

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = chain(False)
        chain(None)
        torch.cuda._sleep(20_000_000)  # so that the launches are queued back to back
        assert torch.equal(chain(None), expected)


def test_inductor():
    serving.compiling("cuda", "auto", "inductor")


def test_the_small_operations():
    helpers.merging("cuda", "auto")
    helpers.rotary("cuda", "auto")
    helpers.rotary("cuda", "auto", 12, True)
    for changes in helpers.APPENDS:
        helpers.appending("cuda", "auto", **changes)


@pytest.mark.parametrize(("request_", "position", "page"), [(0, 4, 1), (1, 0, 1), (0, 0, 2)])
def test_appending_a_token_with_no_page_fails_an_assertion(request_, position, page, run_python):
    """In a process of its own, whose context the assertion ruins."""
    source = f"""
        import torch
        from ferrule import attention

        torch.set_default_device("cuda")
        cache, token = torch.zeros(2, 2, 4, 1, 8), torch.ones(1, 1, 8)
        table = torch.tensor([{page}]), torch.tensor([0, 1]), torch.tensor([4])
        for request in (-1, {request_}):
            indices = torch.tensor([request]), torch.tensor([{position}])
            attention.append_paged_kv_cache(token, token, *indices, cache, *table)
            print("request", request, "wrote", cache.count_nonzero().item(), flush=True)
    """
    done = run_python(source, check=False)
    assert done.returncode and "device-side assert" in done.stderr
    assert "request -1 wrote 0" in done.stdout and done.stdout.count("wrote") == 1
    assert "an appended token has no page" in done.stdout + done.stderr


# FlashInfer builds a library for each dtype, head dim and kind of score, so these share few.
PLAIN = LARGE.but(lengths=((300, 300), (1, 3000), (40, 77)))
ROTATED = PLAIN.but(dims=(64, 64), dtype=torch.float16, positions="ROPE_LLAMA", rope=(2.0, 5e5), window=200, cap=5.0)
BIASED = PLAIN.but(dims=(64, 64), dtype=torch.float16, positions="ALIBI", kv_dtype=E4M3, scales=(1.5, 0.5, 2.0))
DECODING = {"kind": "decode", "lengths": ((1, 3000), (1, 77))}
SHARED = {
    "decode": PLAIN.but(**DECODING, form="joined", layout="HND"),
    "causal": PLAIN.but(page=1, form="bare joined"),
    "ragged": PLAIN.but(kind="ragged", mask="none"),
    "a bool mask": PLAIN.but(mask="bool"),
    "a packed mask": PLAIN.but(mask="packed", lengths=((40, 77),)),
    "items": PLAIN.but(mask="items", lengths=((300, 300), (77, 77))),
    "RoPE, a window and a cap": ROTATED,
    "the same in decoding": ROTATED.but(**DECODING),
    "ALiBi and FP8": BIASED,
    "ALiBi and FP8 in decoding": BIASED.but(**DECODING),
    "MLA": LATENT.but(lengths=((2, 3000), (1, 77)), mask="causal"),
}


@pytest.mark.parametrize("name", SHARED)
def test_flashinfer_agrees(name):
    flashinfer, batch = pytest.importorskip("flashinfer"), Batch(SHARED[name].but(sm_scale=0.1), "cuda")
    for pool in getattr(batch, "pools", ()):  # which need not ignore a stale NaN
        pool.copy_(pool.float().nan_to_num())
    options = {"use_tensor_cores": True} if batch.case.kind == "decode" else {}
    theirs = batch.run(batch.plan(batch.wrapper(flashinfer, 1 << 28, backend="fa2", **options)))
    out, lse = batch.run(batch.plan(batch.wrapper(**options)))
    torch.testing.assert_close(out, theirs[0], atol=0.03, rtol=0.02)
    torch.testing.assert_close(lse, theirs[1], atol=0.02, rtol=1e-4)


def test_flashinfers_small_operations_agree():
    flashinfer, batch = pytest.importorskip("flashinfer"), Batch(PLAIN.but(form="joined"), "cuda")
    k, v, lengths = batch.k, batch.v, torch.tensor(batch.keys, dtype=torch.int32, device="cuda")
    starts, logs = attention.get_indptr(lengths), torch.randn(k.shape[:2], device="cuda")

    def results(library):
        cache = torch.zeros_like(batch.operands()[1])
        places = library.get_batch_indices_positions(starts, lengths, len(k))
        library.append_paged_kv_cache(k, v, *places, cache, batch.indices, batch.kv_indptr, batch.last)
        return (
            *(cache, places, library.apply_rope(k, v, starts, lengths, 64, True)),
            library.merge_state(k, logs, v, -logs),
            library.merge_states(torch.stack([k, v], 1), torch.stack([logs, 2 * logs], 1)),
            library.segment_packbits(logs.flatten()[: len(k)] > 0, starts, "little"),
        )

    torch.testing.assert_close(results(attention), results(flashinfer), atol=0.02, rtol=0.01)
