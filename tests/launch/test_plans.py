"""A launch plan sends the driver what the same launches do through Triton, and its program has Python's arithmetic."""

import operator
import random

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan
from ferrule.op.plan_cache import RecordedFunction
from ferrule.symbolic.symbols import select

from .helpers import define, library_calls, python_calls, scale

pytestmark = pytest.mark.versions


def test_a_plan_follows_its_operands_and_held_tensors(standin):
    def kernels(library):
        return library.autotune([library.Config({"BLOCK": 32})], key=["count"])(library.jit(scale)), library.jit(scale)

    (tuned, plain), (stock_tuned, stock_plain), held = kernels(ferrule), kernels(triton), standin.tensor(64)
    plan = LaunchPlan(2)
    plan.launch(tuned, (2,), *plan.operands[::-1], 0.5)
    plan.launch(plain, (3,), held, 1, 0.25, BLOCK=64, num_warps=2)
    run = plan.assemble()
    for count, start in [(64, 0), (64, 0), (64, 0), (63, 0), (64, 1), (64, 0)]:
        x = standin.tensor(65)[start:]
        held.set_(standin.tensor(65)[start:])
        with python_calls() as calls:
            run(count, x)
        launches = standin.take()
        stock_tuned[(2,)](x, count, 0.5)
        stock_plain[(3,)](held, 1, 0.25, BLOCK=64, num_warps=2)
        assert launches == standin.take()
    assert not library_calls(calls)


def test_edits_reach_a_plans_launch(standin, x):
    source = "def put(x, count{}, BLOCK: tl.constexpr):\n    tl.store(x, VALUE + count)\n"
    scope = define(source.format(""), {"VALUE": tl.constexpr(1)})
    kernel = ferrule.autotune([ferrule.Config({"BLOCK": 32})], key=[])(ferrule.jit(scope["put"]))
    plan = LaunchPlan(1)
    plan.launch(kernel, (1,), *plan.operands, 7)
    run = plan.assemble()

    def require_tritons_launch():
        for _ in range(4):
            run(x)
        triton.jit(scope["put"])[(1,)](x, 7, BLOCK=32)
        assert len(set(standin.take())) == 1

    require_tritons_launch()
    scope["VALUE"] = tl.constexpr(2)
    require_tritons_launch()
    kernel.fn = ferrule.jit(define(source.format(": tl.constexpr"), scope)["put"])
    require_tritons_launch()


def test_a_grid_and_a_hook_run_again_only_for_another_config(standin):
    @ferrule.jit
    def copy_block(source, BLOCK: tl.constexpr):
        source.store([BLOCK], source.load([0]))

    def hook(arguments):
        ran.append("hook")
        arguments["source"].block_shape = (arguments["BLOCK"],)

    def grid(meta):
        ran.append("grid")
        return (256 // meta["BLOCK"],)

    def direct(block):
        copy_block[(256 // block,)](triton.tools.tensor_descriptor.TensorDescriptor(x, [512], [1], [block]), block)
        return standin.take()

    ran, x, plan = [], standin.tensor(512), LaunchPlan(1)
    kernel = ferrule.autotune([ferrule.Config({"BLOCK": 32}, pre_hook=hook)], key=[])(copy_block)
    fields = {"shape": (512,), "strides": (1,), "block_shape": (4,)}
    plan.launch(kernel, grid, plan.call(native.descriptor, base=plan.operands[0], **fields))
    run = plan.assemble()
    for block in (32, 64):
        kernel.configs[0] = ferrule.Config({"BLOCK": block}, pre_hook=hook)
        for _ in range(5):
            ran.clear()
            run(x)
        assert not ran and set(standin.take()) == set(direct(block))


def test_a_recorded_grid_function_follows_the_sizes_and_the_config(standin):
    @ferrule.jit(do_not_specialize=["count"])
    def fill(x, count, bias, BLOCK: tl.constexpr):
        tl.store(x, count + BLOCK)

    def launch(x):
        ran.append(x)
        kernel[lambda meta: (triton.cdiv(meta["count"], meta["BLOCK"]), 3 if meta["bias"] is None else 1)](
            x, x.shape[0], None
        )

    ran, kernel = [], ferrule.autotune([ferrule.Config({"BLOCK": 32})], key=[])(fill)
    recorded = RecordedFunction("launch", launch, 1)
    for count in (1, 2):
        recorded(standin.tensor(count))
    ran.clear()
    for block in (32, 8):
        kernel.configs[0] = ferrule.Config({"BLOCK": block})
        for count in (100, 1000, 100):
            x, _ = standin.tensor(count), standin.take()
            with python_calls() as calls:
                recorded(x)
            assert [each.grid for each in standin.take()] == [(-(-count // block), 3, 1)]
        assert not ran and not library_calls(calls)


_OPERATIONS = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor")),
    lambda a, b: a << (b & 31),
    lambda a, b: a >> (b & 127),
    lambda a, b: (a - b).bit_length(),
    lambda a, b: select(a < b, a, -b),
    lambda a, b: select(a == b, 3, a),
    min,
]


@pytest.mark.parametrize("seed", range(20))
def test_a_general_plan_has_pythons_arithmetic(seed):
    """Or else it leaves the call to Python, as it must after a division by zero or past 64 bits."""
    rng = random.Random(seed)
    steps = [(rng.choice(_OPERATIONS), rng.randrange(at), rng.randrange(at)) for at in range(4, 12)]

    def compute(x):
        in_python.append(x)
        numbers = [*x.shape, x.shape[0] - 40, -3]
        for operation, left, right in steps:
            numbers.append(operation(numbers[left], numbers[right]))
        return tuple(numbers)

    def outcome(function, x):
        try:
            return function(x)
        except ZeroDivisionError:
            return None

    in_python, recorded, served = [], RecordedFunction("compute", compute, 1), 0
    for _ in range(200):
        x = torch.zeros(1).expand(*(rng.randrange(1, 2 ** rng.choice([2, 6, 30])) for _ in range(2)))
        expected = outcome(compute, x)
        in_python.clear()
        assert outcome(recorded, x) == expected
        served += not in_python or expected is None
    assert served > 100
