import pytest
import torch
import triton
import triton.language as tl

import ferrule
from tests.kernel.helpers import BLOCKS, Bench, add_one, add_step, configs, tuned

pytestmark = pytest.mark.versions


@pytest.mark.parametrize(
    ("target", "kind", "stage"),
    [("sm_80", "cubin", "ptx"), ("sm_90", "cubin", "ptx"), ("sm_100", "cubin", "ptx"), ("gfx942", "hsaco", "amdgcn")],
)
def test_every_config_compiles_for_a_gpu_that_is_absent(only_workers_compile, target, kind, stage):
    binaries = [future.result() for future in ferrule.compile_async(tuned(None), torch.ones(4), 100, target=target)]
    assert tuple(binary.src.constants[2,] for binary in binaries) == BLOCKS
    assert all(binary.asm[kind].startswith(b"\x7fELF") and target in binary.asm[stage] for binary in binaries)


def test_heuristics_and_pruning_apply():
    pruning = {"early_config_prune": lambda found, args, **_: found[1:]}
    kernel = triton.heuristics({"STEP": lambda a: a["n"]})(
        triton.autotune(configs(), ["n"], pruning)(triton.jit(add_step))
    )
    futures = ferrule.compile_async(kernel, x=torch.float16, n=5, target="sm_90")
    assert [future.result().src.constants for future in futures] == [{(2,): 5, (3,): block} for block in BLOCKS[1:]]


def test_a_later_launch_uses_the_binary(standin, only_workers_compile):
    kernel, x = tuned(bench := Bench()), standin.tensor(100, device=1)
    binaries = [future.result() for future in ferrule.compile_async(kernel, x, 100)]
    assert not standin.take() and kernel[bench.grid](x, 100) is binaries[1]


def test_a_parameter_may_be_called_target(standin):
    @ferrule.jit
    def loss(x, target):
        tl.store(x, tl.load(target))

    (future,) = ferrule.compile_async(loss, torch.float32, target=torch.int64)
    assert future.result().src.signature["target"] == "*i64"
    (future,) = ferrule.compile_async(loss, torch.float32, torch.int64, target="sm_80")
    assert future.result().metadata.target.arch == 80


def test_a_compile_error_is_the_futures_and_spares_the_rest():
    bad, good = ferrule.compile_async(tuned(None, (24, 32)), torch.float32, 100, target="sm_90")
    assert isinstance(bad.exception(), triton.CompilationError) and good.result()


def test_mistakes_in_the_call_are_raised_at_once():
    kernel = ferrule.jit(add_one)
    with pytest.raises(ferrule.FerruleError, match="'h100' is not a target"):
        ferrule.compile_async(kernel, torch.float32, 1, 16, target="h100")
    with pytest.raises(ferrule.FerruleError, match="missing the argument 'BLOCK'"):
        ferrule.compile_async(kernel, torch.float32, 1, target="sm_90")
    with pytest.raises(ferrule.FerruleError, match="no argument or launch option 'num_warp'"):
        ferrule.compile_async(kernel, torch.float32, 1, 16, num_warp=2, target="sm_90")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_a_target_must_be_named():
    with pytest.raises(ferrule.FerruleError, match="Name one, as in target='sm_90'"):
        ferrule.compile_async(ferrule.jit(add_one), torch.float32, 1, 16)
