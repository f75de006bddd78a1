"""Random signatures and values, launched by ferrule and by Triton.

Each walk changes one argument at a time, which is when a key that forgets something serves the wrong binary.
"""

import enum
import math
import random
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.ops.selection import some
from tests.standin import Pointer, StandIn

from .helpers import Twins, define

pytestmark = pytest.mark.versions

SEEDS = some(range(8), 5, "walks")
PARAMETERS = 9
STEPS = 8

Pair = namedtuple("Pair", "left right")
Draw = Callable[[random.Random, StandIn], object]


class Level(enum.IntEnum):
    LOW = 3
    HIGH = 32


INTEGERS = [0, 1, 2, 15, 16, 17, -1, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]
INTEGERS += [-(2**63), *Level]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.125, 0.1, 1.00390625, 1.999, 65504.0, 1e-8, 1e-40, math.inf, math.nan]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES += [torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64]
CONSTANTS = [0, 1, 1.0, True, False, None, 0.0, -0.0, 2**70, "", "relu", tl.float16, tl.int8, (1, 2), (1, (2.0, "a"))]


def one_of(values: list) -> Draw:
    return lambda rng, _: rng.choice(values)


def tensor(rng: random.Random, standin: StandIn) -> torch.Tensor:
    whole = standin.tensor(40, dtype=rng.choice(DTYPES))
    return rng.choice([whole, whole, whole[1:], whole[16:], whole[3:3], whole.view(5, 8).t()])


def pointer_object(rng: random.Random, _: StandIn) -> Pointer:
    return Pointer(rng.choice([0, 0x7000, 0x7004, 2**47 + 16]), rng.choice([torch.float32, tl.int16]))


def anything(rng: random.Random, standin: StandIn) -> object:
    scalars = [True, False, None, np.float64(2.5), rng.choice(FLOATS)]
    return rng.choice([tensor, pointer_object, one_of(INTEGERS), one_of(scalars)])(rng, standin)


def nested(rng: random.Random, standin: StandIn, depth: int = 2) -> tuple:
    def item() -> object:
        return nested(rng, standin, depth - 1) if depth and rng.random() < 0.3 else anything(rng, standin)

    return Pair(item(), item()) if rng.random() < 0.3 else tuple(item() for _ in range(rng.randint(1, 3)))


def within(least: int, most: int) -> Draw:
    return one_of([least, most, *(value for value in INTEGERS if least <= value <= most)])


ANNOTATED: dict[str, Draw] = {
    **{f"tl.int{bits}": within(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"tl.uint{bits}": within(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **dict.fromkeys(["tl.float16", "tl.bfloat16", "tl.float32", "tl.float64", "float"], one_of(FLOATS)),
    **dict.fromkeys(["'bool'", "tl.int1"], one_of([True, False])),
    **dict.fromkeys(["torch.Tensor", "tl.tensor", "tl.const", "tl.pointer_type(tl.float16)", "'*i32'"], tensor),
    "int": within(-(2**31), 2**31 - 1),
}
if triton.__version__.startswith("3.6"):
    ANNOTATED["tl.int8"] = within(0, 127)  # its launcher refuses a negative one, which leaves nothing to compare with


@dataclass
class Parameter:
    name: str
    annotation: str
    draw: Draw
    default: str = ""

    def __str__(self) -> str:
        return self.name + (self.annotation and f": {self.annotation}") + (self.default and f" = {self.default}")


def function_of(parameters: list[Parameter]):
    source = f"def generated({', '.join(map(str, parameters))}):\n    pass\n"
    print(source)
    return define(source, {"torch": torch})["generated"]


def random_signature(rng: random.Random) -> list[Parameter]:
    inferred = [("", draw) for draw in (tensor, one_of(INTEGERS), anything, anything, nested)]
    kinds = [*inferred, ("tl.constexpr", one_of(CONSTANTS))]
    parameters = [
        Parameter(f"p{i}", *rng.choice(kinds if rng.random() < 0.75 else list(ANNOTATED.items())))
        for i in range(PARAMETERS - 2)
    ]
    parameters.append(Parameter("optional", "", anything, rng.choice(["1", "16", "None", "0.5", "True"])))
    parameters.append(Parameter("OPTIONAL", "tl.constexpr", one_of(CONSTANTS), rng.choice(["1", "'sum'", "None"])))
    return parameters


def spell_call(rng: random.Random, parameters: list[Parameter], values: dict) -> tuple[list, dict]:
    """Some leading arguments by position, and the rest by keyword in any order."""
    given = next((i for i, parameter in enumerate(parameters) if parameter.name not in values), len(parameters))
    names = [parameter.name for parameter in parameters[: rng.choice([given, given // 2])]]
    rest = [name for name in values if name not in names]
    return [values[name] for name in names], {name: values[name] for name in rng.sample(rest, len(rest))}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_walk(standin, seed):
    rng = random.Random(seed)
    parameters = random_signature(rng)
    names = [parameter.name for parameter in parameters if parameter.annotation != "tl.constexpr"]
    twins = Twins(
        standin,
        function_of(parameters),
        do_not_specialize=rng.sample(names, 2),
        do_not_specialize_on_alignment=rng.sample(names, 2),
    )
    values = {each.name: each.draw(rng, standin) for each in parameters if not each.default}
    visited = []
    for _ in range(STEPS):
        args, kwargs = spell_call(rng, parameters, values)
        grid = tuple(rng.randint(1, 99) for _ in range(rng.randint(1, 3)))
        print(grid, args, kwargs)
        visited.append((grid, args, kwargs, twins.check(*args, grid=grid, **kwargs)))
        changed = rng.choice(parameters)
        values[changed.name] = changed.draw(rng, standin)
    # Now every call is a hit, in a table that holds its near neighbours.
    for grid, args, kwargs, expected in rng.sample(visited, len(visited)):
        twins.kernel[grid](*args, **kwargs)
        assert standin.take() == [expected]


def test_every_annotation(standin):
    rng = random.Random(0)
    parameters = [Parameter(f"p{i}", *kind) for i, kind in enumerate(ANNOTATED.items())]
    twins = Twins(standin, function_of(parameters))
    for _ in range(25):
        twins.check(*(parameter.draw(rng, standin) for parameter in parameters))


@pytest.mark.parametrize("option", [None, "do_not_specialize", "do_not_specialize_on_alignment"])
def test_every_integer_boundary(standin, option):
    twins = Twins(standin, function_of([Parameter("n", "", anything)]), **({option: ["n"]} if option else {}))
    for value in [*INTEGERS, True, False, 1.0, *reversed(INTEGERS)]:
        twins.check(value)


def test_every_float(standin):
    annotations = ["", "tl.float16", "tl.bfloat16", "tl.float32", "tl.float64"]
    twins = Twins(standin, function_of([Parameter(f"p{i}", text, anything) for i, text in enumerate(annotations)]))
    rng = random.Random(0)
    for value in [*FLOATS, *(rng.uniform(-4, 4) for _ in range(20))]:
        twins.check(*[value] * len(annotations))
    twins.check(1e300, 3, 3, 1e300, 1e300)


def test_annotated_pointer_takes_an_address_or_none(standin, x):
    twins = Twins(standin, function_of([Parameter("x", "'*fp32'", tensor)]))
    for value in [x, None, 0x7000, 0x7004, 1, Pointer(0x7000), x.half()]:
        twins.check(value)


def test_every_dtype(standin):
    twins = Twins(standin, function_of([Parameter("x", "", tensor)]))
    for dtype in DTYPES:
        twins.check(standin.tensor(4, dtype=dtype))


def test_every_constant(standin):
    twins = Twins(standin, function_of([Parameter("C", "tl.constexpr", anything)]))
    # The later ones compare equal to earlier ones.
    for value in [*CONSTANTS, (1.0, 2), (True, 2), Pair(1, 2), Level.LOW, 3, tl.constexpr(3), tl.constexpr(3.0)]:
        twins.check(value)


def test_tuples_with_the_same_leaves(standin):
    twins = Twins(standin, function_of([Parameter("t", "", nested)]), do_not_specialize=["t"])
    for value in [(2, 3), Pair(2, 3), torch.Size([2, 3]), ((2,), 3), (2, (3,)), (16, 3), (1, 3), (None, 3)]:
        twins.check(value)
