"""Products that every device must get right, against float64. Each case takes a `Bench`."""

import contextlib
import dataclasses
from unittest import mock

import torch
import triton
import triton.language as tl

import ferrule
from ferrule import math as fm
from ferrule import ops, quant
from ferrule.gemm import wide_tile
from tests.quant import formats

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@triton.jit
def silu(x):
    return x * fm.sigmoid(x)


@triton.jit
def gated(x, gate, keep, residual, factor, KIND: tl.constexpr, shift=0.25):
    if KIND == "relu":
        x = tl.maximum(x, 0.0)
    return tl.where(keep, x * gate, 0.0) * factor + residual + shift


@contextlib.contextmanager
def tf32(allowed):
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def wide(x):
    return x.dequantize().double() if isinstance(x, quant.FP4Tensor) else x.double()


def assert_near(found, expected, noise=1e-5):
    """Each element is within its own rounding, and `noise` times the typical size for that of the sums."""
    typical = expected.square().mean().sqrt().item() if expected.numel() else 0
    torch.testing.assert_close(found.double(), expected, rtol=torch.finfo(found.dtype).eps, atol=noise * typical)


class Bench:
    def __init__(self, device, backend="auto"):
        self.device, self.backend = device, backend
        torch.manual_seed(0)

    def size(self, small, large):
        """The interpreter takes some 50 ms for each program."""
        return small if self.device == "cpu" else large

    def random(self, *shape, dtype=BF16):
        return torch.randn(shape, device=self.device).to(dtype)

    def weight(self, *shape, format="nvfp4", layout="128x4"):
        x = self.random(*shape) * (0.5 + 4 * torch.rand(*shape[:-1], 1, device=self.device))
        scale = quant.fp4_global_scale(x, per_matrix=len(shape) > 2) if format == "nvfp4" else None
        parts = quant.fp4_quantize(x, scale, format=format, layout=layout)
        return quant.FP4Tensor(*parts, scale, layout=layout, original_shape=shape)

    def check(self, a, b, expected=None, noise=3e-5, **options):
        """Twice on a GPU, since the second call is served from C. The result's memory is spoilt in between."""
        expected = wide(a) @ wide(b) if expected is None else expected
        for _ in range(1 if self.device == "cpu" else 2):
            found = ferrule.matmul(a, b, backend=self.backend, **options)
            assert_near(found, expected, noise)
            dtype = found.dtype
            found.fill_(torch.nan)
            del found
        return dtype


def tiles_with_edges(bench):
    for dtype, M in ((BF16, 300), (FP16, 1), (BF16, 40)):
        assert bench.check(bench.random(M, 200, dtype=dtype), bench.random(264, 200, dtype=dtype).T) == dtype


def tiles_of_160_and_192_columns(bench):
    """On a GPU that pretends to have four SMs, so that these sizes fill one wave."""
    small = dataclasses.replace(ferrule.device("sm_90"), multiprocessors=4)
    with (
        mock.patch.object(wide_tile, "properties", mock.Mock(device=lambda _: small)),
        mock.patch.object(wide_tile, "kernel", wraps=wide_tile.kernel) as kernel,
    ):
        a, b = bench.random(100, 2056) / 8, bench.random(300, 2056).T / 4
        bench.check(a, b)
        bias, residual = bench.random(300), bench.random(100, 300)
        expected = (wide(a) @ wide(b) + bias) * residual
        bench.check(a, b, expected, bias=bias, epilogue=ferrule.ops.mul, operands=(residual,), out_dtype=FP32)
        bench.check(bench.random(2050, 72, dtype=FP16).T / 8, bench.random(2050, 376, dtype=FP16) / 4)
    assert {each.args[0] for each in kernel.call_args_list} == {7, 8}  # the stages of the two widths


def transposed_factors(bench):
    bench.check(bench.random(72, 144).T, bench.random(72, 48))
    bench.check(bench.random(8, 136), bench.random(136, 80))


def batches_that_broadcast(bench):
    bench.check(bench.random(2, 1, 20, 64), bench.random(3, 40, 64).mT)
    bench.check(bench.random(3, 20, 2, 64).transpose(1, 2), bench.random(3, 2, 64, 40))


def batches_that_join_the_rows(bench):
    b, bias = bench.random(48, 64).T, bench.random(48)
    for a in (bench.random(2, 3, 5, 64), bench.random(7, 1, 64), bench.random(3, 9, 64)[:, :5]):
        bench.check(a, b, wide(a) @ wide(b) + bias, bias=bias)


def vectors(bench):
    a, b, bias = bench.random(64), bench.random(3, 24, 64).mT, bench.random(3, 1)
    bench.check(a, b, wide(a) @ wide(b) + bias, bias=bias)
    bench.check(b.mT, a, wide(b.mT) @ wide(a) + bias, bias=bias)
    bench.check(a, a)


def outputs(bench):
    a, b = bench.random(150, 64), bench.random(37, 64).T
    assert bench.check(a, b, out_dtype=FP32) == FP32
    for room in (bench.random(152, 48, dtype=FP16), bench.random(48, 152, dtype=FP16).T):
        before, version = room.clone(), room._version
        out = room[:150, :37]
        assert ferrule.matmul(a, b, out=out, backend=bench.backend) is out
        assert_near(out, wide(a) @ wide(b))
        assert room._version > version
        assert torch.equal(room[150:], before[150:])
        assert torch.equal(room[:, 37:], before[:, 37:])


def split_k(bench):
    N, K = bench.size((24, 1096), (584, 2600))
    a, b, bias = bench.random(2, 2, K), bench.random(2, N, K).mT, bench.random(2, 1, N)
    expected = torch.nn.functional.silu(wide(a) @ wide(b) + bias)
    for splits in bench.size([100], [None, 2, 100]):
        bench.check(a, b, expected, bias=bias, epilogue=silu, split_k=splits)


def an_epilogue_with_operands(bench):
    M, N = bench.size((20, 40), (140, 136))
    a, b, bias = bench.random(2, M, 64), bench.random(N, 64).T, bench.random(N, dtype=FP32)
    gate, keep, residual = bench.random(M, 1), bench.random(N) > 0, bench.random(2, M, N)
    product = wide(a) @ wide(b) + bias
    for kind, activated, factor in (("relu", product.relu(), 0.5), ("none", product, 1)):
        expected = activated * gate * keep * factor + residual + 0.25
        bench.check(a, b, expected, bias=bias, epilogue=gated, operands=(gate, keep, residual, factor, kind))
    operands = gate, keep, residual, factor, kind
    ferrule.matmul(a, b, bias=bias, epilogue=gated, operands=operands, out=residual, backend=bench.backend)
    assert_near(residual, expected)


@triton.jit
def swiglu(gate, up):
    return silu(gate) * up


@triton.jit
def plus_a_reciprocal(x, y):
    return x + 1 / y  # infinite where it is padded with zeros


def a_prologue(bench):
    """Few rows fuse it, and more run it first. Either way its result is rounded to a's dtype."""
    N, K = bench.size((24, 296), (136, 2600))
    b, bias = bench.random(N, K).T, bench.random(N)
    for shape in ((1,), (2, 3), (40,)):
        gate, up = bench.random(*shape, 2 * K).chunk(2, -1)
        expected = torch.nn.functional.silu(wide(gate)) * wide(up) @ wide(b) + bias
        bench.check(gate, b, expected, 1e-2, bias=bias, prologue=swiglu, prologue_operands=(up,))
    a, y = torch.randint(-3, 4, (2, 2, K), device=bench.device).to(BF16), bench.random(2, 1, K).sign() / 2
    b = bench.random(2, N, K).mT
    bench.check(a, b, (wide(a) + 1 / wide(y)) @ wide(b), prologue=plus_a_reciprocal, prologue_operands=(y,))
    bench.check(a, b, wide(a).clamp(min=1) @ wide(b), prologue=ops.clamp, prologue_operands=(1.0,))
    bench.check(a, b, wide(a).clamp(max=1) @ wide(b), prologue=ops.clamp, prologue_operands=(None, 1))


def _normalized(a, weight=None, eps=1e-6):
    return torch.nn.functional.rms_norm(wide(a), a.shape[-1:], weight if weight is None else wide(weight), eps)


def a_norm_as_the_prologue(bench):
    N, K = bench.size((24, 296), (136, 2600))
    b, weight, residual = bench.random(N, K).T, bench.random(K), bench.random(N)
    for rows in (1, 5, 40):
        a = bench.random(rows, K) * 10 ** torch.linspace(-3, 3, rows, device=bench.device)[:, None].to(BF16)
        options = {"prologue_operands": (weight, 1e-6), "epilogue": ops.add, "operands": (residual,)}
        bench.check(a, b, _normalized(a, weight) @ wide(b) + residual, 1e-2, prologue=ops.rms_norm, **options)
    bench.check(
        a[:2], b, _normalized(a[:2], eps=0.5) @ wide(b), 1e-2, prologue=ops.rms_norm, prologue_operands=(None, 0.5)
    )
    a, b, weight = (bench.random(2, K) * 1e4).half(), b.half(), weight.half() * 8  # a * weight overflows
    bench.check(a, b, _normalized(a, weight) @ wide(b), 2e-3, prologue=ops.rms_norm, prologue_operands=(weight, 1e-6))


def a_norm_before_fp4_weights_and_groups(bench):
    a, weight, b = bench.random(5, 1120), bench.random(1120), bench.weight(2, bench.size(24, 72), 1120).mT
    options, products = (
        {"prologue": ops.rms_norm, "prologue_operands": (weight, 1e-6)},
        _normalized(a, weight) @ wide(b),
    )
    bench.check(a, b, products, 1e-2, **options)
    offsets = torch.tensor([1, 5], device=bench.device)
    bench.check(a, b, torch.cat([products[0, :1], products[1, 1:]]), 1e-2, offsets=offsets, **options)


def scaled_fp8(bench):
    for per, M, dtype in (("tensor", 5, E4M3), ("row", 150, E5M2)):
        a, scale_a = quant.fp8_quantize(bench.random(M, 400), per=per, dtype=dtype)
        b, scale_b = quant.fp8_quantize(bench.random(80, 400), per=per)
        scale_b = scale_b.T if per == "row" else scale_b.item()
        expected = (wide(a) * scale_a) @ (wide(b).T * scale_b)
        assert bench.check(a, b.T, expected, noise=4e-3, scale_a=scale_a, scale_b=scale_b) == BF16


def fp8_that_ends_within_a_step(bench):
    """Small integers, whose sums are exact. A step is several dots, of which the last ones lie past K."""
    for K, split_k in ((144, 1), (384, 1), (1168, 2)):
        a, b = (torch.randint(-2, 3, (rows, K), device=bench.device).to(E4M3) for rows in (5, 40))
        bench.check(a, b.T, noise=0, scale_a=1, scale_b=1, out_dtype=FP32, split_k=split_k)


def odd_sizes_and_strides(bench):
    bench.check(bench.random(35, 134)[2:, 1::2], bench.random(67, 19))
    bench.check(bench.random(1, 33).expand(70, 33), bench.random(33, 1).expand(33, 9))
    a, b = bench.random(20 * 64 + 1), bench.random(32, 64).T
    for start in (0, 1):  # one layout at two alignments
        bench.check(a[start : start + 20 * 64].view(20, 64), b)


def empty_sizes(bench):
    bias = bench.random(6)
    for batch, M, K, N in [(1, 0, 8, 6), (1, 4, 8, 0), (0, 4, 8, 6), (2, 4, 0, 6)]:
        a, b = bench.random(batch, M, K), bench.random(batch, K, N)
        bench.check(a, b, wide(a) @ wide(b) + bias[:N], bias=bias[:N])


def fp32(bench):
    for M in (3, 130):
        assert bench.check(bench.random(M, 100, dtype=FP32), bench.random(100, 70, dtype=FP32)) == FP32


def fp8_that_is_widened(bench):
    a, b = bench.random(9, 70, dtype=torch.float8_e4m3fnuz), bench.random(70, 20, dtype=E5M2)
    bench.check(a, b, wide(a) @ wide(b) * 6, scale_a=2, scale_b=3.0)


def nvfp4_weights(bench):
    for M, K, layout, dtype in ((3, 1024, "128x4", BF16), (16, 656, "8x4", FP16), (70, 77, "linear", BF16)):
        bench.check(bench.random(M, K, dtype=dtype), bench.weight(bench.size(40, 136), K, layout=layout).T)


def mxfp4_weights(bench):
    for M, K, dtype in ((5, 1120, BF16), (140, 256, FP16)):
        bench.check(bench.random(M, K, dtype=dtype), bench.weight(bench.size(24, 72), K, format="mxfp4").T)


def weights_beyond_the_range_of_fp16(bench):
    """Huge and tiny blocks share each row of weights, and each token meets only one kind."""
    N, K = bench.size((24, 256), (72, 1024))
    huge = torch.arange(K, device=bench.device) // 32 % 2 == 0
    x = bench.random(N, K, dtype=FP32) * torch.where(huge, 1e5, 1e-8)
    cases = [("mxfp4", x, M) for M in (2, 70)] + [("nvfp4", x * part, 2) for part in (huge, ~huge)]
    for format, weights, M in cases:
        scale = quant.fp4_global_scale(weights) if format == "nvfp4" else None
        b = quant.FP4Tensor(*quant.fp4_quantize(weights, scale, format=format), scale)
        values = formats.quantized(weights, format, 1.0 if scale is None else scale.item())[2].to(bench.device)
        a = bench.random(M, K, dtype=FP32)
        a[0::2], a[1::2] = a[0::2] * huge * 1e-3, a[1::2] * ~huge * 1e4
        a = a.to(FP16)
        for dtype in (FP32, FP16):
            found = ferrule.matmul(a, b.T, out_dtype=dtype)
            for tokens in (slice(0, None, 2), slice(1, None, 2)):
                assert_near(found[tokens], wide(a[tokens]) @ values.T, 3e-5 if dtype == FP32 else 1e-4)


def every_fp16_activation_beside_mxfp4(bench):
    a = torch.arange(-(2**15), 2**15, bench.size(61, 1), device=bench.device).to(torch.int16).view(FP16)
    a = torch.cat([a, a.new_tensor([torch.inf, -torch.inf, 65504.0])])
    a = torch.nn.functional.pad(a[:, None], (0, 31))
    b = quant.FP4Tensor(*quant.fp4_quantize(torch.full((1, 32), 3 * 2.0**40, device=bench.device), format="mxfp4"))
    found = ferrule.matmul(a, b.T, out_dtype=FP32)
    torch.testing.assert_close(found, a[:, :1].float() * (3 * 2.0**40), rtol=0, atol=0, equal_nan=True)


def nan_in_the_padding_of_fp4_scales(bench):
    for format, layout, K, split_k in (("nvfp4", "128x4", 77, 1), ("mxfp4", "8x4", 1088, 2)):
        x = bench.random(20, K)
        _, linear, values = formats.quantized(x, format)
        padding = formats.laid_out(torch.ones_like(linear), layout) == 0
        data, scales = quant.fp4_quantize(x, format=format, layout=layout)
        scales.view(torch.uint8).view(-1)[padding.to(bench.device)] = 0xFF
        a, b = bench.random(3, K), quant.FP4Tensor(data, scales, layout=layout, original_shape=x.shape)
        bench.check(a, b.T, wide(a) @ values.T.to(wide(a)), split_k=split_k)


def fp4_batched_split_and_sharing_scales(bench):
    N, K = bench.size((24, 1040), (40, 2080))
    a, whole, bias = bench.random(2, 2, K), bench.weight(2, N, K), bench.random(N)
    bench.check(a, whole.mT, wide(a) @ wide(whole.mT) + bias, bias=bias, split_k=2)
    part = quant.FP4Tensor(whole.data[1], whole.scales, whole.global_scale[1], start_row=N)
    bench.check(a, part.T, wide(a) @ wide(whole)[1].T)


def _check_groups(bench, counts, spare, b, dtype=BF16, index=torch.int32, **options):
    a, bias = bench.random(sum(counts) + spare, b.shape[1], dtype=dtype), bench.random(len(counts), b.shape[2])
    matrices = wide(b) * options.get("scale_b", 1) * options.get("scale_a", 1)
    pieces = [x @ w + row for x, w, row in zip(wide(a).split([*counts, spare]), matrices, bias, strict=False)]
    expected = torch.nn.functional.pad(torch.nn.functional.silu(torch.cat(pieces)), (0, 0, 0, spare))
    offsets = torch.tensor(counts, device=bench.device).cumsum(0).to(index)
    noise = 4e-3 if dtype.itemsize == 1 else 3e-5
    bench.check(a, b, expected, noise, offsets=offsets, bias=bias, epilogue=silu, **options)


def groups_of_which_some_are_empty(bench):
    b = bench.random(4, bench.size(24, 200), 136).mT
    for counts, spare in (([0, 19, 0, 1], 0), ([0, 0, 0, 0], 3), ([200, 0, 131, 70], 9), ([0, 0, 0, 0], 0)):
        _check_groups(bench, counts, spare, b)
    _check_groups(bench, [33], 0, bench.random(1, 64, 24), index=torch.int64)


def groups_of_quantized_weights(bench):
    _check_groups(bench, [9, 0, 2], 1, bench.weight(3, bench.size(24, 40), 288).mT)
    scale_b = 0.1 + torch.rand(3, 1, 1, device=bench.device)
    _check_groups(bench, [5, 30, 0], 0, bench.random(3, 40, 128, dtype=E4M3).mT, E4M3, scale_a=0.5, scale_b=scale_b)


ON_BOTH = [
    tiles_with_edges,
    transposed_factors,
    batches_that_broadcast,
    batches_that_join_the_rows,
    vectors,
    outputs,
    split_k,
    an_epilogue_with_operands,
    a_prologue,
    a_norm_as_the_prologue,
    scaled_fp8,
    fp8_that_ends_within_a_step,
]
PORTABLE_ONLY = [
    odd_sizes_and_strides,
    empty_sizes,
    fp32,
    fp8_that_is_widened,
    nvfp4_weights,
    mxfp4_weights,
    weights_beyond_the_range_of_fp16,
    every_fp16_activation_beside_mxfp4,
    nan_in_the_padding_of_fp4_scales,
    fp4_batched_split_and_sharing_scales,
    groups_of_which_some_are_empty,
    groups_of_quantized_weights,
    a_norm_before_fp4_weights_and_groups,
]
