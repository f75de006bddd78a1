"""Kernels of every origin reach the workers whole."""

import re
import textwrap

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from tests.launch.helpers import define

pytestmark = [pytest.mark.versions, pytest.mark.usefixtures("only_workers_compile")]


def stored_number(kernel, *args, target="sm_90"):
    """The constant that a kernel was compiled to store."""
    (future,) = ferrule.compile_async(kernel, torch.int32, *args, target=target)
    return int(re.search(r"arith\.constant (\d+) : i32", future.result().asm["ttir"])[1])


# Definitions, an expression that gives 7 inside a kernel, and what is passed for ARG.
CASES = {
    "callee": ("@triton.jit\ndef seven():\n    return 7", "seven()", "None"),
    "recursive callee": (
        "@triton.jit\ndef count(N: tl.constexpr):\n    if N == 0:\n        return 0\n    else:\n"
        "        return count(N - 1) + 1",
        "count(7)",
        "None",
    ),
    "constant": ("SEVEN = tl.constexpr(7)", "SEVEN", "None"),
    "constexpr function": (
        "SIX = 6\n@triton.constexpr_function\ndef more(n):\n    return SIX + n",
        "more(ARG)",
        "1",
    ),
    "a global that a comprehension hides": (
        "@triton.jit\ndef each():\n    return 1\n"
        "@triton.constexpr_function\ndef total(n):\n    return max([each + 1 for each in range(n)])",
        "total(ARG)",
        "7",
    ),
    "function as argument": ("@triton.jit\ndef seven():\n    return 7", "ARG()", "seven"),
    "namedtuple": ("import collections\nPair = collections.namedtuple('Pair', 'a b')", "ARG.b", "Pair(1, 7)"),
    "typed namedtuple": (
        "import typing\nclass Pair(typing.NamedTuple):\n    a: int\n    b: int",
        "ARG.b",
        "Pair(1, 7)",
    ),
    "enum": ("import enum\nclass Mode(enum.Enum):\n    A = 1\n    B = 7", "7 if ARG.name == 'B' else 1", "Mode.B"),
    "dataclass": (
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Shape:\n    n: int\n"
        "    @property\n    def more(self):\n        return self.n + 1",
        "ARG.more",
        "Shape(6)",
    ),
    "class attribute": ("class Limits:\n    SEVEN = 7", "ARG.SEVEN", "Limits"),
    "aggregate": (
        "@tl.core._aggregate\nclass Box:\n    n: tl.constexpr\n"
        "    @triton.constexpr_function\n    def __init__(self, n):\n        self.n = tl.constexpr(n)\n"
        "    @triton.jit\n    def more(self):\n        return self.n + 1",
        "Box(6).more()",
        "None",
    ),
    "dtype": ("KIND = tl.constexpr(tl.int8)", "7 if KIND == ARG else 1", "tl.int8"),
    "torch is absent": (
        "import sys\n@triton.constexpr_function\ndef check():\n    return 1 if 'torch' in sys.modules else 7",
        "check()",
        "None",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_modules_kernel_is_compiled_without_importing_the_module(write_module, case):
    definitions, value, argument = CASES[case]
    kernel = f"@triton.jit\ndef kernel(x: torch.Tensor, ARG: tl.constexpr):\n    tl.store(x, {value})"
    module = write_module(f"{definitions}\n{kernel}\nargument = {argument}\n")
    assert stored_number(module.kernel, module.argument) == 7


def test_attributes_of_another_module_are_sent_and_edits_to_them_count(write_module):
    library = write_module("SIZE = tl.constexpr(3)\n@triton.jit\ndef twice(n):\n    return 2 * n")
    source = "@triton.jit\ndef kernel(x):\n    tl.store(x, library.twice(library.SIZE))"
    kernel = write_module(f"import {library.__name__} as library\n{source}").kernel
    assert stored_number(kernel) == 6
    library.SIZE = tl.constexpr(4)
    assert stored_number(kernel) == 8


@pytest.mark.parametrize(
    ("definition", "value"),
    [
        ("class Limits:\n    N = {}\n@triton.constexpr_function\ndef number():\n    return Limits.N", "number()"),
        ("@triton.jit\ndef number():\n    return {}", "number()"),
        ("N = tl.constexpr({})", "N"),
    ],
)
def test_a_rerun_after_an_edit_does_not_get_the_old_binary(definition, value):
    source = f"{definition}\n@triton.jit\ndef kernel(x):\n    tl.store(x, {value})\n"
    assert [stored_number(define(source.format(n), {})["kernel"]) for n in (3, 4)] == [3, 4]


def test_closures_of_one_factory_are_kept_apart():
    def make(n):
        number = tl.constexpr(n)

        @triton.jit
        def inner():
            return number

        @ferrule.jit
        def kernel(x):
            tl.store(x, inner() + number)

        return kernel

    assert [stored_number(make(n)) for n in (2, 3)] == [4, 6]


def test_notebook_cells_may_be_run_again():
    scope = define("@triton.jit\ndef number():\n    return 3\n", {})
    define("@triton.jit\ndef kernel(x):\n    tl.store(x, number())\n", scope)
    assert stored_number(scope["kernel"]) == 3
    define("@triton.jit\ndef number():\n    return 5\n", scope)
    assert stored_number(scope["kernel"]) == 5


@pytest.mark.parametrize(("target", "expected"), [("sm_80", 8), ("sm_90", 9), ("gfx942", 1)])
def test_a_kernel_that_asks_for_its_target_gets_the_right_one(target, expected):
    @triton.jit
    def kernel(x):
        if tl.target_info.cuda_capability_geq(9):
            tl.store(x, 9)
        elif tl.target_info.is_cuda():
            tl.store(x, 8)
        else:
            tl.store(x, 1)

    assert stored_number(kernel, target=target) == expected


def test_a_helper_that_another_kernel_has_used_keeps_its_hash(warnings_logged):
    """Triton 3.6 adds a helper's constants to its caller's hash only once the helper has been hashed before."""
    source = """
        def helper(x):
            return x + STEP
        helper = triton.jit(helper)
        def first(x):
            tl.store(x, helper(1))
        def second(x):
            tl.store(x, helper(2))
    """
    scope = define(textwrap.dedent(source), {"STEP": tl.constexpr(3)})
    for name in ("first", "second"):
        [future] = ferrule.compile_async(ferrule.jit(scope[name]), torch.int32, target="sm_90")
        assert future.result().name == name
    assert not warnings_logged()
