"""Graph mode, torch.compile and the example."""

import io
import runpy
import sys

import pytest
import torch

import ferrule
from ferrule import attention

from . import serving
from .cases import Batch, Case

SMALL = Case("decode", (), heads=(2, 1))


def keep_the_first_launches(wrapper, run):
    """As a CUDA graph does: later plans reach them only through memory."""
    first = wrapper._plan

    def replay():
        latest, wrapper._plan = wrapper._plan, first
        run()
        wrapper._plan = latest

    return replay


@pytest.mark.parametrize(
    "changes",
    [{}, {"kind": "paged", "mask": "bool"}, {"kind": "ragged", "mask": "items"}, {"kind": "mla", "mask": "causal"}],
    ids=str,
)
def test_the_first_launches_follow_later_plans(changes):
    serving.replaying(SMALL.but(**changes), "cpu", "triton", keep_the_first_launches)


def graph_wrapper(lengths, **changes):
    batch = Batch(Case("paged", lengths, **changes))
    buffers = serving.buffers("paged", "cpu")
    return batch, batch.plan(batch.wrapper(use_cuda_graph=True, **buffers)), buffers


def test_the_callers_buffers_are_filled():
    batch, wrapper, buffers = graph_wrapper(((2, 9), (1, 4)))
    assert wrapper.is_cuda_graph_enabled and buffers["qo_indptr_buf"].tolist() == [0, 2, 3]
    assert torch.equal(buffers["paged_kv_indices_buf"][:4], batch.indices)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": ((2, 9), (2, 4))}, "needs 4 queries, and the wrapper's first plan made room for 3"),
        ({"lengths": ((1, 1),) * 3}, "needs 4 entries in qo_indptr_buf, which has 3"),
        ({"lengths": ((1, 2000),)}, "needs 500 entries in paged_kv_indices_buf, which has 400"),
        ({"window": 5}, "window went from -1 to 5"),
        ({"split": 5}, "split went from None to 20"),
    ],
)
def test_a_plan_that_a_graph_could_not_follow_changes_nothing(changes, message):
    batch, wrapper, buffers = graph_wrapper(((2, 9), (1, 4)))
    with pytest.raises(ferrule.FerruleError, match=message):
        Batch(batch.case.but(**changes)).plan(wrapper)
    assert buffers["qo_indptr_buf"].tolist() == [0, 2, 3]
    batch.require(*batch.run(wrapper))


def test_a_graph_keeps_its_queries_per_request_though_the_first_batch_is_empty():
    batch = Batch(SMALL.but(lengths=((4, 140),)))
    args, options = batch.plan_arguments()
    with torch.inference_mode():
        wrapper = batch.wrapper(use_cuda_graph=True, backend="triton", **serving.buffers("decode", "cpu"))
    wrapper.plan([0], [], [], *args[3:], **options)
    batch.require(*batch.run(batch.plan(wrapper)))
    assert wrapper._plan.frame.tile_rows == 8
    with pytest.raises(ferrule.FerruleError, match="q_len_per_req went from 4 to 5"):
        batch.plan(wrapper, q_len_per_req=5)
    with ferrule.settings(batch_invariant=True), pytest.raises(ferrule.FerruleError, match="batch_invariant went"):
        batch.plan(wrapper)


def test_a_graphs_fixed_split_must_fit_the_workspace():
    batch = Batch(SMALL.but(lengths=((1, 8),), split=1))
    options = {"workspace": 2 * 2 * 18 * 4, "use_cuda_graph": True, "backend": "triton"}
    wrapper = batch.plan(batch.wrapper(**options, **serving.buffers("decode", "cpu")))
    with pytest.raises(ferrule.FerruleError, match=r"needs 3 split parts, .* room for 2"):
        Batch(batch.case.but(lengths=((1, 9),))).plan(wrapper)


def test_torchs_default_device_plays_no_part():
    batch, wrapper, _ = graph_wrapper(((2, 9),), mask="bool")
    (args, options), operands = batch.plan_arguments(), batch.operands()
    with torch.device("meta"):
        wrapper.plan(*args, **options)
        results, packed = wrapper.run_return_lse(*operands), attention.packbits(batch.masks[0])
    batch.require(*results)
    assert torch.equal(packed, attention.packbits(batch.masks[0]))


def test_graph_mode_needs_its_buffers():
    with pytest.raises(ferrule.FerruleError, match="paged_kv_indptr_buffer must be a dense vector"):
        attention.BatchDecodeWithPagedKVCacheWrapper(torch.empty(0), use_cuda_graph=True)


def test_run_is_traced_once_for_all_plans():
    serving.compiling("cpu", "torch", "aot_eager")


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_run_follows_later_plans(strict):
    first, later = (Batch(Case("decode", ((1, keys),)), pages=9) for keys in (9, 14))
    wrapper = first.plan(first.wrapper())

    class Layer(torch.nn.Module):
        def forward(self, q, cache):
            return wrapper.run(q, cache, return_lse=True)

    Layer()(*first.operands())
    torch.export.save(torch.export.export(Layer(), first.operands(), strict=strict), file := io.BytesIO())
    program = torch.export.load(file).module()
    later.plan(wrapper)
    later.require(*program(*later.operands()))
    Batch(later.case.but(window=3), pages=9).plan(wrapper)  # as another wrapper with this number might be
    with pytest.raises(ferrule.FerruleError, match="window is -1, but its wrapper's plan has 3"):
        program(*later.operands())


@pytest.mark.parametrize("kind", ["decode", "paged", "ragged", "mla"])
def test_a_run_without_options(kind):
    batch = Batch(Case(kind, ((1, 9),), heads=(2, 1), sm_scale=0.3))
    wrapper, (_, lse) = batch.plan(batch.wrapper()), batch.expected()
    for _ in range(2):
        batch.require(wrapper.run(*batch.operands()), lse.float())
    batch.require(*wrapper.run_return_lse(*batch.operands()))


def test_plan_inside_a_compiled_function():
    batch = Batch(Case("decode", ((1, 9),)))
    wrapper, (args, options) = batch.wrapper(), batch.plan_arguments()

    @torch.compile(backend="eager")
    def step(q, cache):
        wrapper.plan(*args, **options)
        return wrapper.run(q, cache, return_lse=True)

    batch.require(*step(*batch.operands()))


@pytest.mark.services
def test_gpt2_over_pages_gives_transformers_tokens(gpt2, pytestconfig, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["paged_gpt2.py", "Thank you very", "One, two, three, four, five,", "--tokens", "7"]
    )
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "paged_gpt2.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("'Thank you very much") and "six, seven, eight" in lines[1] and len(lines) == 3
