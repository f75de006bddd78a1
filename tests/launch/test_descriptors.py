"""Host-side descriptors reach the driver from the native launcher, with Triton's bytes."""

import sys
import threading

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from ferrule.errors import ArgumentError, LaunchError

from .helpers import Twins, library_calls, python_calls

pytestmark = pytest.mark.versions


def clear(tiles):
    tiles.store([0, 0], tiles.load([0, 0]) * 0)


def tiles_of(standin, rows=64, device=0, **options):
    return TensorDescriptor.from_tensor(standin.tensor(rows, 64, device=device), [16, 32], **options)


@pytest.mark.parametrize("capability", [(9, 0), (8, 0)])
def test_descriptors_of_several_ranks_among_other_arguments(standin, x, capability):
    def mixed(count, line, x, one, cube, factor):
        values = line.load([count]).to(tl.float32) * factor + tl.load(x) + one
        cube.store([0, 0, 0], tl.broadcast_to(values[None, None, :], cube.block_shape).to(cube.dtype))

    standin.capabilities[0] = capability
    twins = Twins(standin, mixed)
    for size, padding in [(64, "zero"), (4096, "nan")]:
        line = TensorDescriptor.from_tensor(standin.tensor(size), [32], padding)
        cube = standin.tensor(3, size, 128, dtype=torch.bfloat16)[:, 1:, 8:72]
        twins.check(size, line, x, 1, TensorDescriptor.from_tensor(cube, [1, 8, 32]), 0.5)


def test_dtypes_and_blocks_select_binaries_and_sizes_do_not(standin):
    twins = Twins(standin, clear)
    cases = [(64, 16, torch.float32), (96, 16, torch.float32), (96, 32, torch.float32), (96, 32, torch.float16)]
    launches = [
        twins.check(TensorDescriptor.from_tensor(standin.tensor(rows, 64, dtype=dtype), [block, 32]))
        for rows, block, dtype in cases
    ]
    assert launches[0].binary == launches[1].binary
    assert len({launch.binary for launch in launches}) == 3


def test_a_warm_call_runs_no_python_and_sees_edits(standin):
    twins, tiles = Twins(standin, clear), tiles_of(standin)
    before = twins.check(tiles)
    tiles.base, tiles.shape = standin.tensor(64, 64), [48, 60]
    references = sys.getrefcount(tiles), sys.getrefcount(tiles.base), sys.getrefcount(tiles.shape)
    with python_calls() as calls:
        twins.kernel[(2,)](tiles)
    assert not library_calls(calls)
    assert references == (sys.getrefcount(tiles), sys.getrefcount(tiles.base), sys.getrefcount(tiles.shape))
    assert standin.take() == [twins.check(tiles)] != [before]


@pytest.mark.parametrize("version", [13010, 13020])
def test_small_and_large_tensors_on_either_side_of_the_drivers_flaw(standin, version):
    standin.set_version(version)
    twins, tiles = Twins(standin, clear), tiles_of(standin)
    for rows in (512, 513, 3 * 2**22):
        tiles.shape = [rows, 64]
        twins.check(tiles)


@pytest.mark.skipif(not hasattr(TensorDescriptor, "round_f32_to_tf32"), reason="this Triton lacks the option")
@pytest.mark.parametrize("capability", [(9, 0), (8, 0)])
def test_rounding_to_tf32(standin, capability):
    standin.capabilities[0] = capability
    twins, tiles = Twins(standin, clear), tiles_of(standin)
    plain = twins.check(tiles)
    tiles.round_f32_to_tf32 = True
    assert twins.check(tiles) != plain


def test_a_base_that_is_no_tensor(standin):
    base = triton.reinterpret(standin.tensor(64, 64, dtype=torch.int32), torch.float32)
    Twins(standin, clear).check(TensorDescriptor(base, [64, 64], [64, 1], [16, 32]))


def test_gluons_descriptors(standin):
    @gluon.jit
    def take(tiles):
        gl.static_assert(tiles.layout.rank == 2)

    for swizzle in (64, 128):
        layout = gl.NVMMASharedLayout(swizzle_byte_width=swizzle, element_bitwidth=32, rank=2)
        tiles = GluonDescriptor.from_tensor(standin.tensor(64, 64), [16, 32], layout)
        take[(1,)](tiles)
        with ferrule.patch():
            take[(1,)](tiles)
            with python_calls() as calls:
                take[(1,)](tiles)
        expected, *launches = standin.take()
        assert launches == [expected] * 2
        assert "make_tensordesc_arg" not in [code.co_name for code in calls]


def test_a_hook_that_shapes_the_block(standin):
    def shape(arguments):
        arguments["tiles"].block_shape = [16, 32]

    tuned = ferrule.autotune([ferrule.Config({}, pre_hook=shape)], key=[])(ferrule.jit(clear))
    base = standin.tensor(64, 64)
    for _ in range(3):
        tuned[(2,)](TensorDescriptor.from_tensor(base, [1, 4]))
    assert standin.take() == [Twins(standin, clear).check(TensorDescriptor.from_tensor(base, [16, 32]))] * 3


def test_another_device_and_a_thread_without_a_context(standin):
    kernel, tiles = ferrule.jit(clear), tiles_of(standin, device=1)
    kernel[(1,)](tiles)
    thread = threading.Thread(target=kernel[(1,)], args=(tiles,))
    thread.start()
    thread.join()
    first, second = standin.take()
    assert first == second
    assert (first.device, standin.context_device()) == (1, 0)


@pytest.mark.parametrize(
    ("field", "value", "error", "message"),
    [
        ("shape", [64], ArgumentError, r"shape \[64\].*every axis"),
        ("shape", [2**31, 64], ArgumentError, "below 2..31"),
        ("strides", [64, 2], ArgumentError, r"strides \[64, 2\].*ends in 1"),
        ("strides", [65, 1], LaunchError, r"refused the descriptor.*strides \[65, 1\].*16 bytes"),
    ],
)
def test_a_descriptor_that_was_edited_into_a_bad_one(standin, field, value, error, message):
    tiles = tiles_of(standin)
    setattr(tiles, field, value)
    with pytest.raises(error, match=f"clear: .*{message}"):
        ferrule.jit(clear)[(1,)](tiles)
    assert not standin.take()
