"""`ferrule.moe_route`: each token's experts and their weights, from the router's logits."""

import math

import torch
import triton.language as tl
from torch import Tensor

from ferrule.codegen import pdl
from ferrule.errors import OperandError
from ferrule.kernel.decorators import jit
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.quant.checks import FLOATS, check_tensor, chosen, whole_number
from ferrule.quant.reference import uses_torch
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_MOST_EXPERTS, _TILE = 4096, 256
_INFINITY = tl.constexpr(math.inf)
# The least divisor in renormalizing, so that scores of 0 give weights of 0.
_TINY = tl.constexpr(2.0**-126)


@jit(do_not_specialize=["tokens"])
def choose_experts(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    strides: tl.tuple,
    top_k: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Takes the maximum `top_k` times. `places` has each expert's place among the chosen, or `top_k`."""
    if PDL:
        tl.extra.cuda.gdc_wait()
    token, expert = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    exists = (token < tokens) & (expert < experts)
    x = tl.load(logits + token * strides[0] + expert.to(tl.int64) * strides[1], exists, -_INFINITY).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    # Logits tell apart experts whose scores round to the same value.
    ranks = x if bias is None else scores + tl.load(bias + expert, expert < experts, 0.0).to(tl.float32)
    ranks = tl.where(ranks == ranks, ranks, _INFINITY)
    places = tl.zeros((ROWS, SLOTS), tl.int32) + top_k
    for place in range(top_k):
        free = exists & (places == top_k)
        best = free & (ranks == tl.max(tl.where(free, ranks, -_INFINITY), 1, keep_dims=True))
        places = tl.where(expert == tl.min(tl.where(best, expert, SLOTS), 1, keep_dims=True), place, places)
    if RENORMALIZE:
        total = tl.sum(tl.where(places < top_k, scores, 0.0), 1, keep_dims=True)
        scores /= tl.where(total < _TINY, _TINY, total)
    tl.store(ids + token * top_k + places, expert, places < top_k)
    tl.store(weights + token * top_k + places, scores, places < top_k)


def _in_torch(ids: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None, sigmoid: bool, renormalize: bool) -> None:
    scores = x.sigmoid() if sigmoid else x.softmax(1)
    ranks = (x if bias is None else scores + bias).nan_to_num(math.inf, math.inf, -math.inf)
    best = ranks.argsort(dim=1, descending=True, stable=True)[:, : ids.shape[1]]
    scores = scores.gather(1, best)
    ids.copy_(best)
    weights.copy_(scores / scores.sum(1, keepdim=True).clamp(min=_TINY.value) if renormalize else scores)


def _launch(
    ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, sigmoid: bool, renormalize: bool, in_torch: bool
) -> None:
    tokens, experts = logits.shape
    if in_torch:
        _in_torch(ids, weights, logits.float(), bias, sigmoid, renormalize)
    elif tokens > 0:
        slots = pinned("the number of experts", next_power_of_2(experts))
        rows = max(_TILE // slots, 1)
        choose_experts[(cdiv(tokens, rows),)](
            *(ids, weights, logits, None if bias is None else bias.contiguous(), tokens, experts, logits.stride()),
            *(ids.shape[1], sigmoid, renormalize, rows, slots),
            num_warps=max(slots // (2 * _TILE), 1),
            **{"PDL": False, **pdl.options(logits.device)},
        )


_ROUTE = Handwritten("moe_route", _launch)


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights, each [tokens, top_k], of the best experts in `logits`, [tokens, E].

    scoring      "softmax" or "sigmoid"
    renormalize  each token's weights add up to 1
    bias         [E], added to the scores for choosing the experts, but not to the weights
    """
    check_tensor("moe_route", "logits", logits, FLOATS)
    if logits.ndim != 2 or not 0 < logits.shape[1] <= _MOST_EXPERTS:
        raise OperandError(
            f"moe_route: 'logits' has the shape {list(logits.shape)}. It must be [tokens, E], with E from 1 to "
            f"{_MOST_EXPERTS}."
        )
    shape = logits.shape[0], whole_number("moe_route", "top_k", top_k, 1, logits.shape[1])
    if bias is not None:
        check_tensor("moe_route", "bias", bias, FLOATS, device=logits.device)
        if bias.shape != logits.shape[1:]:
            raise OperandError(f"moe_route: 'bias' has the shape {list(bias.shape)}, not [E] = [{logits.shape[1]}].")
    sigmoid = chosen("moe_route", "scoring", scoring, {"softmax": False, "sigmoid": True})
    outputs = [New(shape, torch.int32), New(shape, torch.float32)]
    ids, weights = _ROUTE(outputs, logits, bias, sigmoid, bool(renormalize), uses_torch("moe_route", backend, logits))
    return ids, weights
