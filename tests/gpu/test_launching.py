import threading

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from ferrule.errors import DeviceError, GridError
from ferrule.launch import activity

pytestmark = pytest.mark.gpu


def scale(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * factor, mask=at < n)


@pytest.fixture
def paths(monkeypatch):
    """The path of each call that reaches Python."""
    seen = []
    listener = activity.Listener()
    listener.launched = lambda fn, path: seen.append(path)
    monkeypatch.setattr(activity, "listener", listener)
    return seen


def vectors(n=5000):
    return torch.randn(n, device="cuda"), torch.zeros(n, device="cuda")


@pytest.mark.parametrize(
    "options", [{}, {"num_warps": 8}, {"launch_pdl": True}, {"launch_cooperative_grid": True}, {"num_ctas": 2}], ids=str
)
def test_launch_options_stay_native(options, paths):
    if torch.cuda.get_device_capability() < (9, 0) and {"launch_pdl", "num_ctas"} & set(options):
        pytest.skip("needs sm_90")
    kernel, (x, out) = ferrule.jit(scale), vectors()
    for factor in (2.0, 3.0, 0.125):
        kernel[(5,)](x, out, 5000, factor, BLOCK=1024, **options)
        assert torch.equal(out, x * factor)
    assert paths == ["native"]


def test_every_scalar_type_arrives_as_through_triton():
    def record(out, a: tl.int8, b: tl.uint16, c, d, e: tl.float16, f: tl.bfloat16, g, h: tl.float64, i, pair):
        values = (a, b, c, d, e, f, g, h, i, pair[0], pair[1])
        for index in tl.static_range(11):
            tl.store(out + index, values[index].to(tl.float64))

    values = (100, 60000, -(2**31), 2**40 + 1, 0.333, 0.337, 0.1, 0.1, True, (7, 2.5))
    ours, theirs = torch.zeros(2, 16, dtype=torch.float64, device="cuda")
    ferrule.jit(record)[(1,)](ours, *values)
    triton.jit(record)[(1,)](theirs, *values)
    assert torch.equal(ours, theirs)
    assert ours[:4].tolist() == list(values[:4])
    assert ours[7] == 0.1


def test_views_parameters_and_empty_tensors(paths):
    kernel, (x, out) = ferrule.jit(scale), vectors()
    for start in (0, 1, 4, 3):
        kernel[(5,)](torch.nn.Parameter(x)[start:], out[start:], 5000 - start, start + 1.0, BLOCK=1024)
        assert torch.equal(out[start:], x[start:] * (start + 1))
    kernel[(1,)](x[:0], out[:0], 0, 1.0, BLOCK=1024)
    assert set(paths) == {"native"}


def test_a_side_stream_is_followed():
    kernel, (x, out) = ferrule.jit(scale), vectors()
    kernel[(5,)](x, out, 5000, 2.0, BLOCK=1024)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(3)
        kernel[(5,)](x, out, 5000, 2.0, BLOCK=1024)
    torch.cuda.synchronize()
    assert (out == 6).all()


@pytest.mark.parametrize("warm", [False, True])
def test_a_new_threads_first_cuda_call(warm):
    kernel, (x, out) = ferrule.jit(scale), vectors()
    if warm:
        kernel[(5,)](x, out, 5000, 2.0, BLOCK=1024)
    thread = threading.Thread(target=lambda: kernel[(5,)](x, out, 5000, 4.0, BLOCK=1024))
    thread.start()
    thread.join()
    assert torch.equal(out, x * 4)


def test_descriptors_are_native_but_scratch_and_pinned_memory_go_through_triton(paths):
    @ferrule.jit
    def host_side(source, target):
        target.store([0, 0], source.load([0, 0]) + 1)

    @ferrule.jit
    def device_side(x, out):
        tile = tl.make_tensor_descriptor(x, [32, 32], [32, 1], [32, 32]).load([0, 0])
        tl.make_tensor_descriptor(out, [32, 32], [32, 1], [32, 32]).store([0, 0], tile + 2)

    x, out = (vector.view(32, 32) for vector in vectors(1024))
    host_side[(1,)](*(TensorDescriptor.from_tensor(tensor, [32, 32]) for tensor in (x, out)))
    assert torch.equal(out, x + 1)
    triton.set_allocator(lambda size, align, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    device_side[(1,)](x, out)
    assert torch.equal(out, x + 2)
    pinned = x.cpu().pin_memory()
    ferrule.jit(scale)[(1,)](pinned, out, 1024, 2.0, BLOCK=1024)
    assert torch.equal(out, x * 2)
    assert (paths[0], paths[-1]) == ("native", "triton: pinned memory")


def test_mixed_devices_and_large_grids_are_named():
    kernel, (x, out) = ferrule.jit(scale), vectors()
    kernel[(5,)](x[:0].cpu(), out, 0, 2.0, BLOCK=1024)
    with pytest.raises(DeviceError, match="'x' is on cpu"):
        kernel[(5,)](x.cpu(), out, 0, 2.0, BLOCK=1024)
    with pytest.raises(GridError, match=r"grid\[1\] is 65536"):
        kernel[(1, 65536)](x, out, 5000, 2.0, BLOCK=1024)
