"""A call of every operator. A case is a function of float tensors, and values for them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ferrule
from ferrule import attention, ops, quant, sampling
from ferrule.gemm.grouped_wgrad import grouped_wgrad
from ferrule.lowbit import activation_kernel
from ferrule.lowbit.activation_formats import Activations
from ferrule.lowbit.products import packed_of
from ferrule.ops.groups import find
from ferrule.ops.table import TABLE
from tests.ops import samples
from tests.ops.harness import is_skipped


class Case(NamedTuple):
    function: Callable
    inputs: list[torch.Tensor]
    reference: Callable | None = None  # PyTorch's, where the operator has a backward

    def __call__(self, *inputs):
        return results(self.function, inputs or self.inputs)


def seeded(function, *args):
    """So that an operator that draws random numbers can be compared with itself."""
    torch.manual_seed(0)
    return function(*args)


def results(function, inputs):
    """The inputs are cloned, since some operators write them."""
    clones = [each.clone() for each in inputs]
    returned = function(*clones)
    return [each for each in tree_leaves(clones if returned is None else returned) if each is not None]


@ferrule.pointwise
@triton.jit
def shifted(x, y, step, flag, MODE: triton.language.constexpr):
    return x * y + step * flag if MODE == "up" else x


@triton.jit
def _plus(a, b):
    return a + b


total, running = ferrule.reduction(_plus, identity=0), ferrule.scan(_plus, identity=0)


@ferrule.pointwise
@triton.jit
def gated(product, gate):
    return product * gate


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


_DECODER = attention.BatchDecodeWithPagedKVCacheWrapper(torch.empty(1 << 16, dtype=torch.uint8))
_DECODER.plan(ints(0, 2), ints(1, 0), ints(3), 2, 1, 16, 4, q_data_type=torch.float32)


BLOCK_TABLE = ints(1, 0)[None], ints(7)


def paged(q, k, v, block_table, kv_lens, backend="auto"):
    return attention.paged(q, k, v, block_table, kv_lens, return_lse=True, backend=backend)


def _decode_into(q, cache):
    out = torch.empty_like(q)
    _DECODER.run(q, cache, out=out)
    return out


def _append(k, v, cache):
    attention.append_paged_kv_cache(k, v, ints(0, 0), ints(3, 4), cache, ints(1, 0), ints(0, 2), ints(1))
    return cache


def _rope_and_append(q, k, v, weight, *caches):
    arguments = _POSITIONS, _TABLE, *caches, ints(6, -1, 1)
    return attention.rope_and_append(q, k, v, *arguments, q_weight=weight, k_weight=weight), caches


def _multiply_into(a, b):
    out = a.new_empty(len(a), b.shape[1])
    ferrule.matmul(a, b, out=out)
    return out


def _round_trip_fp4(x):
    data, scales = quant.fp4_quantize(x, scale := quant.fp4_global_scale(x), layout="linear")
    return quant.fp4_dequantize(data, quant.tile_scales(scales), scale)


def int4_layer():
    plain = torch.nn.Linear(128, 16, bias=False, device="meta")
    plain.weight = torch.nn.Parameter(torch.randn(16, 128, generator=torch.Generator().manual_seed(0)))
    return quant.Linear.from_linear(plain, "int4")


INT4 = packed_of(int4_layer()).weight


def dequantized(scales, data=INT4.data, zeros=INT4.zeros):
    return dataclasses.replace(INT4, data=data, scales=scales, zeros=zeros).dequantize(torch.float32)


def quantized_activations(x):
    """`quant.Linear` calls the operator only in eager mode. The scales' padding is not written."""
    codes, scales = activation_kernel.quantize(_IN_GROUPS, x, None, None)
    return codes, scales[:, : x.shape[0]]


def _moe(x, gate_up, down, logits):
    return ferrule.moe(x, gate_up, down, *ferrule.moe_route(logits, 2))


def _rotated(x, cos, sin, interleave=False):
    """The first `2 * cos.shape[-1]` dims of each head."""
    dims = 2 * cos.shape[-1]
    pairs = x[..., :dims].unflatten(-1, (-1, 2)) if interleave else x[..., :dims].unflatten(-1, (2, -1)).mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin)[:, None])
    return torch.cat([(turned if interleave else turned.mT).flatten(-2), x[..., dims:]], -1)


def _rope(dims, interleave):
    angles = _POSITIONS[:, None] * 1e4 ** (-torch.arange(0, dims, 2) / dims)
    return lambda q, k: [_rotated(x, angles.cos(), angles.sin(), interleave) for x in (q, k)]


_IN_GROUPS = Activations(torch.float8_e4m3fn, "group", 128)
_POSITIONS = ints(5, 0, 2)
_TABLE = torch.linspace(-1, 1, 48).view(6, 8)
_ROWS = _TABLE[_POSITIONS.long()].chunk(2, -1)
_HEADS, _STATE, _CACHE = [(3, 2, 16), (3, 1, 16)], [(2, 2, 8), (2, 2)], (2, 2, 4, 1, 16)

# Each has a function, the shapes of its inputs, and perhaps a reference.
_OTHERS = {
    "pointwise": (lambda x, y: shifted(x, y, 0.5, True, "up"), [(2, 3), (3,)]),
    "foreach": (lambda x, y: gated.foreach([x, y], [x, y]), [(2, 3), (3,)]),
    "reduction": (lambda x: total(x, 1), [(2, 3)]),
    "scan": (lambda x: running(x, 0), [(2, 3)]),
    "matmul": (lambda a, b, c: ferrule.matmul(a, b, bias=c[0], epilogue=gated, operands=[c]), [(2, 4), (4, 3), (2, 3)]),
    "matmul, with its rule": (
        lambda a, b, c: ferrule.matmul(a, b, bias=c, prologue=ops.sin, epilogue=ops.tanh),
        [(2, 4), (4, 3), (3,)],
        lambda a, b, c: (a.sin() @ b + c).tanh(),
    ),
    "the weight gradient of groups": (lambda x, y: grouped_wgrad(x, y, ints(1, 3), x.dtype), [(3, 4), (3, 2)]),
    "matmul, out=": (_multiply_into, [(2, 4), (4, 3)]),
    "linear_cross_entropy": (
        lambda x, weight, bias: ops.linear_cross_entropy(x, weight, _POSITIONS.long(), bias=bias),
        [(3, 4), (6, 4), (6,)],
        lambda *layer: torch.nn.functional.cross_entropy(torch.nn.functional.linear(*layer), _POSITIONS.long()),
    ),
    "fp4": (_round_trip_fp4, [(2, 32)]),
    "fp8": (lambda x: torch.mul(*(each.float() for each in quant.fp8_quantize(x, per="row"))), [(2, 8)]),
    "fp8, given a scale": (lambda x: quant.fp8_quantize(x, 0.5)[0].float(), [(2, 8)]),
    "dequantize_weight": (dequantized, [INT4.scales.shape]),
    "quantize_activations": (lambda x: [each.float() for each in quantized_activations(x)], [(2, 128)]),
    "sample": (lambda x: x.gather(1, sampling.sample(x, 0.9, 5, 0.9, seed=1)[:, None]) * sampling.softmax(x), [(2, 8)]),
    "moe": (_moe, [(3, 8), (4, 10, 8), (4, 8, 5), (3, 4)]),
    "decode": (lambda q, cache: _DECODER.run(q, cache, return_lse=True), [(1, 2, 16), _CACHE]),
    "decode, out=": (_decode_into, [(1, 2, 16), _CACHE]),
    "paged": (lambda *tensors: paged(*tensors, *BLOCK_TABLE), [(1, 2, 16), *[(2, 4, 1, 16)] * 2]),
    "single decode": (attention.single_decode_with_kv_cache, [(2, 16), (3, 1, 16), (3, 1, 16)]),
    "append": (_append, [(2, 1, 16), (2, 1, 16), _CACHE]),
    "rope and append": (_rope_and_append, [*_HEADS, (3, 1, 16), (16,), *[(2, 4, 1, 16)] * 2]),
    "merge_state": (attention.merge_state, _STATE * 2),
    "merge_state_in_place": (lambda v, s, *others: attention.merge_state_in_place(v, s, *others) or (v, s), _STATE * 2),
    "merge_states": (attention.merge_states, [(2, 3, 2, 8), (2, 3, 2)]),
    "rope": (lambda q, k: attention.apply_rope_pos_ids(q, k, _POSITIONS, backend="triton"), _HEADS, _rope(16, False)),
    "rope in place": (
        lambda q, k: attention.apply_rope_pos_ids_inplace(q, k, _POSITIONS, 8, True),
        _HEADS,
        _rope(8, True),
    ),
    "rope from a cache": (
        lambda q, k: attention.apply_rope_with_cos_sin_cache(_POSITIONS, q, k, 16, _TABLE, backend="triton"),
        _HEADS,
        lambda q, k: [_rotated(x, *_ROWS) for x in (q, k)],
    ),
    "rope from a cache, in place": (
        lambda q, k: attention.apply_rope_with_cos_sin_cache_inplace(_POSITIONS, q, k, 16, _TABLE),
        _HEADS,
        lambda q, k: [_rotated(x, *_ROWS) for x in (q, k)],
    ),
}
OTHERS = list(_OTHERS)
# It runs only in a backward, which Dynamo does not trace.
UNTRACED = {"the weight gradient of groups"}


def _from_the_table(entry):
    """One of PyTorch's samples, in floats if the operator takes them."""
    for dtype in (torch.float32, torch.int64):
        for call in samples.calls(entry, dtype) or samples.calls(entry, dtype, "cuda"):
            if call.tensors() and samples.is_telling(call) and not is_skipped(entry, call):
                leaves, spec = tree_flatten(tuple(call))

                def through(function, leaves=leaves, spec=spec):
                    def run(*tensors):
                        remaining = iter(tensors)
                        values = [next(remaining) if isinstance(each, torch.Tensor) else each for each in leaves]
                        return samples.Call(*tree_unflatten(values, spec))(function)

                    return run

                case = Case(through(getattr(ops, entry.name)), call.tensors(), through(find(entry.mirrors)))
                try:
                    case()
                except ferrule.FerruleError:
                    continue
                if entry.name != "dropout" or (call.kwargs.get("p") != 0 and call.kwargs.get("training", True)):
                    return case
    raise AssertionError(f"{entry.name} has no sample")


@functools.cache
def case(name):
    if name in TABLE:
        return _from_the_table(TABLE[name])
    function, shapes, *reference = _OTHERS[name]
    generator = torch.Generator().manual_seed(0)
    return Case(function, [torch.randn(shape, generator=generator) for shape in shapes], *reference)
