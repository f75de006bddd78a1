"""Generated C++ and the interpreter compute what Python does, and round floats as Triton's launcher does."""

import math
import operator
import random
import shutil
import struct

import pytest
import triton
import triton.language as tl

import ferrule
from ferrule.bundles.cpp_sources import RUNTIME
from ferrule.codegen.traversal import divisor
from ferrule.errors import ArgumentError
from ferrule.symbolic.expressions import OPERATIONS, apply, evaluate, variable
from ferrule.symbolic.symbols import node_of, value_of

from .compiled import compile_bundle
from .kernels import meta

INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 16, 62, 63, 64, 1000, 2**31, -(2**31), 2**53, 2**62, 2**63 - 1, -(2**63)]
REALS = [0.0, -0.0, 0.1, -2.5, 1.5, 1e-8, 2.0**-25, 3e-8, 6.1e-5, 2049.0, 2051.0, 65519.0, 1.00048828125001, math.inf]
ON_INTEGERS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.rshift),
    *(operator.and_, operator.or_, operator.xor),
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(min, max),
    lambda a, b: a << b % 70,
    lambda a, b: (a // 8) ^ (b % 32) ^ (-a).bit_length() ^ ~b,
    lambda a, b: abs(a) + b**2 + 2 ** (b & 3),
    lambda a, b: triton.next_power_of_2(a & 0xFFFFFF) + triton.cdiv(a >> 8, b | 1),
    lambda a, b: math.ceil((a >> 12) / (b >> 12)) + math.floor(-0.5 * (a % 99)),
]
ON_REALS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.le, operator.ne, max]
ON_REALS += [lambda a, b: abs(a) ** 0.5 * b + 1, lambda a, b: -a]


@ferrule.jit
def take(x, whole: tl.int64, f16: tl.float16, bf16: tl.bfloat16, f32: tl.float32, f64: tl.float64):
    pass


def compute(x, which, a, b, c, d):
    for number, function in enumerate(ON_INTEGERS + ON_REALS):
        if which == number:
            whole, real = (function(a, b), 0.0) if number < len(ON_INTEGERS) else (3, function(c, d))
            take[(1,)](x, whole | 0, c, c, real, real)


def test_both_evaluators_agree_with_python(standin, bundled):
    x, rng = standin.tensor(1), random.Random(0)
    bundles = [bundled(ferrule.Example(compute, meta(1), 0, 1, 2, 0.5, 0.5))]
    if shutil.which("c++"):
        bundles.append(compile_bundle(bundled.last.folder, "-O2", "-march=native"))  # which may fuse
    faults = 0
    for _ in range(3000):
        reals = (rng.choice([rng.choice(REALS), rng.uniform(-4, 4) * 2.0 ** rng.randint(-26, 13)]) for _ in range(2))
        arguments = x, rng.randrange(len(ON_INTEGERS + ON_REALS)), rng.choice(INTEGERS), rng.choice(INTEGERS), *reals
        try:
            compute(*arguments)
            expected = standin.take()[0].parameters
        except (ArithmeticError, ValueError):
            expected = None
        for bundle in bundles:
            try:
                bundle.compute(*arguments)
            except ArgumentError as error:
                # Python's integers may pass 64 bits on the way to a result that fits.
                assert "divides by zero, or passes 64 bits" in str(error)
                assert expected is None or max(map(abs, arguments[2:4])) >= 2**53, arguments
                faults += 1
            else:
                found = standin.take()[0].parameters
                assert found == expected or math.isnan(struct.unpack("d", found[5])[0]), arguments
    assert 100 < faults < 1200


@pytest.mark.parametrize("size", [1, 2, 3, 7, 2**31, 2**31 + 1, 10**15, 2**63 - 1])
def test_the_wide_multiplier_is_the_planners(size, standin, bundled):
    def run(x, n):
        take[(1,)](x, value_of(apply("reciprocal", node_of(n))), 0, 0, 0, 0)

    bundled(ferrule.Example(run, meta(1), 3)).run(standin.tensor(1), size)
    assert int.from_bytes(standin.take()[0].parameters[1], "little") == divisor(size, 64)[0]
    assert evaluate(apply("reciprocal", n := variable("n")), {n: size}) % 2**64 == divisor(size, 64)[0]


def test_the_header_has_the_same_operations_in_the_same_order():
    header = (RUNTIME / "include/ferrule/plan.hpp").read_text()
    listed = header.partition("#define FERRULE_OPERATIONS(X)")[2].partition("\n\n")[0]
    assert [each.partition(",")[0] for each in listed.split("X(")[1:]] == list(OPERATIONS)
