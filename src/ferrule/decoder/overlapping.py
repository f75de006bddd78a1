"""How the decoder's kernels overlap, by programmatic dependent launch (PDL).

Each kernel first releases the next, then fetches what no kernel of the pass writes, such as its weights, and only then
waits for the one ahead. So memory stays busy across the gaps. A pass starts with an ordinary launch, which waits for
whatever wrote the weights or the cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ferrule.codegen import pdl


def launch_options(device: torch.device, *, is_first: bool = False) -> dict[str, Any]:
    early = pdl.options(device)
    return {"PDL": bool(early), "enable_fp_fusion": True} | ({} if is_first else early)


@triton.jit
def release_next(PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    """Brings so many bytes from each pointer into L2. Both are multiples of 16. Any GPU with PDL can."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [starts.to(tl.int64), tl.full(starts.shape, BYTES, tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
