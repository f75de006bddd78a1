"""A chain of prepared launches sends the driver what the same launches do through Triton."""

import pytest
import triton
import triton.language as tl

import ferrule
from ferrule.launch.layers import native

from .helpers import define, library_calls, python_calls, scale

pytestmark = pytest.mark.versions


def test_a_chain_follows_its_operands_and_held_tensors(standin):
    def kernels(library):
        return library.autotune([library.Config({"BLOCK": 32})], key=["count"])(library.jit(scale)), library.jit(scale)

    (tuned, plain), (stock_tuned, stock_plain), held = kernels(ferrule), kernels(triton), standin.tensor(64)
    second = native.Prepared(plain[(3,)], b"", (held, 1, 0.25, 64, 2), ("BLOCK", "num_warps"))
    chain = native.Prepared(tuned[(2,)], bytes([1, 0]), (0.5,), (), second)
    for count, start in [(64, 0), (64, 0), (64, 0), (63, 0), (64, 1), (64, 0)]:
        x = standin.tensor(65)[start:]
        held.set_(standin.tensor(65)[start:])
        with python_calls() as calls:
            chain(count, x)
        launches = standin.take()
        stock_tuned[(2,)](x, count, 0.5)
        stock_plain[(3,)](held, 1, 0.25, BLOCK=64, num_warps=2)
        assert launches == standin.take()
    assert not library_calls(calls)


def test_edits_reach_a_warm_prepared_launch(standin, x):
    source = "def put(x, count{}, BLOCK: tl.constexpr):\n    tl.store(x, VALUE + count)\n"
    scope = define(source.format(""), {"VALUE": tl.constexpr(1)})
    kernel = ferrule.autotune([ferrule.Config({"BLOCK": 32})], key=[])(ferrule.jit(scope["put"]))
    prepared = native.Prepared(kernel[(1,)], bytes([0]), (7,), ())

    def require_tritons_launch():
        for _ in range(4):
            prepared(x)
        triton.jit(scope["put"])[(1,)](x, 7, BLOCK=32)
        assert len(set(standin.take())) == 1

    require_tritons_launch()
    scope["VALUE"] = tl.constexpr(2)
    require_tritons_launch()
    kernel.fn = ferrule.jit(define(source.format(": tl.constexpr"), scope)["put"])
    require_tritons_launch()
