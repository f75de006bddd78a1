"""What holds for the kernels of every family, on GPUs that are absent. OPS_TESTS=all compiles every call."""

import numpy as np
import pytest
import torch
import triton

import ferrule
from ferrule import ops
from ferrule.codegen.lists import address_table
from tests.families import FAMILIES, empty, product
from tests.ops.selection import some
from tests.targets import TARGETS, collecting, fits

# What a block may have on any NVIDIA GPU.
LEAST_SHARED_MEMORY = 48 << 10


def launches_of(call, target, **settings):
    with ferrule.settings(**settings), collecting(target) as launches:
        call()
    assert launches
    return launches


def share_of(family, count):
    """Each target gets other calls."""
    calls = [(name, invariant) for name in FAMILIES[family] for invariant in (False, True)]
    return [(family, target, *call) for target in TARGETS for call in some(calls, count, f"{family} {target}")]


@pytest.mark.parametrize(
    ("family", "target", "name", "invariant"),
    [case for family in FAMILIES for case in share_of(family, 2 if family == "products" else 1)],
)
def test_the_default_and_the_fallback_fit(family, target, name, invariant):
    for launch in launches_of(FAMILIES[family][name], target, batch_invariant=invariant):
        configs = launch.configs(target)
        for config in dict.fromkeys([configs[0], configs[-1]]):
            binary = launch.compile(target, config)
            assert fits(binary, target), (binary.name, str(config), binary.metadata.shared)
            # Quantizing has one tile, which must therefore fit everywhere.
            assert family != "quantizing" or binary.metadata.shared <= LEAST_SHARED_MEMORY


@pytest.mark.versions
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_launch_states_its_fp_fusion(family, invariant):
    """Triton's default changes in 3.10. Fusion is on, except where it would let the batch change a row's bits."""
    calls = [*FAMILIES[family].values(), *[lambda: product(torch.bfloat16, 1, split_k=2)] * (family == "products")]
    for call in calls:
        for launch in launches_of(call, "sm_90", batch_invariant=invariant):
            keeps_fusion = family in ("elementwise", "quantizing") or "lerp" in launch.kernel.fn.__name__
            assert launch.kwargs["enable_fp_fusion"] is (keeps_fusion or not invariant), launch.kernel


@pytest.mark.versions
def test_tuned_tiles_and_a_graphs_table_state_their_fp_fusion():
    def calls():
        ops.add(empty(70, 70), empty(70, 70).T)
        address_table._carry(np.arange(3), torch.device("cpu"))

    launches = launches_of(calls, "sm_90", tune_generated=True, mode="deterministic")
    assert [launch.kwargs["enable_fp_fusion"] for launch in launches] == [True, True]


@pytest.mark.versions
@pytest.mark.skipif(not hasattr(triton._utils, "FP_FUSION_DEFAULT_WARNING"), reason="this Triton has no such warning")
def test_exporting_and_launching_print_no_warning_about_fp_fusion(run_python, tmp_path, monkeypatch):
    program = """
        import sys, torch, ferrule
        from tests.standin import activate

        x = torch.empty(16, 64, dtype=torch.bfloat16, device="meta")
        example = ferrule.Example(lambda x: ferrule.matmul(ferrule.ops.neg(x), x.T), x)
        with ferrule.settings(mode="deterministic"):
            ferrule.export({"call": example}, sys.argv[1], targets="sm_90")
        a, b, out = (activate().tensor(64, 64, dtype=torch.bfloat16) for _ in range(3))
        with ferrule.settings(mode="frozen", on_miss="ignore", on_compile="ignore"):
            ferrule.matmul(a, b, out=out)
    """
    if torch.cuda.is_available():
        pytest.skip("the stand-in driver cannot share a process with a real one")
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)
    assert "FP_FUSION" not in run_python(program, tmp_path / "bundle").stderr
