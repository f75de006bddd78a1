"""The named groups in which the attention kernels' parameters travel.

A kernel's entry point takes each group's fields one by one, and regroups them. As tuple arguments they would cost
compiles, since Triton specializes on every integer in a tuple, and the launcher would read them anew on each call.

The portable kernel keeps pointers out of its groups: the tuner takes a pointer given to a constructor for written.
"""

from collections import namedtuple

# In multiples of UNIT elements. `v_start` is the values' offset in a cache that holds both keys and values.
QueryStrides = namedtuple("QueryStrides", "q_token q_head rest_token rest_head")
CacheStrides = namedtuple("CacheStrides", "k_page k_slot k_head v_page v_slot v_head v_start")
# An `lse_scale` of 0 means no LSE. `stats_at` is the offset of the KV splits' softmax statistics in the workspace.
OutputLayout = namedtuple("OutputLayout", "out_token out_head lse_token lse_head lse_scale stats_at tile_rows")
# The batch's load class, which only the tuner reads; offsets into the plan's table; the programs and the KV heads.
PlanSizes = namedtuple("PlanSizes", "load constants_at items_at pages_at programs heads")
# For a batch that is scheduled on the device. `queries` counts those of each request, or with a `q_indptr` all.
# A row of the block table has room for `capacity` keys, and the cache has `pages`. A KV split is `share` of the batch's
# keys long, and at least `shortest`. Splitting adds at most `extras` work items, and takes at most `merges` records.
Paging = namedtuple("Paging", "requests queries row_stride capacity pages share shortest extras merges_at merges")
# With GAP, a work item may skip a range of keys.
Mods = namedtuple("Mods", "SCORE_MODS MASK_MODS GAP")
# PAGE is 0 for ragged keys. A head of q or k is loaded in two parts, of FIRST and REST dims.
HeadShape = namedtuple("HeadShape", "GROUP PAGE FIRST REST VALUE LATENT ROPE")
# FP8 names a format that is read as bytes. WIDE asks for 64-bit offsets. With ALIKE, k and v share their offsets.
Addressing = namedtuple("Addressing", "FP8 UNIT WIDE ALIKE")
# For fp8_decode.py: the MMAs run in float16, the values are read in pairs, and the pairs are widened in assembly.
Widening = namedtuple("Widening", "HALVES PAIRS PTX")

# The arguments of Hopper's warpgroups. `Handover` goes from MLA's first consumer to its second.
# A warpgroup cannot be passed None, so `sinks` and `prefix` are tuples of their pointers, or empty.
Shared = namedtuple("Shared", "q_first q_second k_first k_second v full empty")
Handover = namedtuple("Handover", "probs factors")
Grid = namedtuple("Grid", "table programs heads")
Inputs = namedtuple("Inputs", "q q_rest q_strides k v page_ids kv_strides")
# For TMA: a head's first element as a pointer and as the `corner` of the descriptor's matrix, and the rows of a page.
CacheMap = namedtuple("CacheMap", "descriptor head strides page_rows corner")
Scoring = namedtuple("Scoring", "constants scale out_scale score_args mask_args sinks prefix")
Outputs = namedtuple("Outputs", "out lse partials layout")

# These change with the batch, which must not cause a compile.
UNSPECIALIZED = [*QueryStrides._fields, *CacheStrides._fields, *OutputLayout._fields, *PlanSizes._fields]
UNSPECIALIZED += Paging._fields


def pickle_by_value(*groups: type) -> None:
    """A compile worker would otherwise import this package, and PyTorch with it, to find the classes."""
    for group in groups:
        group.__module__ = "attention_kernels"


pickle_by_value(QueryStrides, CacheStrides, OutputLayout, Paging, Mods, HeadShape)
pickle_by_value(Shared, Handover, Grid, Inputs, CacheMap, Scoring, Outputs)
