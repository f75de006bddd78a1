"""A scalar function means on Halide what it means in the interpreter, and so on a GPU."""

import itertools
import math
import random

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import ferrule
from ferrule import math as fm
from ferrule.codegen import emit
from ferrule.codegen.cpu import machine_code
from tests import test_math
from tests.ops.selection import WHOLE, some
from tests.test_math import FLOATS, INTEGERS, STANDARD, WIDE_UNSIGNED, Batch, Case, name_of, tl_type

MOST_OUTPUTS = 30


def evaluate(texts, x, y, dtypes, steps=()):
    """Expressions in x and y, as the outputs of few operators. `steps` are statements that come first."""
    found = []
    for start in range(0, len(texts), MOST_OUTPUTS):
        part = texts[start : start + MOST_OUTPUTS]
        source = "\n    ".join(["@triton.jit\ndef function(x, y):", *steps, f"return {', '.join(part)}\n"])
        function = emit.define("function", source, {"fm": fm, "libdevice": libdevice})
        operator = ferrule.pointwise(function, promotion_methods=[(0, "NO_OPMATH")] * len(part))
        outputs = [torch.empty(len(x), dtype=dtype) for dtype in dtypes[start : start + MOST_OUTPUTS]]
        operator.instantiate(1)(x, y, out=outputs)
        found += outputs
    return found


def check(batch, count):
    """Against torch, for a seeded choice of the cases."""
    batch = batch._replace(cases=some(batch.cases, count, batch.x.dtype))
    texts, dtypes = [case.text for case in batch.cases], [case.expected.dtype for case in batch.cases]
    wrong = test_math.mismatches(batch, evaluate(texts, batch.x, batch.y, dtypes))
    assert not wrong, "\n".join(wrong)


def check_as_interpreted(texts, x, y, dtypes=None, ulps=0, steps=()):
    dtypes = dtypes or [x.dtype] * len(texts)
    with ferrule.settings(cpu_backend="interpreter"):
        cases = [Case(*pair, ulps) for pair in zip(texts, evaluate(texts, x, y, dtypes, steps), strict=True)]
    wrong = test_math.mismatches(Batch(x, y, cases), evaluate(texts, x, y, dtypes, steps))
    assert not wrong, "\n".join([*steps, *wrong])


def dtypes_among(dtypes, count, always=()):
    return pytest.mark.parametrize("dtype", dict.fromkeys([*always, *some(dtypes, count, "cpu")]), ids=name_of)


COMPARISONS = [f"x {sign} y" for sign in ("<", "<=", ">", ">=", "==", "!=")]


@pytest.mark.versions
@dtypes_among([*INTEGERS, *WIDE_UNSIGNED, torch.bool], 1, [torch.int32])
def test_integers_wrap_truncate_and_shift_as_in_triton(dtype):
    texts = [f"x {sign} y" for sign in ("+", "-", "*", "&", "|", "^")] + COMPARISONS
    texts += ["~x", "tl.minimum(x, y)", "tl.maximum(x, y)", "tl.where(x < y, x, y)"]
    if dtype != torch.bool:
        texts += [f"x {sign} y" for sign in ("//", "%", "<<", ">>")]
        texts += ["-x", "tl.abs(x)", "x + 1 > x", "x * 2 // 2", "(x + 100) % 7", "x // 8", "x << 3 >> 3"]
    if dtype.itemsize >= 4:
        texts += ["tl.umulhi(x, y)"]
    check_as_interpreted(texts, *test_math.inputs(dtype, count=1000))


@pytest.mark.versions
@dtypes_among(FLOATS, 1, [torch.float32])
def test_nan_infinity_and_negative_zero_pass_through_exactly(dtype):
    texts = [f"x {sign} y" for sign in ("+", "-", "*", "/")] + COMPARISONS
    texts += ["x + y - y", "x * y + x", "x - x", "x * 0", "x + 0", "x / 3", "-x", "tl.abs(x)", "~(x < y)"]
    texts += ["tl.where(x == y, x, y)", "tl.where(x >= y, x, y)", "tl.where(x < 0, x * 0, x - x)"]
    for nans in ("tl.PropagateNan.NONE", "tl.PropagateNan.ALL"):
        bounds = ["y", "0.0", "fm.cast(-0.0, x.dtype)", "2.0", "float('nan')"]
        texts += [f"tl.{name}(x, {bound}, {nans})" for name in ("minimum", "maximum") for bound in bounds]
        texts += [f"tl.clamp(x, -1.0, 1.0, {nans})"]
    check_as_interpreted(texts, *test_math.inputs(dtype))


@dtypes_among(STANDARD, 1, [torch.float32])
def test_tritons_own_casts_saturate_and_round_once(dtype):
    x = test_math.cast_inputs(dtype)[:: 1 if WHOLE else 5]
    check_as_interpreted([f"x.to({tl_type(each)})" for each in STANDARD], x, x, STANDARD)
    pairs = some(itertools.product(STANDARD, repeat=2), 6, dtype)  # which Halide might take for one cast
    texts = [f"x.to({tl_type(first)}).to({tl_type(second)})" for first, second in pairs]
    check_as_interpreted(texts, x[::7], x[::7], [second for _, second in pairs])


def test_no_negative_float_reaches_a_conversion_to_integers(monkeypatch):
    """Halide makes them all unsigned. Here any CPU answers as one with AVX-512 does, with every bit set."""
    import halide

    def cast(kind, value, cast=halide.cast):
        if kind.is_float() or not value.type().is_float():
            return cast(kind, value)
        return halide.select(value < 0, cast(kind, halide.Expr(-1)), cast(kind, value))

    monkeypatch.setattr(halide, "cast", cast)
    monkeypatch.setattr(machine_code, "_loaded", {})
    x = torch.tensor([-2.5, -100.0, -0.5, 7.9, -(2.0**31), -math.inf, math.nan], dtype=torch.float64)
    texts = ["x.to(tl.int32)", "x.to(tl.float32).to(tl.int64)"]
    narrow, wide = evaluate(texts, x, x, [torch.int32, torch.int64])
    assert narrow.tolist() == [-2, -100, 0, 7, -(2**31), -(2**31), 0]
    assert wide.tolist() == [-2, -100, 0, 7, -(2**31), -(2**63), 0]

    chance = torch.Generator().manual_seed(0)
    x, y = (1 + torch.rand(20_000, dtype=torch.float64, generator=chance) for _ in range(2))
    x *= 2.0 ** torch.randint(900, x.shape, generator=chance).double()
    [found] = evaluate(["libdevice.fmod(x, y)"], x, y, [torch.float64])
    assert found.tolist() == list(map(math.fmod, x.tolist(), y.tolist()))


@dtypes_among([torch.float32, torch.float64], 1)
def test_tritons_own_math_and_libdevice(dtype):
    names = ["exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", "erf", "floor", "ceil"]
    texts = [f"tl.{name}(x)" for name in names] + ["x % y"] + ["tl.fma(x, y, x)"] * (dtype == torch.float32)
    names = ["cbrt", "erfcx", "round", "rint", "isnan", "isinf", "signbit", "llrint", "cyl_bessel_i0"]
    texts += [f"libdevice.{name}(tl.minimum(tl.maximum(x, -25.0), 80.0))" for name in names]
    texts += ["libdevice.cyl_bessel_i1(tl.minimum(tl.abs(x), 80.0))"]
    check_as_interpreted(some(texts, 6, dtype), *test_math.inputs(dtype), ulps=12 if dtype == torch.float64 else 6)


def test_a_fused_multiply_add_rounds_once():
    """The square is halfway between two numbers, so the smallest addend decides."""
    x, y = torch.full((5,), 1 + 2.0**-12), torch.tensor([2.0**-80, -(2.0**-80), 0, math.inf, -1])
    [found] = evaluate(["tl.fma(x, x, y)"], x, y, [torch.float32])
    assert found.tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11, 1 + 2**-11, math.inf, 2**-11 + 2**-24]


@dtypes_among([torch.float32, torch.float64], 0, [torch.float32])
def test_an_exponent_that_is_never_positive_gives_the_same_bits(dtype):
    x = torch.cat([test_math.inputs(dtype)[0], torch.linspace(-1100, 1, 9999, dtype=dtype)])
    smaller = ["tl.minimum(x, 0)", "tl.minimum(x, 0, tl.PropagateNan.ALL)", "tl.minimum(x, 200)"]
    texts = [f"tl.{name}({each}{hidden})" for name in ("exp", "exp2") for each in smaller for hidden in ("", " + y")]
    found = evaluate(texts, x, torch.zeros_like(x), [dtype] * len(texts))
    torch.testing.assert_close(found[::2], found[1::2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(200 if WHOLE else 2))
def test_random_integer_functions_survive_halides_simplifier(seed):
    chance, names, steps = random.Random(seed), ["x", "y"], []
    dtype = chance.choice([*INTEGERS, *WIDE_UNSIGNED])
    forms = [f"{{}} {sign} {{}}" for sign in ("+", "-", "*", "//", "%", "&", "|", "^", "<<", ">>")]
    forms += ["tl.minimum({}, {})", "tl.maximum({}, {})", "tl.where({} < {}, {}, {})", "tl.abs({})"]
    for step in range(24):
        kind = tl_type(chance.choice([dtype, dtype, torch.int32, torch.int64, torch.uint8, torch.int16]))
        literals = [f"tl.full((), {chance.choice([0, 1, 2, 3, 7, 31, 127])}, {kind})"] * 2
        operands = (f"{chance.choice(among)}.to({kind})" for among in (names[-4:], *[names[-4:] + literals] * 3))
        steps.append(
            f"v{step} = {chance.choice(forms).format(*operands)} + {chance.choice('xy')}.to({kind}) * {step % 2}"
        )
        names.append(f"v{step}")
    check_as_interpreted(names[4::3], *test_math.inputs(dtype, count=600), [torch.int64] * 8, steps=steps)


@dtypes_among(FLOATS, 0, [torch.float32, torch.float64])
def test_the_math_layer_on_floats(dtype):
    check(test_math.float_batch(dtype), 60 if dtype == torch.float32 else 10)


@dtypes_among([*INTEGERS, torch.bool], 1)
def test_the_math_layer_on_integers(dtype):
    check(test_math.integer_batch(dtype), 10)


@dtypes_among([torch.float32, torch.float64], 1)
def test_the_math_layer_with_literals(dtype):
    check(test_math.literal_batch(dtype), 6)


@dtypes_among(STANDARD, 1, [torch.float64])
def test_pytorchs_casts(dtype):
    check(test_math.cast_batch(dtype), len(STANDARD))


@triton.jit
def _sign(number):
    if number < 0:
        return -1
    if number > 0:
        return 1
    return 0


@triton.jit
def branching(x, number, STEPS: tl.constexpr):
    for step in range(STEPS):
        x = x * 2 + step
    if number > 2:
        x, shift = x + 100, 5
    else:
        shift = 7
    return x * _sign(number) + shift + (1 if number == 1 else 0) + tl.map_elementwise(_sign, x)


@pytest.mark.versions
def test_calls_loops_constants_and_branches_on_numbers():
    operator, x = ferrule.pointwise(branching), torch.arange(-9, 9)
    for number, steps in [(-1, 2), (0, 2), (1, 2), (3, 2), (3, 0)]:
        found = operator(x, number, steps)
        with ferrule.settings(cpu_backend="interpreter"):
            assert torch.equal(found, operator(x, number, steps))


def test_numbers_keep_their_bits():
    operator = ferrule.pointwise(emit.define("plus", "@triton.jit\ndef plus(a, b):\n    return a + b\n", {}))
    assert operator(torch.zeros(2, dtype=torch.float64), math.pi).tolist() == [math.pi] * 2
    assert operator(torch.zeros(2), -1e300).tolist() == [-math.inf] * 2
    assert operator(torch.ones(2, dtype=torch.int64), -(2**62)).tolist() == [1 - 2**62] * 2


SHIFT = tl.constexpr(1)


def test_an_edited_global_is_translated_again(monkeypatch):
    @triton.jit
    def shifted(x):
        return x + SHIFT

    @ferrule.pointwise
    @triton.jit
    def applied(x, FUNCTION: tl.constexpr):
        return FUNCTION(x)

    operator, x = ferrule.pointwise(shifted), torch.zeros(1)
    assert operator(x).item() == applied(x, shifted).item() == 1
    monkeypatch.setitem(globals(), "SHIFT", tl.constexpr(2))
    assert operator(x).item() == applied(x, shifted).item() == 2
