"""A layer of experts for a token or two, as two GEMV kernels. It is one of the back ends in `token_tiles`' race.

A program loads a few whole rows of the weights at once, with no mainloop. The second kernel also sums over the token's
experts, and loads its weights before it waits for the first. Values are rounded where `expert_kernels` rounds them.
"""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ferrule.codegen import pdl
from ferrule.experts.expert_weights import ExpertWeights
from ferrule.experts.gates import apply_gate
from ferrule.kernel.decorators import jit
from ferrule.math import cast
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_MOST_TOKENS, _MOST_CHOICES = 2, 16
# A program holds its rows in registers. These bound the elements of one row, and of one row from each choice.
_MOST_HIDDEN, _MOST_CHOSEN = 8192, 16384
_GATE_WARPS, _DOWN_WARPS, _DOWN_TILE, _DOWN_COLUMNS = 4, 8, 2048, 2


@jit(do_not_specialize=["experts"])
def gate_up_gemv(
    out: tl.tensor, x: tl.tensor, weights: tl.tensor, bias: tl.tensor, ids: tl.tensor, experts: tl.tensor,
    N: tl.tensor, K: tl.tensor, x_stride: tl.tensor, weight_strides: tl.tuple, bias_strides: tl.tuple,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, TOP_K: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each program gives one activation of one pair."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    pair, column, k = tl.program_id(0) // N, tl.program_id(0) % N, tl.arange(0, BK)[None, :]
    expert = tl.load(ids + pair).to(tl.int64)
    is_used = (expert >= 0) & (expert < experts)
    lines = (2 * column, 2 * column + 1) if INTERLEAVED else (column, column + N)
    rows, sums = (), ()  # type: tl.tuple, tl.tuple
    for half in tl.static_range(2):
        row = weights + expert * weight_strides[0] + lines[half].to(tl.int64) * weight_strides[1]
        rows += (tl.load(row + k, is_used & (k < K), 0.0, eviction_policy="evict_first"),)
    a = cast(tl.load(x + (pair // TOP_K).to(tl.int64) * x_stride + k, k < K, 0.0), tl.float32)
    for half in tl.static_range(2):
        total = tl.sum(cast(rows[half], tl.float32) * a, 1)
        if bias is not None:
            place = bias + expert * bias_strides[0] + lines[half].to(tl.int64) * bias_strides[1]
            total += cast(tl.load(place, is_used, 0.0), tl.float32)
        sums += (total,)
    activation = cast(apply_gate(sums[0], sums[1], ACTIVATION), out.dtype.element_ty)
    tl.store(out + tl.program_id(0) + tl.arange(0, 1), activation)


@jit(do_not_specialize=["experts"], debug=True)  # Without `debug`, Triton drops assertions.
def down_gemv(
    out: tl.tensor, a: tl.tensor, weights: tl.tensor, bias: tl.tensor, ids: tl.tensor, experts: tl.tensor,
    N: tl.tensor, K: tl.tensor, shares: tl.tensor, weight_strides: tl.tuple, bias_strides: tl.tuple,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, BK: tl.constexpr, STEPS: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each program gives COLUMNS results of one token. A tile has BK elements of a row of each chosen expert."""
    tiles = tl.cdiv(N, COLUMNS)
    token, first = tl.program_id(0) // tiles, (tl.program_id(0) % tiles * COLUMNS).to(tl.int64)
    choice, k = tl.arange(0, SLOTS)[:, None], tl.arange(0, BK)[None, :]
    pair = token * TOP_K + choice
    expert = tl.load(ids + pair, choice < TOP_K, -1).to(tl.int64)
    is_used = (expert >= 0) & (expert < experts)
    share = cast(tl.load(shares + pair, is_used, 0.0), tl.float32)
    rows, inputs = (), ()  # type: tl.tuple, tl.tuple
    for at in tl.static_range(COLUMNS):
        row = weights + expert * weight_strides[0] + tl.minimum(first + at, N - 1) * weight_strides[1]
        for step in tl.static_range(STEPS):
            rows += (tl.load(row + step * BK + k, is_used & (step * BK + k < K), 0.0, eviction_policy="evict_first"),)
    if PDL:
        gdc_wait()
    for step in tl.static_range(STEPS):
        inputs += (cast(tl.load(a + pair * K + step * BK + k, is_used & (step * BK + k < K), 0.0), tl.float32),)
    for at in tl.static_range(COLUMNS):
        acc = tl.zeros((SLOTS, BK), tl.float32)
        for step in tl.static_range(STEPS):
            acc += cast(rows[at * STEPS + step], tl.float32) * inputs[step]
        results = tl.sum(acc, 1, keep_dims=True)
        if bias is not None:
            place = bias + expert * bias_strides[0] + (first + at) * bias_strides[1]
            results += cast(tl.load(place, is_used & (first + at < N), 0.0), tl.float32)
        total = tl.sum(cast(cast(results, out.dtype.element_ty), tl.float32) * share)
        tl.store(out + token.to(tl.int64) * N + first + at, cast(total, out.dtype.element_ty), first + at < N)
    if first == 0:
        tl.device_assert((expert >= -1) & (expert <= experts), "moe: an expert id is out of range")


def suits_gemv(x: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> bool:
    """Low-bit weights never have the dtype of x."""
    (tokens, hidden), top_k = x.shape, ids.shape[1]
    if tokens > _MOST_TOKENS or not all(each.dtype == x.dtype and each.stride(-1) == 1 for each in (x, gate_up, down)):
        return False
    return top_k <= _MOST_CHOICES and hidden <= _MOST_HIDDEN and next_power_of_2(top_k) * down.shape[2] <= _MOST_CHOSEN


def launch_gemv(out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *layer: Any) -> None:
    (gate_up, down), (activation, interleaved, _) = ExpertWeights.pair_from(*layer[:3]), layer[3:]
    (tokens, hidden), (experts, _, intermediate), top_k = x.shape, down.shape, pinned("top-k", ids.shape[1])
    early, activations = {"PDL": False, **pdl.options(x.device)}, x.new_empty(tokens * top_k, intermediate)
    first, second = (
        (each.data.stride(), None if each.bias is None else each.bias.stride()) for each in (gate_up, down)
    )
    gate_up_gemv[(activations.numel(),)](
        *(activations, x, gate_up.data, gate_up.bias, ids, experts, intermediate, hidden, x.stride(0), *first),
        *(activation, interleaved, top_k, pinned("the row's length", next_power_of_2(hidden))),
        num_warps=_GATE_WARPS,
        **early,
    )
    depth = _DOWN_TILE // (slots := next_power_of_2(top_k))
    down_gemv[(tokens * cdiv(hidden, _DOWN_COLUMNS),)](
        *(out, activations, down.data, down.bias, ids, experts, hidden, intermediate, weights, *second),
        *(top_k, slots, depth, pinned("the row's length", cdiv(intermediate, depth)), _DOWN_COLUMNS),
        num_warps=_DOWN_WARPS,
        sanitize_overflow=False,  # `debug` would also check every 32-bit sum and product
        **early,
    )
