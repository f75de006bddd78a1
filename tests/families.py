"""Calls of every family of kernels but attention, at sizes that take the largest tiles. Nothing reads the operands."""

import functools

import torch

from ferrule import matmul, ops, quant
from ferrule.gemm.grouped_wgrad import grouped_wgrad
from ferrule.ops.table import TABLE

BF16, FP16, FP32, FP64, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def fp4(*shape, format="nvfp4"):
    """The transpose of [..., N, K] weights."""
    data = empty(*shape[:-1], shape[-1] // 2, dtype=torch.uint8)
    if format == "mxfp4":
        return quant.FP4Tensor(data, empty(data.numel() // 16, dtype=torch.float8_e8m0fnu)).mT
    return quant.FP4Tensor(data, empty(data.numel() // 8, dtype=E4M3), 2.0).mT


def product(kind, M, grouped=False, N=2048, K=2048, **options):
    """`kind` is the dtype of both factors, or that of a and an FP4 format."""
    groups = (2,) * grouped
    if isinstance(kind, tuple):
        a, b = empty(M, K, dtype=kind[0]), fp4(*groups, N, K, format=kind[1])
    else:
        a, b = empty(M, K, dtype=kind), empty(*groups, N, K, dtype=kind).mT
    scales = {"scale_a": 1.0, "scale_b": 1.0} if kind == E4M3 else {}
    return matmul(a, b, offsets=empty(2, dtype=torch.int32) if grouped else None, **scales, **options)


def _with_a_norm(kind, M, **options):
    return product(kind, M, prologue=ops.rms_norm, prologue_operands=(empty(2048), 1e-6), **options)


def _of_groups(dtype):
    return grouped_wgrad(*[empty(4096, 2048, dtype=dtype)] * 2, empty(2, dtype=torch.int32), dtype)


def _tensors(dtype):
    return [empty(size, dtype=dtype) for size in (5, 70_000)]


def _operator(name):
    return TABLE[name].function


# Each takes the dtype of its operands.
_ELEMENTWISE = {
    "flat": lambda dtype: ops.silu(empty(1 << 20, dtype=dtype)),
    "broadcast": lambda dtype: ops.mul(empty(1024, 1000, dtype=dtype), empty(1000, dtype=dtype)),
    "transposed": lambda dtype: ops.add(empty(1024, 1024, dtype=dtype), empty(1024, 1024, dtype=dtype).T),
    "narrow": lambda dtype: ops.add(empty(1 << 17, 8, dtype=dtype), empty(8, 1 << 17, dtype=dtype).T),
}
_REDUCTIONS = {
    "rows": lambda dtype: ops.sum(empty(300, 8192, dtype=dtype), 1),
    "split": lambda dtype: ops.amax(empty(1 << 22, dtype=dtype), 0),
    "columns": lambda dtype: ops.argmax(empty(4096, 512, dtype=dtype), 0),
    "moments": lambda dtype: ops.var(empty(16, 1 << 16, dtype=dtype), 0),
}
_SCANS = {
    "rows": lambda dtype: ops.cumsum(empty(300, 4096, dtype=dtype), 1),
    "chained": lambda dtype: ops.cumsum(empty(1 << 22, dtype=dtype), 0),
    "columns": lambda dtype: ops.cumsum(empty(1 << 14, 128, dtype=dtype), 0),
}
_FOREACH = {
    "lerp": lambda dtype: _operator("_foreach_lerp")(_tensors(dtype), _tensors(dtype), 0.5),
    "norm": lambda dtype: _operator("_foreach_norm")(_tensors(dtype)),
}
_NORMS = {
    "softmax": lambda dtype: ops.softmax(empty(300, 16384, dtype=dtype), 1),
    "split softmax": lambda dtype: ops.softmax(empty(4, 150_000, dtype=dtype), 1),
    "cooperative softmax": lambda dtype: ops.softmax(empty(150, 300_001, dtype=dtype), 1),
    "norm's backward": lambda dtype: ops._fused_rms_norm_backward(
        *[empty(300, 8192, dtype=dtype)] * 2, [8192], empty(300, 1, dtype=FP32), empty(8192, dtype=dtype), [True, True]
    ),
    "softmax of columns": lambda dtype: ops.log_softmax(empty(256, 4096, dtype=dtype), 0),
    "layer norm": lambda dtype: ops.layer_norm(empty(300, 4096, dtype=dtype), [4096], empty(4096, dtype=dtype)),
    "rms norm": lambda dtype: ops.rms_norm(empty(300, 8192, dtype=dtype), [8192], empty(8192, dtype=dtype)),
}
_QUANTIZING = {
    "nvfp4": lambda dtype: quant.fp4_quantize(empty(256, 4096, dtype=dtype), 2.0),
    "mxfp4 of a transpose": lambda dtype: quant.fp4_quantize(empty(4096, 256, dtype=dtype).T, format="mxfp4"),
    "dequantize": lambda dtype: fp4(256, 4096).mT.dequantize(dtype),
    "fp8 rows": lambda dtype: quant.fp8_quantize(empty(64, 18944, dtype=dtype), per="row"),
    "fp8 of a transpose": lambda dtype: quant.fp8_quantize(empty(64, 4096, dtype=dtype).T, 1.0),
}
_KINDS = {"bf16": BF16, "fp32": FP32, "fp8": E4M3, "nvfp4": (BF16, "nvfp4"), "mxfp4 beside fp16": (FP16, "mxfp4")}


def _in(dtypes, calls):
    return {f"{name}, {dtype}": functools.partial(call, dtype) for name, call in calls.items() for dtype in dtypes}


FAMILIES = {
    "elementwise": _in((BF16, FP64), _ELEMENTWISE),
    "reductions": _in((BF16, FP64), _REDUCTIONS),
    "scans": _in((BF16, FP64), _SCANS),
    "foreach": _in((BF16, FP64), _FOREACH),
    "norms": _in((BF16, FP64), _NORMS),
    "quantizing": _in((BF16, FP32), _QUANTIZING),
    "products": {
        f"{name}, {M} rows{', grouped' * grouped}": functools.partial(product, kind, M, grouped)
        for name, kind in _KINDS.items()
        for M, grouped in ((8, False), (64, False), (512, False), (512, True))
    },
    "prologues": {
        "norm": lambda: _with_a_norm(BF16, 1),
        "norm, portable": lambda: _with_a_norm(BF16, 16, backend="portable"),
        "norm before nvfp4": lambda: _with_a_norm((BF16, "nvfp4"), 8),
        "elementwise": lambda: product(BF16, 8, prologue=ops.lerp, prologue_operands=(empty(8, 2048), 0.5)),
    },
    "weight gradients": _in((BF16, FP32), {"groups": _of_groups}),
}
