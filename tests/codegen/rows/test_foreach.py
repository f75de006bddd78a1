"""`reduction.foreach`: its results on the CPU, what reaches the driver, and what the compiler makes of its kernels."""

import re

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

import ferrule
from ferrule.codegen.list_binding import bind_lists
from ferrule.codegen.lists.items import check_items
from ferrule.codegen.lists.reductions import planner
from tests.launch.helpers import python_calls

from ..test_foreach import addresses, assert_all_same, normal, number
from .lists import check_lists, check_random_lists
from .operators import add, dot, moments, normed, peak, product, running_total, total
from .test_kernels import accesses


@pytest.fixture
def tiny_chunks(monkeypatch):
    """So that small tensors take several blocks to a chunk, and several steps to merge."""
    for name, value in {"CHUNK_BYTES": 256, "BLOCK_BYTES": 128, "UNALIGNED_STEP": 16, "SLOTS": 2}.items():
        monkeypatch.setattr(planner, name, value)


@pytest.mark.parametrize("seed", range(3))
def test_random_lists_equal_eager(seed, tiny_chunks):
    check_random_lists(seed, "cpu", [torch.bfloat16, torch.float32], most_elements=150, most_items=4)


def test_items_end_on_either_side_of_a_chunk_and_empty_ones_lie_anywhere(tiny_chunks):
    memory, sizes = torch.arange(400, dtype=torch.int32), [0, 63, 64, 0, 0, 65, 68, 1, 330, 0]
    views = [memory[index : index + size] for index, size in enumerate(sizes)]
    assert_all_same(total.foreach(views), [x.sum() for x in views])
    assert_all_same(total.foreach(views[3:5]), [torch.tensor(0)] * 2)
    assert total.foreach([]) == [] and peak.foreach(()) == ([], [])


def test_an_index_follows_the_shape_whatever_the_order_in_memory():
    check_lists([torch.randn(5, 7).t(), torch.randn(20_000), torch.randn(()).expand(3)])


@triton.jit
def term(x, scale, flag, index, count, POWER: tl.constexpr, extra=None):
    y = tl.where(flag, x * scale, index / count)
    if extra is not None:
        y += extra
    return y * y if POWER == 2 else y


weighed = ferrule.reduction(add, identity=0, map=term, promotion_methods=[(0, "DEFAULT")], name="weighed")


def test_every_kind_of_input_equals_the_calls_in_turn():
    x = [*normal(9, ()), torch._neg_view(torch.randn(5)), torch.randn(8).to(torch.float8_e4m3fn)]
    flags, extras = [each.float() > 0 for each in x], [None, None, torch.randn(5), 0.5]
    for scale, power in [(torch.tensor(0.5), 1), (0.25, 2), (0.25, 1)]:
        expected = [weighed(a, scale, flag, power, extra) for a, flag, extra in zip(x, flags, extras, strict=True)]
        found = weighed.foreach(x, scale, flags, power, extras)
        assert [each.dtype for each in found] == [each.dtype for each in x]
        assert_all_same([each.float() for each in found], [each.float() for each in expected])


def test_options_that_leave_more_than_a_number_go_in_turn():
    x = normal((2, 3), (4, 3))
    for dtype in (None, torch.float64, torch.float16):
        assert_all_same(total.foreach(x, dtype=dtype), [each.to(dtype).sum() for each in x])
    for dim in (0, 1, [0]):
        assert_all_same(total.foreach(x, dim), [each.sum(dim) for each in x])
    assert_all_same(total.foreach(x, keepdim=True), [each.sum((0, 1), True) for each in x])
    assert_all_same(running_total.foreach(x, 1), [each.cumsum(1) for each in x])
    assert_all_same(normed.foreach(x)[0], [normed(each)[0] for each in x])
    total.foreach(x, out=list(out := torch.empty(2)))
    torch.testing.assert_close(out, torch.stack([each.sum() for each in x]))


def test_an_error_gives_the_index():
    with pytest.raises(RuntimeError, match=r"does not broadcast.*At index 1"):
        dot.foreach(normal(3, 4), normal(3, 5))
    with pytest.raises(TypeError, match=r"dtype must be a torch\.dtype"):
        total.foreach(normal(3), dtype=[])


def test_results_are_tensors_of_their_own_to_autograd():
    first, second = total.foreach([torch.ones(2), torch.ones(3)])
    weight = torch.ones((), requires_grad=True)
    loss = second * weight
    loss += first.mul_(weight)
    assert torch.autograd.grad(loss, weight)[0] == 5


def test_gradients_modes_and_torch_compile_take_a_call_for_each_item():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.namespace)
            return function(*args, **kwargs or {})

    def backward(grad, x, y, dim, keepdim, dtype):
        return grad * y, grad * x

    operator, x, seen = ferrule.reduction(add, identity=0, map=product, backward=backward), normal(3, 5), []
    expected = [each @ each for each in x]
    with Watching():
        operator.foreach(x, x)
    assert seen.count("ferrule") == 2
    assert_all_same(torch.compile(lambda x: operator.foreach(x, x), fullgraph=True, backend="aot_eager")(x), expected)
    x[1].requires_grad_()
    assert_all_same(found := operator.foreach(x, x), expected)
    assert_all_same(list(torch.autograd.grad(found[1], x[1])), [2 * x[1]])


def test_batch_invariant_bits_are_those_of_the_item_alone():
    x = torch.randn(5001)[1:]
    lists = [x.clone(), x, torch.randn(3)]
    total.foreach(lists)  # a warm plan must not hide the setting
    with ferrule.settings(batch_invariant=True):
        aligned, unaligned, _ = total.foreach(lists)
        assert aligned == unaligned == total(x)


@pytest.mark.versions
def test_two_launches_and_two_binaries_whatever_the_sizes_and_addresses(gpu):
    new, chunk = gpu.tensor, planner.CHUNK_BYTES // 4
    odd = [new(9)[1:], new(1), new(), new(0), new(3, 5).t(), new(2 * chunk + 1)]
    for tensors in [odd, [new(16)], [new(size % 7 + 1) for size in range(2000)]]:
        results = total.foreach(tensors)
    launches = gpu.take()
    assert [launch.grid[0] for launch in launches] == [7, 6, 1, 1, 2000, 2000]
    assert len({launch.binary for launch in launches}) == 2
    parts, merge = launches[-2:]
    assert parts.parameters == merge.parameters
    assert addresses(results) == [number(merge.parameters[5]) + 4 * index for index in range(2000)]


@pytest.mark.versions
def test_launches_for_each_dtype_and_device_and_for_each_item_with_gaps(gpu):
    new, gpu.streams = gpu.tensor, [11, 22]
    total.foreach([new(4), new(4, device=1), new(5, dtype=torch.float8_e4m3fn), new(8)[::2], new(6), new(7, device=1)])
    found = [(launch.name.removeprefix("total_"), launch.stream) for launch in gpu.take()]
    pairs = [(name, stream) for stream in (11, 22, 11) for name in ("foreach", "foreach_merge")]
    assert found == [*pairs, ("row", 11)]


@pytest.mark.versions
def test_a_warm_call_runs_no_python_for_each_item(gpu):
    counts = []
    for length in (3, 3, 40, 40):
        tensors = [gpu.tensor(700 + index) for index in range(length)]
        with python_calls() as calls:
            total.foreach(tensors)
        counts.append(sum("ferrule/codegen" in code.co_filename for code in calls))
    assert counts[1] == counts[3] < counts[0]


def compiling(operator, target, *inputs, bits=32):
    """The inputs have one item. A plan needs no memory, so CPU tensors give the kernels that a GPU's would."""
    calls, lists = operator._definition, bind_lists(operator._definition.schema, inputs, {})
    [group] = operator._lists.planner.groups(lists, check_items(calls, lists))
    passed = [lists.values[at] for at in range(len(calls.stages.inputs)) if at not in group.spec.tabled]
    outputs = [each.rounding[-1] for each in group.spec.results]
    arguments = torch.int64, torch.int64, *group.extents, *passed, *outputs, *group.tile.sides
    kernels = [operator._lists.planner.kernel(group.spec, bits, phase) for phase in ("parts", "merge")]
    return [ferrule.compile_async(each, *arguments, num_warps=planner.NUM_WARPS, target=target)[0] for each in kernels]


@pytest.mark.versions
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_feature_compiles(target, tiny_chunks):
    x = torch.ones(4, dtype=torch.bfloat16)
    futures = compiling(moments, target, [x], 1, bits=64)
    if target == "sm_90":
        futures += compiling(weighed, target, [x], x[0], [True], 2)
    assert all(re.fullmatch(r"\w+_foreach(_merge)?", future.result().name) for future in futures)


@pytest.mark.versions
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_aligned_blocks_move_in_vectors_and_nothing_is_atomic(dtype):
    x = torch.ones(8, dtype=dtype)
    parts, merge = (future.result().asm["ptx"] for future in compiling(dot, "sm_90", [x], [x]))
    assert accesses(parts, "ld")[0] == planner.BLOCK_BYTES // 16 // (32 * planner.NUM_WARPS)
    assert not re.search(r"\b(atom|red)\.", parts + merge)


def test_an_item_of_2_to_the_31_elements_gets_wide_indices(monkeypatch):
    def bits(size):
        lists = bind_lists(total._definition.schema, ([torch.ones(2)],), {})
        [item] = check_items(total._definition, lists)
        view = item.operands[0].view._replace(shape=(size,))
        operands = item.operands[0]._replace(view=view), *item.operands[1:]
        total._lists.planner.groups(
            lists, [item._replace(operands=operands, results=item.results._replace(shape=(size,)))]
        )
        return asked.pop()

    asked, build = [], total._lists.planner.kernel
    monkeypatch.setattr(total._lists.planner, "kernel", lambda *key: asked.append(key[1]) or build(*key))
    assert [bits(2**30), bits(2**31 - 1), bits(2**33)] == [32, 64, 64]


def test_a_warm_call_checks_every_item_before_it_writes_any():
    x, y, first = torch.ones(2, 2), torch.ones(2, 2), torch.zeros(2)
    total.foreach([x, y], dim=0, out=[torch.empty(2), torch.empty(2)])
    with pytest.raises(RuntimeError, match="At index 1"):
        total.foreach([x, y], dim=0, out=[first, y[0]])
    assert first.tolist() == [0, 0]
