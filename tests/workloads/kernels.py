"""Kernels are made by functions, so that making one again is like starting the program again."""

import dataclasses
import enum
import os
from typing import NamedTuple

import triton
import triton.language as tl

import ferrule
import ferrule.math

from . import constants

OFFSET = tl.constexpr(3)


class Mode(enum.IntEnum):
    ADD = 1
    SUBTRACT = 2


SUBTRACT = tl.constexpr(Mode.SUBTRACT)


class Pair(NamedTuple):
    data: object
    count: int


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    name: str = "wide"


class Limits:
    LOW = tl.constexpr(-5)


def cover(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


@triton.constexpr_function
def twice(value):
    return 2 * value


@triton.jit
def clip(value, LOW: tl.constexpr = Limits.LOW):
    return tl.maximum(value, LOW)


@triton.jit(noinline=True)
def bump(value):
    return value + OFFSET


def intricate(scale=2.0, width=16):
    """Reads a closure, globals, a module's attribute and classes, and takes a function, an enum and a named tuple."""
    factor = tl.constexpr(scale)

    @ferrule.jit(do_not_specialize=["shift"], repr=lambda _: f"intricate_{width}")
    def kernel(
        pair, out, shift: tl.int64, ACT: tl.constexpr, MODE: tl.constexpr, TO: tl.constexpr, B: tl.constexpr = 16
    ):
        # A comment, and "quotes".
        at = tl.arange(0, twice(B))
        value = ACT(tl.load(pair.data + at, at < pair.count)) * factor + constants.BIAS + bump(shift)
        if MODE == SUBTRACT:
            value = -value
        tl.store(out + at, ferrule.math.tanh(value / 64).to(TO), at < pair.count)

    return kernel


def doubler(configs=None, **options):
    @ferrule.autotune(configs or blocks(16, 32, 64), ["n"], **options)
    @ferrule.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    @ferrule.jit
    def double(x, out, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mask = None if EVEN else at < n
        tl.store(out + at, 2 * tl.load(x + at, mask), mask)

    return double


def gatherer(**options):
    @ferrule.autotune(blocks(4, 8), ["n"], **options)
    @ferrule.jit
    def gather(table, rows, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        row = tl.load(rows + at, at < n, other=1)
        tl.store(out + at, tl.load(table + row - 1), at < n)  # a row of zero is out of bounds

    return gather


def abort(arguments):
    os.abort()


def troubled(*troubles):
    """With the troubles as its first configs. Each shows only while the kernel is given `armed`."""
    kinds = ["none", "hangs", "overruns", "leaves a tail"]
    configs = [
        triton.Config({"BLOCK": 8 << place, "TROUBLE": 0}, pre_hook=_crash_if_armed)
        if trouble == "crashes"
        else triton.Config({"BLOCK": 8 << place, "TROUBLE": kinds.index(trouble)})
        for place, trouble in enumerate(troubles)
    ]

    @ferrule.autotune(configs, ["n"])
    @ferrule.jit
    def copy(x, out, n, armed, TROUBLE: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        while (TROUBLE == 1) & (tl.load(armed, volatile=True) != 0):
            tl.debug_barrier()
        if TROUBLE == 2:
            tl.store(out + tl.load(armed).to(tl.int64) * (1 << 40), 0.0)
        tl.store(out + at, tl.load(x + at, at < n), at < n - (TROUBLE == 3))
        if TROUBLE != 3:  # so that the wrong config is the fastest
            for _ in range(8):
                tl.store(out + at, tl.load(x + at, at < n), at < n)

    return copy


def _crash_if_armed(arguments):
    if arguments["armed"].item():
        os.abort()
