"""Back ends and binaries for GPUs that are absent."""

import pytest
import triton

import ferrule
from ferrule.attention.portable import attend
from ferrule.tune.effects import RAW, effects_of
from tests.targets import pretending

from .cases import BRAIN, E4M3, Batch, Case

PREFILL = Case("paged", ((70, 70),), dims=(128, 128), page=16, mask="causal", dtype=BRAIN)
DECODE = PREFILL.but(kind="decode", lengths=((1, 600),))
LATENT = Case("mla", ((1, 70),), (64, 1), (512, 64), 16)
only_gluon_3_6 = pytest.mark.skipif(
    not triton.__version__.startswith("3.6."), reason="Hopper's kernel needs Triton 3.6"
)


@pytest.mark.parametrize(
    ("target", "case"),
    [
        pytest.param("sm_80", DECODE.but(kv_dtype=E4M3, positions="ALIBI", cap=2.0), marks=pytest.mark.versions),
        ("sm_86", LATENT),
        ("sm_100", PREFILL.but(mask="items", window=9)),
        ("gfx942", DECODE.but(dims=(256, 256), positions="ROPE_LLAMA")),
        pytest.param("sm_90", PREFILL.but(dims=(192, 128)), marks=only_gluon_3_6),
        pytest.param("sm_90", LATENT, marks=only_gluon_3_6),
    ],
)
def test_the_first_config_compiles_and_fits(target, case, warnings_logged):
    """In batch-invariant mode it is the only one."""
    with pretending(target) as launches:
        batch = Batch(case)
        batch.run(batch.plan(batch.wrapper()))
    binaries = [launch.compile(target) for launch in launches]
    assert binaries[0].name == ("attend_on_hopper" if target == "sm_90" else "attend")
    assert all(binary.metadata.shared <= ferrule.device(target).shared_memory for binary in binaries)
    assert not warnings_logged()


@only_gluon_3_6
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


@only_gluon_3_6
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


def test_another_triton_gets_the_portable_kernel(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    batch = Batch(PREFILL)
    with pretending("sm_90"):
        explanation = batch.plan(batch.wrapper()).explain()
    assert explanation.backend == "triton" and "not 3.7.1" in explanation.refusals["hopper"]


def test_the_cpus_default_is_torch():
    batch = Batch(DECODE)
    assert batch.plan(batch.wrapper()).resolved_backend == "torch"


def test_tuning_need_not_save_the_cache():
    tensors = frozenset(["q", "q_rest", "k", "v", "out", "lse", "partials", "table", "mask"])
    assert effects_of(attend, tensors).writes & {*tensors, RAW} == {"out", "lse", "partials"}


def test_skewed_lengths_are_balanced():
    batch = Batch(Case("decode", ((1, 32768), *[(1, 100)] * 63), heads=(8, 8), dims=(2, 2), page=16))
    with pretending("sm_90"):
        plan = batch.plan(batch.wrapper())._plan
    records = plan._launcher._held[1][: plan.frame.merges_at].view(-1, 16)
    lengths = (records[:, 7] - records[:, 6]).tolist()
    assert sum(lengths) == sum(batch.keys) and lengths == sorted(lengths, reverse=True)
    assert max(lengths) <= sum(lengths) * 8 / (2 * 132) + 64
