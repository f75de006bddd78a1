"""The shared-memory pipeline with its full and empty barriers, the ping-pong, and the persistent tile scheduler."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ferrule.triton_api.gluon_names import thread_barrier

STAGES = gl.constexpr(2)
GROUP_ROWS, GROUP_THREADS = gl.constexpr(64), gl.constexpr(128)
# Indices into the arrays of barriers: the queries, then each stage of the keys and of the values.
QUERIES, KEYS_AT, VALUES_AT = gl.constexpr(0), gl.constexpr(1), gl.constexpr(3)
# MLA's values are its keys, so the values' barriers guard the probabilities that one consumer hands to the other.
PROBS = VALUES_AT
# Each thread has 16 bytes of a row, and eight threads a cache line.
BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
BOX = gl.constexpr(64)  # the slots and the columns of a TMA copy, which is as wide as the swizzle
# The first of the consumers' two named barriers. Triton takes 0 to 3 for three warpgroups.
_PING_PONG_AT = gl.constexpr(8)


@gluon.jit
def buffers(
    dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], SWIZZLED)


@gluon.jit
def barriers(ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    array = gl.allocate_shared_memory(gl.int64, [1 + 2 * STAGES, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(1 + 2 * STAGES):
        mbarrier.init(array.index(each), count=ARRIVALS)
    return array


@gluon.jit
def await_block(full: gl.shared_memory_descriptor, at: gl.constexpr, count: gl.tensor) -> None:
    """`count` numbers the KV blocks across all of a CTA's programs."""
    mbarrier.wait(full.index(at + count % STAGES), count // STAGES & 1)


@gluon.jit
def release(barrier: gl.shared_memory_descriptor, ARRIVALS: gl.constexpr = 1) -> None:
    thread_barrier()  # one thread arrives for the warpgroup
    mbarrier.arrive(barrier, count=ARRIVALS)


@gluon.constexpr_function
def _named_barrier(action: str, number: int) -> str:
    return f"bar.{action} {number}, 256; mov.b32 $0, 0;"


@gluon.jit
def await_tensor_cores(PART: gl.constexpr) -> None:
    """Blocks this consumer until the other has called `yield_tensor_cores`. The calls must pair up one to one."""
    gl.inline_asm_elementwise(_named_barrier("sync", _PING_PONG_AT + PART), "=r", [], gl.int32, False, 1)


@gluon.jit
def yield_tensor_cores(PART: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_named_barrier("arrive", _PING_PONG_AT + 1 - PART), "=r", [], gl.int32, False, 1)


@gluon.jit
def program_of(turn: gl.tensor) -> gl.tensor:
    """Programs are sorted by length, so dealing them to the CTAs in snake order balances the load."""
    cta, ctas = gl.program_id(0), gl.num_programs(0)
    return turn * ctas + gl.where(turn % 2 == 0, cta, ctas - 1 - cta)


@gluon.jit
def turns(programs: gl.tensor) -> gl.tensor:
    whole = programs // gl.num_programs(0)
    return whole + (program_of(whole) < programs).to(gl.int32)
