"""Other forms of the cases: with every tensor as an argument, and with the outputs given."""

import functools
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ferrule
from ferrule import attention, ops, quant, sampling
from ferrule.gemm.grouped_wgrad import grouped_wgrad
from ferrule.launch.launcher import Launcher
from ferrule.ops.table import TABLE
from tests.bundles.cases import planned_wrapper
from tests.ops.harness import Trial
from tests.ops.samples import Call

from .cases import (
    BLOCK_TABLE,
    INT4,
    OTHERS,
    Case,
    case,
    dequantized,
    gated,
    ints,
    paged,
    quantized_activations,
    running,
    seeded,
    shifted,
    total,
)

ALL = [*OTHERS, *TABLE]


def tensors_in(result):
    return [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]


def _floats(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def _matmul(a, b, gate, bias):
    return ferrule.matmul(a, b, bias=bias, epilogue=gated, operands=[gate])


def _fp4(x):
    return quant.fp4_dequantize(*quant.fp4_quantize(x, scale := quant.fp4_global_scale(x)), scale)


def _rope_from_a_cache(q, k, positions, table):
    return attention.apply_rope_with_cos_sin_cache(positions, q.flatten(1), k, 16, table, backend="triton")


def _rope_from_a_cache_in_place(q, k, positions, table):
    attention.apply_rope_with_cos_sin_cache_inplace(positions, q, k.flatten(1), 16, table, backend="triton")


def _append(k, v, cache, requests, positions, *pages):
    attention.append_paged_kv_cache(k, v, requests, positions, cache, *pages, backend="triton")


def _rope_and_append(q, k, v, weight, k_cache, v_cache, positions, table, slots):
    arguments = positions, table, k_cache, v_cache, slots
    return attention.rope_and_append(q, k, v, *arguments, q_weight=weight, k_weight=weight, backend="triton")


def _decode(wrapper, q, cache, out=None):
    return wrapper.run(q, cache, out=out, return_lse=True)


def _kernel_of(function, **options):
    return lambda *tensors: function(*tensors, **options, backend="triton")


_QUERY, _PAGES, _POSITIONS = (1, 4, 32), (2, 2, 4, 2, 32), ints(5, 0, 2)
# For cases that hold tensors or leave work to PyTorch: a function, and the arguments that follow the case's inputs.
_SELF_CONTAINED = {
    "matmul": (_matmul, _floats(3)),
    "matmul, out=": (lambda a, b, out: ferrule.matmul(a, b, out=out), _floats((2, 3))),
    "the weight gradient of groups": (lambda x, y, offsets: grouped_wgrad(x, y, offsets, x.dtype), [ints(1, 3)]),
    "linear_cross_entropy": (
        lambda x, w, b, target: ops.linear_cross_entropy(x, w, target, bias=b),
        [_POSITIONS.long()],
    ),
    "fp4": (_fp4, []),
    "fp8": (lambda x: quant.fp8_quantize(x, per="row"), []),
    "fp8, given a scale": (lambda x: quant.fp8_quantize(x, 0.5), []),
    "dequantize_weight": (dequantized, [INT4.data, INT4.zeros]),
    "quantize_activations": (lambda x: quantized_activations(x)[0], []),
    "sample": (lambda x, seed: (sampling.sample(x, 0.9, 5, seed=seed), sampling.softmax(x)), [torch.tensor(1)]),
    "merge_state": (_kernel_of(attention.merge_state), []),
    "merge_state_in_place": (_kernel_of(attention.merge_state_in_place), []),
    "merge_states": (_kernel_of(attention.merge_states), []),
    "paged": (_kernel_of(paged), BLOCK_TABLE),
    "append": (_append, [ints(0, 0), ints(3, 4), ints(1, 0), ints(0, 2), ints(1)]),
    "rope and append": (_rope_and_append, [_POSITIONS, *_floats((6, 8)), ints(6, -1, 1)]),
    "rope": (_kernel_of(attention.apply_rope_pos_ids), [_POSITIONS]),
    "rope in place": (_kernel_of(attention.apply_rope_pos_ids_inplace, rotary_dim=8), [_POSITIONS]),
    "rope from a cache": (_rope_from_a_cache, [_POSITIONS, *_floats((6, 8))]),
    "rope from a cache, in place": (_rope_from_a_cache_in_place, [_POSITIONS, *_floats((6, 8))]),
}
_DECODES = {"decode": (_QUERY, _PAGES), "decode, out=": (_QUERY, _PAGES, _QUERY)}


def self_contained(name, place=lambda x: x):
    """A function that calls only ferrule, and new arguments for it. `place` moves each tensor to the device."""
    if name in _DECODES:
        wrapper = planned_wrapper(lambda size: place(torch.empty(size)), [7], backend="triton")
        return _decode, [wrapper, *map(place, _floats(*_DECODES[name], dtype=torch.float16))]
    plain = _calling(getattr(ops, name), sample(name)) if name in TABLE else case(name)
    function, more = _SELF_CONTAINED.get(name, (plain.function, []))
    return function, [place(each.clone()) for each in (*plain.inputs, *more)]


@functools.cache
def sample(name):
    """The arguments of a case of the table that launches a kernel. Dropout with p = 0, for one, does not."""

    def launching(*args, **kwargs):
        with mock.patch.object(Launcher, "_interpret") as interpret:
            TABLE[name].function(*args, **kwargs)
        if not interpret.called:
            raise ferrule.FerruleError("try the next sample")

    with mock.patch.object(ops, name, side_effect=launching) as spy:
        case.__wrapped__(name)
    return Call(*spy.call_args)


def _calling(function, call):
    def run(*tensors):
        remaining = iter(tensors)
        return call.map(lambda _: next(remaining))(function)

    return Case(run, call.tensors())


_WITH_OUT = {
    "pointwise": lambda x, y, out: shifted(x, y, 0.5, True, "up", out=out),
    "foreach": lambda x, y, *out: gated.foreach([x, y], [x, y], out=list(out)),
    "reduction": lambda x, out: total(x, 1, out=out),
    "scan": lambda x, out: running(x, 0, out=out),
}


def writing_forms(name):
    """The case itself, then its `out=` and in-place forms. Each form but the first has the plain results beside it."""
    function, arguments = self_contained(name)
    if name in _DECODES:
        function = functools.partial(function, arguments.pop(0))
    forms = [(Case(function, arguments), None)]
    if name in _WITH_OUT:
        expected = case(name)()
        forms.append((Case(_WITH_OUT[name], [*arguments, *map(torch.ones_like, expected)]), expected))
    if entry := TABLE.get(name):
        call = sample(name)
        result = seeded(call.copy(), entry.function)
        expected = tensors_in(result)
        if Trial(entry)._takes_out():
            out = tree_map_only(torch.Tensor, torch.ones_like, tuple(result) if isinstance(result, tuple) else result)
            forms.append((_calling(entry.function, Call(call.args, call.kwargs | {"out": out})), expected))
        kinds = [[(x.shape, x.dtype) for x in each] for each in (tensors_in(call.args[:1]), expected)]
        if entry.inplace and kinds[0] == kinds[1] and "inplace" not in call.kwargs:
            forms.append((_calling(entry.inplace, call), expected))
    return forms
