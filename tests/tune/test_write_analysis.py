import pytest
import triton
import triton.language as tl

from ferrule.gemm.template import multiply
from ferrule.tune.write_analysis import RAW, effects_of

POINTER = tl.constexpr(tl.pointer_type(tl.float32))


@triton.jit
def put(value, where):
    tl.store(where, value)


@triton.jit
def advance(pointer):
    return pointer + 1, 0


@triton.jit
def by_keyword_in_a_callee(a, b, c):
    put(where=advance(b)[0], value=tl.load(a))


@triton.jit
def swapped_in_a_loop(a, b, c):
    p, q = a, b
    for _ in range(2):
        tl.store(p, tl.load(c))
        p = q


@triton.jit
def selected(a, b, c):
    tl.atomic_max(tl.where(tl.load(c) > 0, a, b), 1)


@triton.jit
def at_loaded_indices(a, b, c):
    tl.store(a + tl.load(b), 1, mask=tl.load(c) > 0)


@triton.jit
def block_pointer(a, b, c):
    tl.store(tl.advance(tl.make_block_ptr(b, (8,), (1,), (0,), (8,), (0,)), (8,)), tl.load(a))


@triton.jit
def descriptor(a, b, c):
    tl.make_tensor_descriptor(c, [8], [1], [8]).store([0], a.load([0]))


@triton.jit
def assembly(a, b, c):
    tl.inline_asm_elementwise("st.global.b32 [$1], 0;", "=r,l", [b], tl.int32, False, 1)


@triton.jit
def recast_after_an_offset(a, b, c):
    row = tl.load(b)
    a += row * 4
    tl.store((a + row).to(tl.pointer_type(tl.int32)), 1)


@triton.jit
def from_a_table(a, b, c):
    tl.store(tl.load(a).to(POINTER), 1)


@triton.jit
def from_a_table_under_one_name(a, b, c):
    a = tl.load(a + 1)
    a = a.to(tl.pointer_type(tl.float32))
    tl.store(a + 1, 1)


@triton.jit
def typed_like_another(a, b, c):
    tl.store(tl.cast(tl.load(a), b.dtype), 1)


@triton.jit
def only_reads_from_a_table(a, b, c):
    tl.store(b, tl.load(tl.load(a).to(POINTER)))


@triton.jit
def narrowed_for_a_descriptor(a, b, c):
    b.store([0], a.load([0]).to(b.dtype))


@triton.jit
def through_an_unknown_object(a, b, c, WRITER: tl.constexpr):
    WRITER.store(b + tl.load(a))


@pytest.mark.versions
@pytest.mark.parametrize(
    ("fn", "written"),
    [
        (by_keyword_in_a_callee, {"b"}),
        (swapped_in_a_loop, {"a", "b"}),
        (selected, {"a", "b"}),
        (at_loaded_indices, {"a"}),
        (block_pointer, {"b"}),
        (descriptor, {"c"}),
        (assembly, {"b"}),
        (recast_after_an_offset, {"a"}),
        (from_a_table, {RAW}),
        (from_a_table_under_one_name, {"a", RAW}),
        (typed_like_another, {RAW}),
        (only_reads_from_a_table, {"b"}),
        (narrowed_for_a_descriptor, {"b"}),
        (through_an_unknown_object, {"b"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_finds_what_is_written(fn, written):
    assert effects_of(fn, frozenset("abc")).writes & {*"abc", RAW} == written


@pytest.mark.versions
def test_ferrules_own_matmul_is_not_taken_to_write_its_operands():
    """One false write through a raw address would leave every product untuned."""
    tensors = frozenset({"a", "b", "out", "block_scales", "offsets"})
    assert effects_of(multiply, tensors).writes & {*tensors, RAW} == {"out"}
    assert not effects_of(multiply, tensors | {"extras", "prologue_operands"}).writes & {"a", "b", RAW}
