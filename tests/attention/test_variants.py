"""The score and mask hooks, and what their parameters cost at launch."""

import dataclasses
import math

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.attention import kernel_groups, variants
from ferrule.attention.portable_kernel import attend
from ferrule.attention.variants import LOG2_E, pack_int, unpack_int
from ferrule.hardware.runtime import parse_target
from ferrule.launch.launcher import make_request
from ferrule.launch.plans import LaunchPlan
from ferrule.triton_api import portable
from tests.launch.helpers import library_calls, python_calls
from tests.targets import pretending

from .cases import Batch, Case

EVERY_MOD = Case("paged", ((70, 70),), dims=(64, 64), page=16, mask="causal", window=9, cap=2.0, positions="ALIBI")


@triton.jit
def key_bias(scores, block, context, args):
    return scores + tl.load(args[0] + block.keys, block.live, 0.0) * LOG2_E


@dataclasses.dataclass
class KeyBias(variants.ScoreMod):
    biases: torch.Tensor
    function = key_bias

    def arguments(self):
        return (self.biases,)

    def on_torch(self, scores, block):
        return scores + self.biases[block.keys]


@triton.jit
def dilated(block, context, args):
    return (context.rows.positions[:, None] - block.keys) % unpack_int(args[0]) == 0


@dataclasses.dataclass
class Dilated(variants.MaskMod):
    step: int
    function = dilated

    def arguments(self):
        return (pack_int(self.step),)

    def on_torch(self, block):
        return (block.positions - block.keys) % self.step == 0


@pytest.fixture
def biases(monkeypatch):
    """Every plan gets two mods that ferrule lacks, after its own."""
    biases, built_in = torch.linspace(-2, 2, 200), variants.variant_of

    def extended(problem):
        variant = built_in(problem)
        return variant._replace(scores=(*variant.scores, KeyBias(biases)), masks=(*variant.masks, Dilated(3)))

    monkeypatch.setattr(variants, "variant_of", extended)
    return biases


def first_launch(case, backend):
    batch = Batch(case)
    with pretending("sm_90") as launches:
        batch.run(batch.plan(batch.wrapper(backend=backend)))
    return launches[0]


def disk_key(launch):
    options = launch.kwargs | launch.configs("sm_90")[0].all_kwargs()
    return make_request(launch.kernel.fn, launch.args, options, parse_target("sm_90")).disk_key


@pytest.mark.versions
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_new_mods_compose_with_the_built_in_ones(backend, biases):
    batch = Batch(Case("ragged", ((40, 200),), (2, 1), mask="causal", cap=2.0, split=128, dtype=torch.float32))
    distances = torch.arange(160, 200)[:, None] - torch.arange(200)
    scores = 2 * torch.tanh(batch.q.transpose(0, 1) @ batch.k[:, 0].T * batch.sm_scale / 2) + biases
    scores = scores.masked_fill((distances < 0) | (distances % 3 != 0), -math.inf)
    expected = (scores.softmax(-1) @ batch.v[:, 0]).transpose(0, 1), scores.logsumexp(-1).T / math.log(2)
    batch.require(*batch.run(batch.plan(batch.wrapper(backend=backend))), expected)


@pytest.mark.versions
@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_new_mods_compile_for_both_kernels(backend, biases):
    launch = first_launch(EVERY_MOD.but(cap=None, positions="NONE"), backend)
    assert "rem.s32" in launch.compile("sm_90").asm["ptx"]


def test_an_edited_mod_gets_a_new_binary(biases, monkeypatch):
    before = disk_key(first_launch(EVERY_MOD, "triton"))
    edited = triton.jit(dilated.fn)
    edited._unsafe_update_src(edited.src.replace("== 0", "== 1"))
    monkeypatch.setattr(Dilated, "function", edited)
    assert disk_key(first_launch(EVERY_MOD, "triton")) != before


@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_other_batches_windows_and_caps_share_one_binary(backend):
    cases = [
        EVERY_MOD.but(lengths=((70, keys),) * requests, window=window, cap=cap)
        for keys, requests, window, cap in [(70, 1, 0, 1.0), (96, 2, 1, 2.0), (700, 16, 16, 16.0), (71, 3, 2**31, 0.3)]
    ]
    assert len({disk_key(first_launch(case, backend)) for case in cases}) == 1


def test_the_kernels_take_the_groups_fields_in_order():
    hopper = first_launch(EVERY_MOD, "hopper").kernel.fn
    names = ["score_args", "mask_args", *kernel_groups.Mods._fields]
    for group in (
        "QueryStrides",
        "CacheStrides",
        "OutputLayout",
        "PlanSizes",
        "Paging",
        "HeadShape",
        "Addressing",
        "Widening",
    ):
        names += getattr(kernel_groups, group)._fields
    assert attend.arg_names[18:-5] == names and attend.arg_names[:-1] == hopper.arg_names[:-2]


@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_a_warm_launch_runs_no_python(backend, standin):
    launch = first_launch(EVERY_MOD.but(cap=None), backend)
    args = [standin.to_gpu(each) if isinstance(each, torch.Tensor) else each for each in launch.args]
    plan = LaunchPlan(0)
    plan.launch(launch.kernel, (1,), *args, **launch.kwargs)
    prepared = plan.assemble()
    with ferrule.settings(mode="deterministic"):
        prepared(), prepared()
        with python_calls() as calls:
            prepared()
    assert not library_calls(calls) and len(standin.take()) == 3


def test_a_compile_worker_needs_no_pytorch(tmp_path, run_python):
    kernels = [first_launch(EVERY_MOD, backend).kernel.fn for backend in ("triton", "hopper")]
    (file := tmp_path / "kernels").write_bytes(portable.dumps(kernels))
    source = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb')); print('torch' in sys.modules)"
    assert run_python(source, file).stdout == "False\n"
