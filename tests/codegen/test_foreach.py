"""`op.foreach`: its results on the CPU, what reaches the driver, and what the compiler makes of its kernels."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

import ferrule
from examples import adamw
from ferrule.codegen.list_binding import bind_lists
from ferrule.codegen.lists import address_table
from ferrule.codegen.lists.items import check_items
from ferrule.triton_api import OutOfResources, binary_loader
from tests.launch.helpers import define, python_calls

from .layouts import assert_same
from .lists import compare_with_eager
from .operators import add, copy, eager_swiglu, mul, plus, sum_and_product, swiglu, where


def normal(*sizes, dtype=torch.float32):
    return [torch.randn(size, dtype=dtype) for size in sizes]


def assert_all_same(got, expected):
    assert isinstance(got, list)
    for pair in zip(got, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("seed", range(24))
def test_random_calls_equal_eager(seed):
    compare_with_eager(seed, "cpu", most_elements=3000, most_items=5)


def test_items_end_on_either_side_of_a_tile():
    operator = ferrule.pointwise(plus, config={"max_tile_size": 16, "max_grid_size": 3})
    memory = torch.zeros(400)
    sizes = [15, 16, 17, 1, 0, 32, 33, 4]
    views = [memory[50 * index : 50 * index + size] for index, size in enumerate(sizes)]
    operator.foreach(views, [index + 1 for index in range(len(sizes))], out=views)
    assert memory.view(8, 50).tolist() == [[at + 1] * size + [0] * (50 - size) for at, size in enumerate(sizes)]


def test_several_outputs_some_of_them_passed():
    a, b, given = normal(3, 5), normal(3, 5), [None, torch.empty(5, dtype=torch.float64)]
    totals, products = sum_and_product.foreach(a, b=tuple(b), out1=given)
    assert_all_same(totals, torch._foreach_add(a, b))
    assert_all_same(products, [a[0] * b[0], (a[1] * b[1]).double()])
    assert products[1] is given[1]
    assert sum_and_product.foreach([], 2) == ([], [])


def test_numbers_keep_all_their_bits():
    doubles, longs = normal(3, 4, dtype=torch.float64), [torch.arange(3), torch.arange(4)]
    for lists, numbers in [(doubles, [3.1415926, np.float64(1e-200)]), (longs, [2**62 + 1, np.int32(-7)])]:
        assert all(map(torch.equal, mul.foreach(lists, numbers), map(torch.mul, lists, numbers)))
    assert_all_same(where.foreach([True, False], doubles, 0.0), [doubles[0], doubles[1] * 0])


@triton.jit
def pick(a, b, flag, WEIGHTS: tl.constexpr):
    return (a if flag else b) * WEIGHTS[1]


def test_constants_are_shared_even_if_they_are_tuples():
    operator, a, b = ferrule.pointwise(pick, promotion_methods=[(0, 1, "DEFAULT")]), normal(3, 4), normal(3, 4)
    for weight in (2, 5):
        assert_all_same(operator.foreach(a, b, [True, False], (0, weight)), [a[0] * weight, b[1] * weight])


def test_fp8_negated_and_strided_buffers():
    x = torch.randn(6)
    codes = x.to(torch.float8_e4m3fn)
    assert_same(mul.foreach([codes], 2)[0].float(), codes.float() * 2)
    assert_all_same(add.foreach([x, x], 1), [x + 1, x + 1])
    assert_all_same(add.foreach([x, torch._neg_view(x)], 1), [x + 1, 1 - x])
    assert_all_same(copy.foreach([x, ferrule.StridedBuffer(x, strides=[-1], offset=5)]), [x, x.flip(0)])


@pytest.mark.parametrize(
    ("reads", "writes"),
    [
        ([(0, 8), (8, 16)], [(8, 16), (16, 24)]),
        ([(8, 16), (16, 24)], [(0, 8), (8, 16)]),
        ([(0, 8), (8, 16)], [(23, 31), (16, 24)]),
        ([(0, 8), (15, 23)], [(8, 16), (24, 32)]),
    ],
)
def test_items_that_overlap_run_in_turn(reads, writes):
    def views(memory, spans):
        return [memory[start:end] for start, end in spans]

    # Grouped by the numbers' types, the last item would run before the second.
    numbers, memory, expected = [0.5, 1, 2.0], torch.arange(32.0), torch.arange(32.0)
    add.foreach(normal(8, 8, 8), numbers, out=normal(8, 8, 8))  # leaves a plan for these layouts
    add.foreach([*normal(8), *views(memory, reads)], numbers, out=[*normal(8), *views(memory, writes)])
    for a, b, out in zip(views(expected, reads), numbers[1:], views(expected, writes), strict=True):
        torch.add(a, b, out=out)
    assert torch.equal(memory, expected)


def test_an_output_of_the_wrong_shape_is_resized():
    a, outputs = normal(3, 5), [torch.empty(3), torch.empty(0)]
    add.foreach(a, 1, out=outputs)
    assert_all_same(outputs, [x + 1 for x in a])


def _freed():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    return x


def _for_inference():
    with torch.inference_mode():
        return torch.ones(4)


BAD_ITEMS = {
    "can't be cast": lambda: (torch.ones(4), torch.ones(4, dtype=torch.int64)),
    "more than one element": lambda: (torch.ones(4), torch.ones(1).expand(4)),
    "refer to a single memory location": lambda: ((x := torch.ones(5))[:4], x[1:]),
    "has elements but no memory": lambda: (_freed(), torch.ones(4)),
    "inference tensor": lambda: (torch.ones(4), _for_inference()),
    "requires grad": lambda: (torch.ones(4, requires_grad=True), torch.ones(4)),
    "complex": lambda: (torch.ones(4, dtype=torch.complex64), torch.ones(4)),
}


@pytest.mark.parametrize("message", BAD_ITEMS)
def test_a_bad_item_is_refused_before_anything_is_written(message):
    add.foreach(normal(4, 4), 0.5, out=normal(4, 4))  # a warm plan must not hide it
    (a, out), first = BAD_ITEMS[message](), torch.zeros(4)
    with pytest.raises(RuntimeError, match=f"{message}.*At index 1"):
        add.foreach([torch.ones(4), a], 0.5, out=[first, out])
    assert (first._version, first.tolist()) == (0, [0] * 4)


def test_misshapen_calls():
    a = normal(2, 3)
    with pytest.raises(RuntimeError, match=r"'a' has 2 item\(s\) and 'out0' has 1"):
        add.foreach(a, 1, out=a[:1])
    with pytest.raises(TypeError, match="needs a list for 'out0'"):
        add.foreach(a, 1, out=a[0])
    with pytest.raises(TypeError, match="at least one list"):
        add.foreach(a[0], 1)
    with pytest.raises(TypeError, match=r"'b' must be a tensor or a number, not list.*index 0"):
        add.foreach(a, [a, a])


def test_gradients():
    a, b = [x.requires_grad_() for x in normal(3, 5)], torch.tensor(2.0, requires_grad=True)
    with torch.no_grad():
        assert not swiglu.foreach(a, b)[0].requires_grad
    got = torch.autograd.grad(torch.cat(swiglu.foreach(a, b)).sum(), [*a, b])
    torch.testing.assert_close(got, torch.autograd.grad(eager_swiglu(torch.cat(a), b).sum(), [*a, b]))


def test_the_default_dtype_and_edits_to_globals_take_effect():
    scope = define("def raised(x, y):\n    return x + y + STEP\n", {"STEP": tl.constexpr(1)})
    operator, x = ferrule.pointwise(triton.jit(scope["raised"])), [torch.arange(2)]
    assert_all_same(operator.foreach(x, 0.5), [x[0] + 1.5])
    scope["STEP"] = tl.constexpr(2)
    torch.set_default_dtype(torch.float64)
    try:
        assert_all_same(operator.foreach(x, 0.5), [x[0] + 2.5])
    finally:
        torch.set_default_dtype(torch.float32)


def test_threads_share_a_plan():
    def work(number):
        a = normal(5, 9)
        assert_all_same(add.foreach(a, [number, -number]), [a[0] + number, a[1] - number])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def test_a_dispatch_mode_and_torch_compile_see_a_call_for_each_item():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    def step(a, b):
        add.foreach(a, [1.0, 2.0], out=a)
        return sum_and_product.foreach(a, b)[1]

    a, b, seen = normal(3, 5), normal(3, 5), []
    with Watching():
        add.foreach(a, b)
    assert seen == [torch.ops.ferrule.call.default] * 2
    after = torch._foreach_add(a, [1.0, 2.0])
    assert_all_same(torch.compile(step, fullgraph=True, backend="aot_eager")(a, b), torch._foreach_mul(after, b))
    assert_all_same(a, after)


def test_the_adamw_example(capsys):
    adamw.main()
    assert "match torch.optim.AdamW's" in capsys.readouterr().out


def number(parameter):
    return int.from_bytes(parameter, "little", signed=True)


def rows_of(launch, count):
    address, items = map(number, launch.parameters[:2])
    return np.reshape((ctypes.c_int64 * (count * items)).from_address(address), (count, items)).tolist()


def addresses(tensors):
    return [x.data_ptr() for x in tensors]


@pytest.mark.versions
def test_one_launch_and_one_binary_whatever_the_sizes_and_addresses(gpu):
    operator, scale = ferrule.pointwise(plus), gpu.tensor()
    odd = [gpu.tensor(9)[1:], gpu.tensor(1), gpu.tensor(), gpu.tensor(0), gpu.tensor(3, 5).t(), gpu.tensor(5000)]
    cases = [odd, [gpu.tensor(16)], [gpu.tensor(size % 7 + 1) for size in range(1000)]]
    for tensors in cases:
        operator.foreach(tensors, scale, out=tensors)
    launches = gpu.take()
    assert [(number(launch.parameters[1]), launch.grid[0]) for launch in launches] == [(5, 7), (1, 1), (1000, 1000)]
    assert len({launch.binary for launch in launches}) == 1


@pytest.mark.versions
def test_a_launch_for_each_dtype_and_device_and_for_each_layout_that_is_out_of_step(gpu):
    new, operator = gpu.tensor, ferrule.pointwise(plus)
    a = [new(4), new(4, device=1), new(5, dtype=torch.int8), new(3, 4), new(6), new(7, device=1)]
    gpu.streams = [11, 22]
    operator.foreach(a, [*a[:3], new(4), *a[4:]])
    found = [(launch.name.removeprefix("plus_"), launch.device, launch.stream) for launch in gpu.take()]
    assert found == [("foreach", 0, 11), ("foreach", 1, 22), ("foreach", 0, 11), ("flat", 0, 11)]


def test_the_items_of_a_group_whose_binary_does_not_fit_run_alone(gpu, monkeypatch):
    def load(binary, device):
        if binary.name.endswith("foreach") and "i8" in binary.asm["ttir"]:
            raise OutOfResources(2, 1, "shared memory")
        return real(binary, device)

    real, operator, a = binary_loader.load, ferrule.pointwise(plus), [gpu.tensor(4), gpu.tensor(5, dtype=torch.int8)]
    monkeypatch.setattr(binary_loader, "load", load)
    for _ in range(2):
        operator.foreach(a, a, out=a)
        assert [launch.name for launch in gpu.take()] == ["plus_foreach", "plus_flat"]


def test_the_plans_stay_bounded(monkeypatch):
    monkeypatch.setattr("ferrule.codegen.lists.calls._MAX_ITEMS", 6)
    operator = ferrule.pointwise(plus)
    for size in range(8):
        operator.foreach([torch.ones(0, size)] * 2, 1)
        assert 0 < operator._lists.size() <= 4


@pytest.mark.versions
def test_only_items_that_overlap_need_a_launch_each(gpu):
    x, y = gpu.tensor(16).split(8)
    for a, outputs, launches in [([x, y], [x[:], y[:]], 1), ([x, x], [x, x], 2), ([x, y], [y, x], 2)]:
        add.foreach(a, 1.0, out=outputs)
        assert len(gpu.take()) == launches


@pytest.mark.versions
def test_a_warm_call_plans_nothing_and_uploads_new_addresses_and_numbers(gpu):
    operator, counts = ferrule.pointwise(plus), []
    for length, step in [(3, 1.0), (3, 2.0), (40, 3.0), (40, 4.0)]:
        a = [gpu.tensor(5000 + index) for index in range(length)]
        with python_calls() as calls:
            operator.foreach(a, [step] * length, out=a)
        counts.append(sum("ferrule/codegen" in code.co_filename for code in calls))
        [launch] = gpu.take()
        bits = [np.float64(step).view(np.int64)] * length
        assert rows_of(launch, 5)[1:] == [[x.numel() for x in a], addresses(a), bits, addresses(a)]
    assert counts[1] == counts[3] < counts[0]


@pytest.mark.versions
def test_0_dim_tensors_on_the_cpu_go_by_value(gpu):
    a = [gpu.tensor(4), gpu.tensor(5)]
    add.foreach(a, [torch.tensor(1.5), torch.tensor(2.5)], out=a)
    add.foreach(a, torch.tensor(3.5), out=a)
    add.foreach(a, [torch.tensor(1.5), 2.5], out=a)
    listed, shared, mixed = gpu.take()
    assert rows_of(listed, 5)[3] == rows_of(mixed, 5)[3] == np.array([1.5, 2.5]).view(np.int64).tolist()
    assert shared.parameters[4] == np.float32(3.5).tobytes()


@pytest.mark.versions
def test_a_captured_call_carries_its_table_in_launches(gpu):
    a = [gpu.tensor(size + 1) for size in range(100)]
    add.foreach(a, 1.0, out=a)
    [plain] = gpu.take()
    gpu.capturing = True
    add.foreach(a, 1.0, out=a)
    *writes, launch = gpu.take()
    assert (launch.binary, len(writes), len({each.binary for each in writes})) == (plain.binary, 2, 1)
    assert [(each.parameters[0], number(each.parameters[1])) for each in writes] == [
        (launch.parameters[0], start) for start in (0, 256)
    ]
    carried = [number(word) for each in writes for word in each.parameters[2:-2]]
    assert np.reshape(carried[:400], (4, 100)).tolist() == rows_of(plain, 4)


def test_the_carrier_stores_its_arguments():
    memory, words = torch.zeros(300, dtype=torch.int64), [(-3) ** (index % 40) for index in range(256)]
    address_table.carrier()[(1,)](memory, 20, *words)
    assert memory.tolist() == [0] * 20 + words + [0] * 24


def compiled(operator, target, *inputs):
    """The inputs have one item. A plan needs no memory, so CPU tensors give the kernel that a GPU's would."""
    calls, planner = operator._definition, operator._lists.planner
    lists = bind_lists(calls.schema, inputs, {})
    [group] = planner.groups(lists, check_items(calls, lists))
    passed = [value for position, value in enumerate(lists.values) if position not in group.spec.tabled]
    arguments = torch.int64, *group.extents, *passed, *group.tile.sides
    kernel = planner.kernel(group.spec)
    return ferrule.compile_async(kernel, *arguments, num_warps=group.tile.num_warps, target=target)[0]


@triton.jit
def everything(codes, mask, single, listed, flag, whole, shared, MODE: tl.constexpr):
    if MODE == "twice":
        codes = codes * 2
    return tl.where(mask & flag, codes * single, listed * shared), whole > 1


@pytest.mark.versions
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_feature_compiles(target):
    methods = [(0, "DEFAULT"), (5, "ALWAYS_BOOL")]
    operator, x = ferrule.pointwise(everything, promotion_methods=methods, config={"max_grid_size": 9}), torch.ones(4)
    inputs = [x.to(torch.float8_e4m3fn)], [x > 0], torch._neg_view(x[0]), [0.5], [True], [3], 2.0, "twice"
    assert compiled(operator, target, *inputs).result().name == "everything_foreach"


@pytest.mark.versions
def test_tensors_move_in_16_byte_vectors_and_never_through_shared_memory():
    x = torch.ones(8)
    step = compiled(adamw.adamw, "sm_90", [x], [x], [x], [x], [0.1], [0.1], 0.1, 0.1, 0.1, 0.1)
    scaling = compiled(mul, "sm_90", [x.bfloat16()], x[0])
    for future, inputs, outputs in [(step, 4, 3), (scaling, 1, 1)]:
        ptx = future.result().asm["ptx"]
        loads, stores = (len(re.findall(rf"{access}\.global\S*\.v4\.b32", ptx)) for access in ("ld", "st"))
        assert stores and loads * outputs == stores * inputs
        assert ".shared" not in ptx
