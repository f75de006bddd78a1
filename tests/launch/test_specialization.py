"""After a warm call one thing changes, and the launch must be the one that Triton makes from scratch."""

import sys
from collections import namedtuple
from types import ModuleType

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from tests.standin import Pointer

from .helpers import Twins, define

pytestmark = pytest.mark.versions

CHANGES = {
    "dtype": lambda x: ({}, {"x": x.half()}),
    "alignment": lambda x: ({}, {"x": x[1:]}),
    "1 to 2": lambda x: ({"count": 1}, {"count": 2}),
    "16 to 17": lambda x: ({"count": 16}, {"count": 17}),
    "past 2^31": lambda x: ({"count": 2**31 - 16}, {"count": 2**31}),
    "past 2^63": lambda x: ({"count": 2**63 - 16}, {"count": 2**63}),
    "constexpr": lambda x: ({}, {"BLOCK": 512}),
    "num_warps": lambda x: ({"num_warps": 4}, {"num_warps": 8}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_argument(twins, x, change):
    before, after = ({"x": x, "count": 64, "factor": 0.5, "BLOCK": 1024} | part for part in CHANGES[change](x))
    old = twins.check(**before)
    assert twins.check(**after).binary != old.binary
    assert twins.check(**before) == old


def test_tensor_becomes_none(standin, x):
    def maybe_add(x, bias):
        if bias is not None:
            tl.store(x, tl.load(bias))

    twins = Twins(standin, maybe_add)
    assert twins.check(x, x).binary != twins.check(x, None).binary


def store_constant(x, VALUE: tl.constexpr):
    tl.store(x, VALUE)


@pytest.mark.parametrize("values", [(1, 1.0, True), (0.0, -0.0)], ids=str)
def test_constants_that_compare_equal(standin, x, values):
    twins = Twins(standin, store_constant)
    for value in values * 2:
        twins.check(x, value)
    assert len({twins.kernel[(1,)](x, value).hash for value in values}) == len(values)


def test_function_as_an_argument(standin, x):
    @triton.jit
    def double(value):
        return value * 2

    @ferrule.jit
    def halve(value):
        return value / 2

    def apply(x, FUNCTION: tl.constexpr):
        tl.store(x, FUNCTION(tl.load(x)))

    twins = Twins(standin, apply)
    assert twins.check(x, double).binary != twins.check(x, halve).binary


def test_namedtuples_that_differ_only_in_field_order(standin, x):
    def store_rows(x, shape):
        tl.store(x, shape.rows)

    twins = Twins(standin, store_rows)
    first, second = (namedtuple("Shape", fields)(2, 3) for fields in ("rows columns", "columns rows"))
    assert twins.check(x, first).binary != twins.check(x, second).binary


def test_unusual_tensors(twins, standin, x):
    parameter = torch.nn.Parameter(standin.tensor(64))
    moved = standin.tensor(64)
    for tensor in [parameter, parameter * 2, x[:0], x[5:5], x[0], x.expand(3, 64), moved]:
        twins.check(tensor, 64, 0.5)
    moved.data = x[1:]
    twins.check(moved, 64, 0.5)


def test_pointer_objects(twins, x):
    for pointer in [Pointer(0x1000), Pointer(0x1004), Pointer(0x1000, torch.float16), triton.reinterpret(x, tl.int32)]:
        twins.check(pointer, 64, 0.5)


@pytest.mark.parametrize(
    ("options", "attributes"),
    [
        ({"launch_pdl": True}, {"pdl"}),
        ({"launch_cooperative_grid": True}, {"cooperative"}),
        ({"num_ctas": 2}, {"cluster", "cluster_policy"}),
        ({"num_ctas": 16}, {"cluster", "cluster_policy"}),
        ({"num_ctas": 4, "launch_pdl": True}, {"cluster", "cluster_policy", "pdl"}),
        ({"num_warps": 1, "num_stages": 2, "maxnreg": 64}, set()),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_launch_options(twins, x, options, attributes):
    twins.check(x, 64, 0.5, 4096)
    launch = twins.check(x, 64, 0.5, 4096, grid=(3, 2), **options)
    assert {attribute[0] for attribute in launch.attributes} == attributes


def test_shared_memory(standin, x):
    def total(x):
        tl.store(x, tl.sum(tl.load(x + tl.arange(0, 1024))))

    assert Twins(standin, total).check(x).shared > 0


def test_parameter_named_like_an_option(standin, x):
    def fill(x, num_warps: tl.constexpr):
        tl.store(x, num_warps)

    twins = Twins(standin, fill)
    assert twins.check(x, num_warps=2).block != twins.check(x, 2).block


CALLEE = """
@triton.jit
def callee(value):
    return value * INNER + {}
"""
KERNEL = """
def kernel(x):
    tl.store(x, callee(tl.load(x)) * OUTER + tuning_knobs.OFFSET)
"""
EDITS = {
    "global": lambda scope: scope.update(OUTER=tl.constexpr(11)),
    "callee's global": lambda scope: scope.update(INNER=tl.constexpr(13)),
    "module attribute": lambda scope: setattr(scope["tuning_knobs"], "OFFSET", tl.constexpr(17)),
    "callee": lambda scope: define(CALLEE.format(19), scope),
}


# How a function is passed, and how the kernel gets at it.
PASSED = {
    "bare": (lambda f: f, "F"),
    "in a tuple": (lambda f: (f,), "F[0]"),
    "wrapped": (tl.constexpr, "F"),
    "wrapped in a tuple": (lambda f: (tl.constexpr(f),), "F[0]"),
}


@pytest.mark.parametrize("way", PASSED)
def test_an_edit_to_a_passed_function_gets_another_binary(standin, x, way, monkeypatch):
    def program(number):
        source = CALLEE.format(f"tuning_knobs.OFFSET + {number}")
        source += f"def kernel(x, F: tl.constexpr):\n    tl.store(x, {PASSED[way][1]}(tl.load(x)))\n"
        scope = define(source, {"INNER": tl.constexpr(5), "tuning_knobs": module})
        kernel = ferrule.jit(scope["kernel"])
        return lambda: kernel[(1,)](x, PASSED[way][0](scope["callee"])) and standin.take()[0].binary

    monkeypatch.setitem(sys.modules, "tuning_knobs", module := ModuleType("tuning_knobs"))
    module.OFFSET = tl.constexpr(0)
    binaries = [(first := program(2))(), program(3)()]  # the second finds its namesake on disk
    module.OFFSET = tl.constexpr(7)
    binaries.append(first())  # and this one in memory
    assert len(set(binaries)) == 3 and binaries[-1] == program(2)()


@pytest.mark.parametrize("edit", EDITS)
def test_edited_code(standin, x, edit, monkeypatch, tmp_path):
    def program() -> dict:
        module = ModuleType("tuning_knobs")
        module.OFFSET = tl.constexpr(7)
        monkeypatch.setitem(sys.modules, "tuning_knobs", module)
        scope = {"OUTER": tl.constexpr(3), "INNER": tl.constexpr(5), "tuning_knobs": module}
        return define(KERNEL, define(CALLEE.format(2), scope))

    scope = program()
    kernel = ferrule.jit(scope["kernel"])
    for step in range(4):
        if step == 2:
            EDITS[edit](scope)
        kernel[(1,)](x)
    _, old, *new = standin.take()

    scope = program()
    EDITS[edit](scope)
    # Triton's disk key misses some of these edits, so the reference must not share a cache.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "reference"))
    triton.jit(scope["kernel"])[(1,)](x)
    (expected,) = standin.take()
    assert expected.binary != old.binary
    assert new == [expected, expected]
