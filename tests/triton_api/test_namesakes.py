"""Unlike jit functions that share a name. Only a compile can confuse them, so these tests read the IR."""

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

import ferrule
from ferrule.triton_api import GPUTarget
from tests.targets import Launch

pytestmark = pytest.mark.versions


def adding(number):
    NUMBER = tl.constexpr(number)

    @triton.jit
    def add(x):
        return x + NUMBER

    return add


first, second = adding(1234), adding(5678)


@triton.jit
def applied(function: tl.constexpr, x):
    return function(x)


@ferrule.jit
def calling(x):
    tl.store(x, first(tl.load(x)) * second(tl.load(x + 1)))


@ferrule.jit
def passing(x):
    tl.store(x, applied(first, tl.load(x)) * applied(second, tl.load(x + 1)))


@ferrule.jit
def taking(x, F: tl.constexpr, G: tl.constexpr):
    tl.store(x, applied(F, tl.load(x)) * G(tl.load(x + 1)))


@pytest.mark.parametrize(("kernel", "functions"), [(calling, ()), (passing, ()), (taking, (first, second))])
def test_each_keeps_its_own_code(kernel, functions):
    code = Launch(kernel, (torch.ones(2, dtype=torch.int32), *functions), {}).compile("sm_90").asm["ttir"]
    assert "constant 1234" in code and "constant 5678" in code
    assert repr(first) == repr(second)


def test_a_binary_that_triton_compiled_by_itself_is_not_taken():
    @ferrule.jit
    def kernel(x):
        tl.store(x, second(tl.load(x)) - first(tl.load(x + 1)))

    stock = triton.compile(ASTSource(kernel, {"x": "*i32"}), target=GPUTarget("cuda", 90, 32))
    ours = Launch(kernel, (torch.ones(3, dtype=torch.int32)[1:],), {}).compile("sm_90")
    assert ours.hash != stock.hash and "constant 1234" in ours.asm["ttir"]
