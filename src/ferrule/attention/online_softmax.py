"""The online softmax of both GPU kernels, in base 2, around the variant's score and mask mods."""

import triton
import triton.language as tl

from ferrule.attention.variants import LOG2_E, Context, apply_mask_mods, apply_score_mods, shift_lse, softmax_scale

# From this base-2 score on, neighbouring floats are at least 16 apart, so the softmax is a maximum at any scale.
HUGE = tl.constexpr(2.0**28)
# A launch option of every attention kernel. Triton's default depends on its release and on the environment.
FP_FUSION = {"enable_fp_fusion": True}


@triton.constexpr_function
def padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def finite_shift(row_max: tl.tensor) -> tl.tensor:
    """The value to subtract before an exponential. It is 0 for a fully masked row, where -inf would give NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def read_scale(scale: tl.tensor) -> tl.tensor:
    """A scale is a number, or a pointer to one."""
    if scale.dtype.is_ptr():
        return tl.load(scale)
    else:
        return scale


@triton.jit
def _scales(context: Context, MODS: tl.constexpr) -> tl.tuple:
    """The softmax scale, and that scale rounded up to a power of 2."""
    scale = softmax_scale(context, MODS)
    bits = (scale.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
    return scale, bits.to(tl.float32, bitcast=True)


@triton.jit
def update(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, start: tl.tensor, context: Context,
    mask_data: tl.tensor, MODS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One mainloop step: the unnormalized probabilities, the accumulator's rescale factor, the new maximum and sum."""
    scores, work = apply_score_mods(scores, start, context, MODS), context.work
    if scores.shape[0] < 64 or ((start < work.unmasked_start) | (start + scores.shape[1] > work.unmasked_end)):
        scores = tl.where(apply_mask_mods(start, context, mask_data, MODS), scores, float("-inf"))
    # An FMA subtracts the rounded maximum from unrounded products. The difference is common to the row and cancels,
    # but past HUGE it would overflow exp2. Such rows are scaled by a power of 2, whose products are exact.
    scale, power = _scales(context, MODS)
    block_max = tl.max(scores, 1)
    row_scales = tl.where(tl.abs(block_max * scale) < HUGE, scale, power)
    new_max = tl.maximum(row_max, block_max * row_scales)
    shift = finite_shift(new_max)
    probs, rescale = tl.exp2(tl.fma(scores, row_scales[:, None], -shift[:, None])), tl.exp2(row_max - shift)
    return probs, rescale, new_max, row_sum * rescale + tl.sum(probs, 1)


@triton.jit
def _with_score(score: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """As `update`, for one more score in each row."""
    new_max = tl.maximum(row_max, score)
    shift = finite_shift(new_max)
    prob, rescale = tl.exp2(score - shift), tl.exp2(row_max - shift)
    return prob, rescale, new_max, row_sum * rescale + prob


@triton.jit
def prefix_rows(context: Context, heads: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Each row's index in the shared prefix's state, and whether this work item adds it. Idle requests do not."""
    work, rows = context.work, context.rows
    return rows.tokens * heads * GROUP + rows.q_heads, rows.valid & (work.part == 0) & (work.key_count > 0)


@triton.jit
def finish(
    row_max: tl.tensor, row_sum: tl.tensor, out_scale: tl.tensor, sinks: tl.tensor, prefix_lse: tl.tensor,
    context: Context, MODS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The factors of each row's accumulator and of its output over a shared prefix, then its maximum and its sum.

    The LSE is the maximum plus log2 of the sum. A sink joins a tile's first KV split, so a merge counts it once.
    """
    scale, power = _scales(context, MODS)
    row_max = shift_lse(tl.where(tl.abs(row_max) < HUGE, row_max, row_max * (scale / power)), context, MODS)
    if sinks is not None:
        sink = tl.load(sinks + context.rows.q_heads, context.work.part == 0, float("-inf")).to(tl.float32) * LOG2_E
        _, rescale, row_max, row_sum = _with_score(sink, row_max, row_sum)
        out_scale *= rescale
    prefix_factors = 0.0
    if prefix_lse is not None:
        prob, rescale, row_max, row_sum = _with_score(prefix_lse, row_max, row_sum)
        out_scale *= rescale
        prefix_factors = tl.where(row_sum == 0, 0.0, prob / row_sum)
    return tl.where(row_sum == 0, 0.0, out_scale / row_sum), prefix_factors, row_max, row_sum
