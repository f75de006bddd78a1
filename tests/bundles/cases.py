"""Operators and products to export. Each case has a function, and its arguments: first an example's, then others."""

import dataclasses

import torch
import triton
import triton.language as tl

import ferrule

HALF = torch.float16


@ferrule.pointwise
@triton.jit
def axpy(x, y, alpha, SIGN: tl.constexpr = 1):
    return x + SIGN * alpha * y


@ferrule.pointwise(num_outputs=2, promotion_methods=[(0, 1, "DEFAULT"), (0, 1, "ALWAYS_BOOL")])
@triton.jit
def compared(x, y):
    return x - y, x < y


@triton.jit
def gated(product, gate, slope):
    return tl.where(product > 0, product, slope * product) * gate


@dataclasses.dataclass
class Maker:
    place: object  # moves a tensor to the device, keeping its layout

    def __call__(self, *shape, dtype=torch.float32, start=0):
        count = torch.Size(shape).numel()
        values = torch.randn(count + start, generator=torch.Generator().manual_seed(count)).to(dtype)
        return self.place(values)[start:].view(shape)


def broadcasting(new):
    return (lambda x, y, alpha: axpy(x, y, alpha)), [
        (new(3, 5, 32), new(5, 1), 0.125),
        (new(2, 7, 64), new(7, 1), -3.0),
        (new(4, 3, 33), new(3, 33), 0.5),
        (new(1, 6, 10), new(6, 10), 0.5),
        (new(1, 6, 10, start=1), new(6, 10), 0.5),
        (new(9, 2, 5).permute(2, 1, 0), new(1, 18)[:, ::2], 2.0),
        (new(3, 1, 1), new(4, 6), 2.0),
        (new(1, 1, 1), new(1, 1), 2.0),
        (new(2, 0, 3), new(1, 3), 2.0),
    ]


def transposed_with_two_outputs(new):
    return compared, [
        (new(70, 96, dtype=HALF), new(96, 70).T),
        (new(130, 72, dtype=HALF), new(72, 130).T),
        (new(5, 7, dtype=HALF), new(5, 7)),
    ]


def _chain(x, y):
    total = torch.zeros_like(x)
    axpy(total, axpy(x, y, 2), 0.5, -1, out=total)
    return ferrule.ops.mul(total[1:].T, 3).reshape(-1)


def a_chain_with_temporaries(new):
    return _chain, [(new(4, 6), new(6)), (new(2, 1), new(1)), (new(33, 70), new(70))]


def _plain(a, b):
    return ferrule.matmul(a, b)


def product(new):
    sizes = [
        (256, 256, 512),
        (700, 256, 512),
        (8, 256, 512),
        (1, 40, 2100),
        (33, 17, 29),
        (70, 130, 2048),
        (3, 4, 0),
        (0, 8, 8),
    ]
    calls = [(new(M, K, dtype=HALF), new(N, K, dtype=HALF).T) for M, N, K in sizes]
    return _plain, [*calls, (new(24, 40, dtype=HALF, start=1), new(40, 56, dtype=HALF))]


def _fused(a, b, bias, gate, slope):
    return ferrule.matmul(a, b, bias=bias, scale_a=0.5, epilogue=gated, operands=(gate, slope), out_dtype=torch.float32)


def batched_product_with_an_epilogue(new):
    def call(batch, shared, M, N, K):
        return new(batch, M, K, dtype=HALF), new(shared, K, N, dtype=HALF), new(N), new(M, 1), 0.25

    return _fused, [call(2, 2, 16, 64, 2048), call(3, 1, 5, 24, 40), call(1, 1, 1, 1, 1), call(2, 2, 9, 20, 2056)]


@ferrule.pointwise
@triton.jit
def swiglu(x, y):
    return ferrule.ops.silu(x) * y


def _with_operators(a, b, gate, slope):
    functors = {"prologue": ferrule.ops.relu, "epilogue": ferrule.ops.leaky_relu}
    hidden = ferrule.matmul(a, b, operands=(slope,), out_dtype=torch.float32, **functors)
    return swiglu(hidden, gate)


def product_with_inlined_operators(new):
    sizes = [(16, 64, 32), (5, 24, 40)]
    return _with_operators, [(new(M, K, dtype=HALF), new(K, N, dtype=HALF), new(M, N), 0.25) for M, N, K in sizes]


def product_with_fp4_weights(new):
    values = new(64, 256, dtype=HALF)
    scale = ferrule.quant.fp4_global_scale(values)
    weight = ferrule.quant.FP4Tensor(*ferrule.quant.fp4_quantize(values, scale), scale)
    return _plain, [(new(M, 256, dtype=HALF), weight.T) for M in (4, 3, 70)]


def grouped_product(new):
    def call(*ends):
        return (
            new(ends[-1], 32, dtype=HALF),
            new(len(ends), 32, 48, dtype=HALF),
            new.place(torch.tensor(ends, dtype=torch.int32)),
        )

    return (lambda a, b, offsets: ferrule.matmul(a, b, offsets=offsets)), [call(10), call(3, 3, 80)]


def _statistics(x):
    return ferrule.ops.sum(x, (0, 2)), ferrule.ops.argmax(x, 1, keepdim=True)


def reductions(new):
    calls = [new(3, 5, 8), new(4, 6, 12), new(1, 600, 2), new(1, 1, 1), new(7, 2, 5).permute(2, 1, 0), new(0, 3, 4)]
    return _statistics, [(x,) for x in calls]


def _normed(x, weight):
    return ferrule.ops.cumsum(ferrule.ops.softmax(ferrule.ops.rms_norm(x, (160,), weight), 0), 1)


def a_norm_a_softmax_and_a_scan(new):
    return _normed, [(x, new(160)) for x in (new(10, 160), new(12, 160), new(1, 160), new(160, 9).T, new(0, 160))]


def long_rows(new):
    return (lambda x: ferrule.ops.softmax(x, 1)), [(new(2, 70_000),), (new(2, 70_016),)]


def _quantized(x):
    data, scales = ferrule.quant.fp4_quantize(x, ferrule.quant.fp4_global_scale(x), layout="linear")
    codes, scale = ferrule.quant.fp8_quantize(x)
    return data, scales, codes, scale


def quantizing(new):
    return _quantized, [(new(6, 64, dtype=HALF),), (new(9, 64, dtype=HALF),), (new(64, 3, dtype=HALF).T,)]


def planned_wrapper(new, lengths, **options):
    """With pages of 4, in descending order."""
    wrapper = ferrule.attention.BatchDecodeWithPagedKVCacheWrapper(new(1 << 16), **options)
    pages = torch.tensor([0, *(-(-length // 4) for length in lengths)]).cumsum(0).int()
    last = torch.tensor([(length - 1) % 4 + 1 for length in lengths], dtype=torch.int32)
    wrapper.plan(pages, torch.arange(pages[-1]).flip(0).int(), last, 4, 2, 32, 4, q_data_type=HALF)
    return wrapper


def _decode(wrapper, q, cache):
    return wrapper.run(q, cache, return_lse=True)


def decoding(new):
    wrapper = planned_wrapper(new, (5, 30), backend="triton")
    return _decode, [(wrapper, new(2, 4, 32, dtype=HALF), new(pages, 2, 4, 2, 32, dtype=HALF)) for pages in (10, 13)]


def flat(arguments):
    """As the exported function takes them."""
    for each in arguments:
        if isinstance(each, ferrule.quant.FP4Tensor):
            yield from (each.data, each.scales, each.global_scale)
        else:
            yield from getattr(each, "plan_tensors", [each])


def results_of(function, arguments):
    found = function(*arguments)
    return found if isinstance(found, tuple) else (found,)


OPERATORS = [broadcasting, transposed_with_two_outputs, a_chain_with_temporaries]
OTHERS = [reductions, a_norm_a_softmax_and_a_scan, quantizing, decoding]
PRODUCTS = [
    product,
    batched_product_with_an_epilogue,
    product_with_inlined_operators,
    product_with_fp4_weights,
    grouped_product,
]
