"""The pass over all the scores, which summarizes each group of consecutive tokens, and the softmax from summaries.

A score is a logit or, with PROBS, a probability. A token's mass is its unnormalized probability. A row's summary is
the maximum score of each group, followed by the mass of each group. For logits, a mass is relative to its group's
maximum.

`matrix` is (the scores, their row stride, their column stride). An option is a number, or a pointer to one per row.
"""

import triton
import triton.language as tl

from ferrule.kernel.decorators import jit

_LOG2_E = tl.constexpr(1.4426950408889634)
# Infinite scores are clamped, so that differences of logits and sums of probabilities are never NaN.
LARGEST_LOGIT, LARGEST_PROBABILITY = tl.constexpr(3.4028234663852886e38), tl.constexpr(2.0**100)
# The bounds on a temperature, within which its reciprocal is neither zero nor infinite.
MIN_TEMPERATURE, MAX_TEMPERATURE = tl.constexpr(2.0**-100), tl.constexpr(2.0**100)


@triton.constexpr_function
def masked_score(probs: bool) -> float:
    return 0.0 if probs else float("-inf")


@triton.jit
def option_of(option: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(option + row) if option.dtype.is_ptr() else option


@triton.jit
def scale_of(temperature: tl.tensor) -> tl.tensor:
    """The factor of a logit in `exp2`."""
    return _LOG2_E / tl.where(temperature > MIN_TEMPERATURE, tl.minimum(temperature, MAX_TEMPERATURE), MIN_TEMPERATURE)


@triton.jit
def load_scores(matrix: tl.tuple, row: tl.tensor, tokens: tl.tensor, mask: tl.tensor, PROBS: tl.constexpr) -> tl.tensor:
    """Scores in fp32. NaN and negative probabilities count as masked."""
    scores, row_stride, column_stride = matrix
    MASKED: tl.constexpr = masked_score(PROBS)
    x = tl.load(scores + row * row_stride + tokens.to(tl.int64) * column_stride, mask, MASKED).to(tl.float32)
    return tl.where(x > MASKED, tl.minimum(x, LARGEST_PROBABILITY if PROBS else LARGEST_LOGIT), MASKED)


@triton.jit
def mass_of(x: tl.tensor, maximum: tl.tensor, scale: tl.tensor, PROBS: tl.constexpr) -> tl.tensor:
    return x if PROBS else tl.exp2((x - tl.maximum(maximum, -LARGEST_LOGIT)) * scale)


@triton.jit
def load_summary(
    summary: tl.tensor, groups: tl.tensor, scale: tl.tensor, PROBS: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tuple:
    """The groups' maxima, the row's maximum, and the groups' masses relative to the row's maximum."""
    group = tl.arange(0, GROUPS)
    maxima = tl.load(summary + group, group < groups, masked_score(PROBS))
    masses = tl.load(summary + GROUPS + group, group < groups, 0.0)
    maximum = tl.max(maxima)
    return maxima, maximum, masses if PROBS else masses * mass_of(maxima, maximum, scale, PROBS)


@jit
def summarize_groups(
    summaries: tl.tensor,
    matrix: tl.tuple,
    temperature: tl.tensor,
    vocabulary: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    tiles = tl.cdiv(vocabulary, BLOCK)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    group = tl.program_id(0) % tiles * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    tokens = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = load_scores(matrix, row, tokens, tokens < vocabulary, PROBS)
    maxima = tl.max(x, 1)
    masses = tl.sum(mass_of(x, maxima[:, None], scale_of(option_of(temperature, row).to(tl.float32)), PROBS), 1)
    summary = summaries + row * 2 * GROUPS
    tl.store(summary + group, maxima, group < GROUPS)
    tl.store(summary + GROUPS + group, masses, group < GROUPS)


@jit
def normalize_rows(
    probs: tl.tensor,
    summaries: tl.tensor,
    matrix: tl.tuple,
    temperature: tl.tensor,
    vocabulary: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program's BLOCK of logits is one group of the summary."""
    if PDL:
        tl.extra.cuda.gdc_wait()
    tiles = tl.cdiv(vocabulary, BLOCK)
    # In reverse, so that the first programs read the logits that are still in L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row, tokens = (program // tiles).to(tl.int64), program % tiles * BLOCK + tl.arange(0, BLOCK)
    x = load_scores(matrix, row, tokens, tokens < vocabulary, False)
    scale = scale_of(option_of(temperature, row).to(tl.float32))
    _, maximum, masses = load_summary(summaries + row * 2 * GROUPS, tiles, scale, False, GROUPS)
    reciprocal = 1 / tl.maximum(tl.sum(masses), 1.0)  # only a wholly masked row has less mass than 1
    tl.store(probs + row * vocabulary + tokens, mass_of(x, maximum, scale, False) * reciprocal, tokens < vocabulary)
