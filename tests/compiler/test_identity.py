import functools
import re
from types import SimpleNamespace

import pytest
import torch

import ferrule
from ferrule.triton_api.code import code_of, describe
from tests.launch.helpers import define

pytestmark = pytest.mark.versions

SOURCE = """
N = tl.constexpr(3)
@triton.jit
def number():
    return N + 1
@triton.jit
def kernel(x):
    tl.store(x, number())
"""


def digest(source):
    return code_of(define(source, {})["kernel"]).digest


def test_moving_or_commenting_a_kernel_keeps_its_identity():
    assert digest(SOURCE) == digest("\n\n" + SOURCE.replace("number())", "number())  # why"))


@pytest.mark.parametrize("edit", [("(3)", "(4)"), ("(3)", "(3.0)"), ("N + 1", "N + 2"), ("(x, n", "(x + 1, n")])
def test_an_edit_changes_the_identity(edit):
    assert digest(SOURCE) != digest(SOURCE.replace(*edit))


def scaled(args, factor):
    return args["n"] * factor


class Rule:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, args):
        return scaled(args, self.factor)


def wrap(rule):
    return lambda args: rule(args)


@pytest.mark.parametrize(
    "make",
    [
        lambda factor: lambda args: args["n"] * factor,
        lambda factor: lambda args, factor=factor: args["n"] * factor,
        lambda factor: wrap(lambda args: args["n"] * factor),
        lambda factor: functools.partial(lambda args, factor: args["n"] * factor, factor=factor),
        lambda factor: Rule(factor).apply,
    ],
)
def test_functions_are_told_apart_by_what_they_capture_and_not_by_address(make):
    first, second, other = make(2), make(2), make(3)
    assert describe(first) == describe(second) != describe(other)


def test_a_function_may_capture_itself():
    def countdown(n):
        return n and countdown(n - 1)

    assert "countdown" in describe(countdown)


IN_PLACE = """
class Base:
    SIZE, _PRIVATE, SIZES = tl.constexpr(2), tl.constexpr(2), [2]
    class Inner:
        SIZE = tl.constexpr(2)
class Options(Base): ...
class Holder: ...
TABLE, HELD = {{"sizes": [2]}}, Holder()
HELD.size = 2
SPACE = Namespace(size=2, inner=Namespace(size=2))
SPACE.itself = SPACE
@triton.constexpr_function
def size():
    return {}
def kernel(x, PASSED: tl.constexpr):
    tl.store(x, size() + PASSED.SIZE + cdiv(0, 1))
class Passed:
    SIZE = 0
"""


@pytest.mark.parametrize(
    ("read", "edit"),
    [
        ("Options.SIZE", "Base.SIZE = tl.constexpr(3)"),
        ("Options.SIZE", "Options.SIZE = tl.constexpr(3)"),
        ("Options._PRIVATE", "Base._PRIVATE = tl.constexpr(3)"),
        ("Options.SIZES[0]", "Base.SIZES[0] = 3"),
        ("Options.Inner.SIZE", "Base.Inner.SIZE = tl.constexpr(3)"),
        ("TABLE['sizes'][-1]", "TABLE['sizes'].append(3)"),
        ("HELD.size", "HELD.size = 3"),
        ("SPACE.size", "SPACE.size = 3"),
        ("SPACE.itself.inner.size", "SPACE.inner.size = 3"),
        ("2", "Passed.SIZE = 1"),
    ],
)
def test_a_value_that_is_changed_in_place_gets_another_binary(standin, read, edit):
    scope = define(IN_PLACE.format(read), {"cdiv": ferrule.cdiv, "Namespace": SimpleNamespace})
    kernel, x = ferrule.jit(scope["kernel"]), standin.tensor(1, dtype=torch.int32)

    def stored():
        binaries = [kernel[(1,)](x, scope["Passed"]) for _ in range(2)]
        return [int(re.search(r"constant (\d+) : i32", each.asm["ttir"])[1]) for each in binaries]

    assert stored() == [2, 2]
    exec(edit, scope)
    assert stored() == [3, 3]
