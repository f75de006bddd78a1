"""The kernel that draws a row's token from its summary.

Every filter keeps the scores above some floor, so only the groups whose maximum is above that floor are read again.
Top-k finds its floor by bisection, and min-p's follows from the maximum. Top-p is rejection sampling: a drawn token is
accepted if the tokens above it have less mass than p. Otherwise its score becomes the floor for the next draw.

A floor is held as an ordinal: the integer that orders as the fp32 score does, with consecutive floats 1 apart.
`source` is (the matrix, the row, the vocabulary, the row's scratch list of groups, its scratch masses).
"""

import triton
import triton.language as tl

from ferrule.kernel.decorators import jit
from ferrule.math import philox
from ferrule.sampling.summaries import load_scores, load_summary, masked_score, mass_of, option_of, scale_of

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _ordinal(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _score(ordinal: tl.tensor) -> tl.tensor:
    return (tl.abs(ordinal) | ((ordinal < 0).to(tl.int64) << 31)).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _list_groups(source: tl.tuple, wanted: tl.tensor) -> tl.tensor:
    """Writes the list of the wanted groups, and returns its length."""
    flags = wanted.to(tl.int32)
    tl.store(source[3] + tl.cumsum(flags) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def _load_listed(
    source: tl.tuple, first: tl.tensor, count: tl.tensor, PROBS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The listed groups from `first` on, whether each exists, and their scores as [groups, GROUP]."""
    matrix, row, vocabulary, listed, _ = source
    slot = first + tl.arange(0, BLOCK // GROUP)
    group = tl.load(listed + slot, slot < count, 0)
    tokens = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return group, slot < count, load_scores(matrix, row, tokens, (slot < count)[:, None] & (tokens < vocabulary), PROBS)


@triton.jit
def _bisect(
    x: tl.tensor,
    source: tl.tuple,
    count: tl.tensor,
    bounds: tl.tuple,
    k: tl.tensor,
    slack: tl.tensor,
    PROBS: tl.constexpr,
) -> tl.tensor:
    """A floor with k to k + `slack` scores above it, but for ties. The k-th score's ordinal is in (low, high].

    The scores are `x` and, with a `source`, the `count` listed groups of which `x` is the first tile. A bound moves
    past the pivot to the nearest score, so that no step is spent on an empty range.
    """
    low, high = bounds
    while high - low > 1:
        pivot = _score((low + high) >> 1)
        counts = (x > pivot).to(tl.int32)
        above, below = tl.where(x > pivot, x, _INFINITY), tl.where(x > pivot, -_INFINITY, x)
        if source is not None:
            for first in range(x.shape[0], count, x.shape[0]):
                more = _load_listed(source, first, count, PROBS, x.shape[1], x.shape[0] * x.shape[1])[2]
                counts += (more > pivot).to(tl.int32)
                above = tl.where(more > pivot, tl.minimum(above, more), above)
                below = tl.where(more > pivot, below, tl.maximum(below, more))
        surplus = tl.sum(counts) - k
        if surplus >= 0:
            low = _ordinal(tl.min(above)) - 1
            high = tl.where(surplus <= slack, low + 1, high)
        else:
            high = _ordinal(tl.max(below))
    return low


@triton.jit
def _top_k_floor(
    source: tl.tuple,
    maxima: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    k: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The top k tokens are above any floor that k maxima are above, so the exact search reads about k groups."""
    floor = _bisect(maxima, None, 0, (floor, ceiling), k, k // 4, PROBS)
    count = _list_groups(source, maxima > _score(floor))
    return _bisect(_load_listed(source, 0, count, PROBS, GROUP, BLOCK)[2], source, count, (floor, ceiling), k, 0, PROBS)


@triton.jit
def _masses_above(
    source: tl.tuple,
    maxima: tl.tensor,
    floor: tl.tensor,
    maximum: tl.tensor,
    scale: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Each group's mass of the tokens above the floor."""
    bound = _score(floor)
    count = _list_groups(source, maxima > bound)
    for first in range(0, count, BLOCK // GROUP):
        group, exists, x = _load_listed(source, first, count, PROBS, GROUP, BLOCK)
        tl.store(source[4] + group, tl.sum(tl.where(x > bound, mass_of(x, maximum, scale, PROBS), 0.0), 1), exists)
    tl.debug_barrier()
    return tl.load(source[4] + tl.arange(0, maxima.shape[0]), maxima > bound, 0.0)


@triton.jit
def _choose(masses: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """An index, by the inverse CDF. However the sums round, its mass is not zero."""
    reached = (masses > 0) & (tl.cumsum(masses) - masses <= uniform * tl.sum(masses))
    return tl.max(tl.where(reached, tl.arange(0, masses.shape[0]), 0))


@triton.jit
def _load_group(source: tl.tuple, group: tl.tensor, PROBS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    tokens = group * GROUP + tl.arange(0, GROUP)
    return load_scores(source[0], source[1], tokens, tokens < source[2], PROBS)


@triton.jit
def _first(condition: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(condition, tl.arange(0, condition.shape[0]), condition.shape[0] - 1))


@jit(do_not_specialize=["top_k"])
def draw_tokens(
    out: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    matrix: tl.tuple,
    key: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    vocabulary: tl.tensor,
    JOINT: tl.constexpr,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each row. Once the summary is loaded, its masses serve as scratch memory."""
    if PDL:
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    row_temperature, k = option_of(temperature, row).to(tl.float32), option_of(top_k, row)
    p, row_min_p = option_of(top_p, row).to(tl.float32), option_of(min_p, row).to(tl.float32)
    seed, scale, summary = tl.load(key), scale_of(row_temperature), summaries + row * 2 * GROUPS
    source = matrix, row, vocabulary, lists + row * GROUPS, summary + GROUPS
    maxima, maximum, masses = load_summary(summary, tl.cdiv(vocabulary, GROUP), scale, PROBS, GROUPS)
    floor, ceiling = _ordinal(tl.full((), masked_score(PROBS), tl.float32)), _ordinal(maximum)

    if (row_temperature > 0) & (ceiling > floor):
        total = tl.sum(masses)
        if (k > 0) & (k < vocabulary):
            floor = _top_k_floor(source, maxima, floor, ceiling, k, PROBS, GROUP, BLOCK)
            masses = _masses_above(source, maxima, floor, maximum, scale, PROBS, GROUP, BLOCK)
            if not JOINT:
                total = tl.sum(masses)
        if row_min_p > 0:
            cutoff = _ordinal(maximum * row_min_p if PROBS else maximum + tl.log2(row_min_p) / scale)
            if tl.minimum(cutoff, ceiling) - 1 > floor:
                floor = tl.minimum(cutoff, ceiling) - 1
                masses = _masses_above(source, maxima, floor, maximum, scale, PROBS, GROUP, BLOCK)
        budget = tl.where(p < 1, p * total, _INFINITY)
        token, counter = tl.full((), -1, tl.int32), row << 32
        while token < 0:
            group = _choose(masses, philox.uniform(seed, counter, tl.float32))
            x = _load_group(source, group, PROBS, GROUP)
            allowed = tl.where(x > _score(floor), mass_of(x, maximum, scale, PROBS), 0.0)
            within = _choose(allowed, philox.uniform(seed, counter + 1, tl.float32))
            score = tl.max(tl.where(tl.arange(0, GROUP) == within, x, -_INFINITY))
            token, counter = group * GROUP + within, counter + 2
            # The whole mass of the groups with a higher score is a bound that often saves reading them.
            if (score < maximum) & (tl.sum(tl.where(maxima > score, masses, 0.0)) >= budget):
                floor = _ordinal(score)
                masses = _masses_above(source, maxima, floor, maximum, scale, PROBS, GROUP, BLOCK)
                token = tl.where(tl.sum(masses) >= budget, -1, token)
    else:
        group = _first(maxima == maximum)
        token = group * GROUP + _first(_load_group(source, group, PROBS, GROUP) == maximum)
    tl.store(out + row, token)
