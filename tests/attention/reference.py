"""Attention of one request, written out in float64 from its definition."""

import math

import torch


def slopes(heads):
    whole = 2 ** int(math.log2(heads))
    return [
        2 ** (-8 * (h + 1) / whole) if h < whole else 2 ** (-4 * (2 * (h - whole) + 1) / whole) for h in range(heads)
    ]


def rotated(x, positions, scale=1.0, theta=1e4, dims=None, interleave=False):
    """x is [tokens, heads, dims]. Each pair is rotated as a complex number."""
    x, dims = x.double().clone(), dims or x.shape[-1]
    pairs = torch.arange(dims // 2, device=x.device)
    first, second = (2 * pairs, 2 * pairs + 1) if interleave else (pairs, pairs + dims // 2)
    angles = positions.double()[:, None, None] / scale * theta ** (-2 * pairs.double() / dims)
    result = torch.complex(x[..., first], x[..., second]) * torch.polar(torch.ones_like(angles), angles)
    x[..., first], x[..., second] = result.real, result.imag
    return x


def attention(
    q,
    k,
    v,
    scale,
    *,
    causal=False,
    mask=None,
    items=None,
    window=-1,
    cap=None,
    positions="NONE",
    rope=(),
    sinks=None,
    variant=None,
):
    """The output and the LSE in base 2. `items` is the prefix's length, and each later token's place in its item.

    `variant` takes the scores, the queries' positions and the keys' indices, and gives new scores.
    """
    q, k, v = q.double(), k.double(), v.double()
    i, j = torch.arange(len(q), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    p = i + len(k) - len(q)
    if positions == "ROPE_LLAMA":
        q, k = rotated(q, p[:, 0], *rope), rotated(k, j, *rope)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = scale * torch.einsum("ihd,jhd->hij", q, k)
    if positions == "ALIBI":
        scores = scores + scores.new_tensor(slopes(q.shape[1]))[:, None, None] * (j - i)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if variant:
        scores = variant(scores, p, j)
    seen = mask if mask is not None else j <= p if causal or items else (j >= 0) & (i >= 0)
    if items:
        prefix, places = items
        depth = p.new_tensor([places[at - prefix] if at >= prefix else 0 for at in p[:, 0].tolist()])[:, None]
        seen = seen & ((p < prefix) | (j < prefix) | (j > p - depth))
    if window >= 0:
        seen = seen & (j >= p - window)
    scores = scores.masked_fill(~seen, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(q), 1)], -1)
    weights = scores.softmax(-1).nan_to_num(0)[..., : len(k)]
    return torch.einsum("hij,jhd->ihd", weights, v), scores.logsumexp(-1).T / math.log(2)
