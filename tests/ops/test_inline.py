"""Elementwise operators as a matmul's epilogue, and called from users' scalar functions."""

import functools
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import ferrule
from ferrule import FerruleError, ops
from ferrule.codegen import emit
from ferrule.ops import silu
from ferrule.ops.groups import find
from ferrule.ops.table import TABLE
from ferrule.triton_api import portable
from ferrule.triton_api.code import code_of
from ferrule.triton_api.inlining import inline_form
from ferrule.workloads.decoding import Decoder
from ferrule.workloads.encoding import Encoder
from ferrule.workloads.tensor_specs import Layouts
from tests.codegen.test_launches import compiled, meta
from tests.targets import pretending

from .selection import some


@pytest.fixture(autouse=True)
def interpreted():
    """Halide would compile for seconds in each case."""
    with ferrule.settings(cpu_backend="interpreter"):
        yield


def has_form(name):
    try:
        return bool(inline_form(getattr(ops, name)).callee)
    except FerruleError:
        return False


NAMES = [name for name in TABLE if has_form(name)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.uint8, torch.bool]
NUMBERS = {"threshold": 1, "value": 2, "lambd": 0.5, "beta": 2, "min_val": 0, "max_val": 2, "scale": 2.0}
OPTIONS = [
    ("add", {"alpha": 3}),
    ("rsub", {"alpha": 2}),
    ("div", {"rounding_mode": "floor"}),
    ("div", {"rounding_mode": "trunc"}),
    ("gelu", {"approximate": "tanh"}),
    ("round", {"decimals": 1}),
    ("clamp", {"min": 0.5}),
    ("clamp", {"max": 1}),
    ("clamp", {"min": -1, "max": 1}),
    ("pow", {"exponent": 2}),
    ("pow", {"exponent": 1.5}),
    ("mul", {"other": 0.1}),
    ("lt", {"other": 0.75}),
    ("celu", {"alpha": 2.0}),
    ("logit", {"eps": 0.1}),
    ("nan_to_num", {"nan": 2.0, "posinf": 3.0}),
]
CASES = [(name, {}) for name in NAMES if name != "clamp"] + OPTIONS


def arguments(name, options, dtype):
    """The tensors, and the other arguments by name."""
    generator, tensors, options = torch.Generator().manual_seed(0), [], dict(options)
    for each in inspect.signature(TABLE[name].function).parameters.values():
        if each.default is not each.empty or each.name in options:
            continue
        if each.name in NUMBERS:
            options[each.name] = NUMBERS[each.name]
            continue
        x = torch.randint(1, 13, (4, 16), generator=generator)
        if each.name in ("mask", "condition") or dtype == torch.bool:
            x = x > 6
        else:
            x = ((x - 6.5) / 2 if dtype.is_floating_point else x).to(dtype)
        tensors.append(x)
    return tensors, options


def calling(name, count, options, result):
    """An operator whose function gets each tensor in its own dtype, and checks the dtype of the result."""
    names = [f"x{index}" for index in range(count)]
    call = ", ".join([*names, *(f"{key}={value!r}" for key, value in options.items())])
    text = (
        f"@triton.jit\ndef caller(like, {', '.join(names)}):\n    y = ops.{name}({call})\n"
        f"    tl.static_assert(y.dtype == like.dtype)\n    return y\n"
    )
    operator = ferrule.pointwise(emit.define("caller", text, {"ops": ops}), promotion_methods=[(0, "NO_OPMATH")])
    return functools.partial(operator, result)


def assert_close(found, expected):
    loose = {"rtol": 2e-2, "atol": 2e-2} if expected.dtype in (torch.float16, torch.bfloat16) else {}
    torch.testing.assert_close(found, expected, equal_nan=True, **loose)


def test_the_common_operators_have_a_form():
    assert {"silu", "gelu", "relu", "mul", "add", "exp", "where", "clamp", "eq", "bitwise_and"} <= set(NAMES)


@pytest.mark.parametrize(("name", "options"), some(CASES, 20, "callee"))
def test_a_call_from_a_scalar_function_is_pytorchs(name, options):
    for dtype in [torch.float32, *some(DTYPES[1:], 2, name)]:
        tensors, keywords = arguments(name, options, dtype)
        try:
            eager = getattr(ops, name)(*(x.to("meta") for x in tensors), **keywords)
        except FerruleError:
            with pytest.raises(FerruleError, match=r"ops\."):
                calling(name, len(tensors), keywords, tensors[0])(*tensors)
            continue
        try:
            expected = find(TABLE[name].mirrors)(*tensors, **keywords)
        except RuntimeError:  # PyTorch has this dtype only on a GPU
            expected = getattr(ops, name)(*tensors, **keywords)
        assert expected.dtype == eager.dtype
        assert_close(calling(name, len(tensors), keywords, expected)(*tensors), expected)


def positional(name, tensors, options):
    declared = list(inspect.signature(TABLE[name].function).parameters.values())[len(tensors) :]
    last = max((index for index, each in enumerate(declared) if each.name in options), default=-1)
    return (*tensors[1:], *(options.get(each.name, each.default) for each in declared[: last + 1]))


@pytest.mark.parametrize("backend", ["torch", "portable"])
@pytest.mark.parametrize(("name", "options"), some(CASES, 8, "epilogue"))
def test_an_epilogue_is_pytorchs_operator_on_the_accumulator(name, options, backend):
    tensors, keywords = arguments(name, options, torch.float32)
    operands, a = positional(name, tensors, keywords), tensors[0].float()
    run = functools.partial(
        ferrule.matmul, a, torch.eye(16), epilogue=getattr(ops, name), operands=operands, backend=backend
    )
    if name.startswith("bitwise") or name == "where" or (name == "clamp" and operands[0] is None):
        with pytest.raises(FerruleError, match=name):
            run()
    else:
        assert_close(run(), find(TABLE[name].mirrors)(*tensors, **keywords).float())


@triton.jit
def gated(x, y):
    return silu(x) * y + ferrule.ops.gelu(x, approximate="tanh") + ops.clamp(y, max=0.5)


def gated_reference(x, y):
    return F.silu(x) * y + F.gelu(x, approximate="tanh") + y.clamp(max=0.5)


@triton.jit
def larger(a, b):
    return ops.maximum(a, b)


@triton.jit
def activated(x):
    return ops.silu(x)


@pytest.mark.parametrize("backend", ["interpreter", "halide"])
def test_every_generator_takes_such_a_function(backend):
    x, y = torch.randn(2, 4, 16)
    with ferrule.settings(cpu_backend=backend):
        assert ferrule.pointwise(gated).explain(x, y).backend == backend
        assert_close(ferrule.pointwise(gated)(x, y), gated_reference(x, y))
        assert_close(ferrule.reduction(larger, identity=-float("inf"), map=activated)(x, dim=1), F.silu(x).amax(1))
        assert_close(ferrule.scan(larger, identity=-float("inf"))(x, dim=1), x.cummax(1).values)


@pytest.mark.parametrize("backend", ["torch", "portable"])
@pytest.mark.parametrize("exponent", [0.5, -0.5, 3.0])
def test_a_number_as_the_exponent_has_pytorchs_special_values(exponent, backend):
    a, bias = torch.zeros(4, 4), torch.tensor([-torch.inf, -2, 0, 9])
    found = ferrule.matmul(a, a, bias=bias, epilogue=ops.pow, operands=(exponent,), backend=backend)
    assert_close(found, (a + bias).pow(exponent))


def test_epilogues_do_not_break_a_graph():
    def layer(a, b, x):
        hidden = ferrule.matmul(a, b, epilogue=ops.gelu, operands=("tanh",))
        hidden = ferrule.matmul(hidden, b, epilogue=ops.mul, operands=(x,))
        hidden = ferrule.matmul(hidden, b, epilogue=ops.leaky_relu, operands=(0.2,))
        return ferrule.matmul(hidden, b, epilogue=ops.softplus)

    a, b, x = torch.randn(3, 16, 16) / 4
    expected = F.softplus(F.leaky_relu((F.gelu(a @ b, approximate="tanh") @ b * x) @ b, 0.2) @ b)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(a, b, x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("ops.relu_(x)", "ops.relu_ writes a tensor.*Use ops.relu"),
        ("ops.softmax(x, 0)", "ops.softmax has no form for single elements"),
        ("ops.relu(x, inplace=True)", "ops.relu: .*Drop inplace="),
        ("ops.exp(x, out=x)", "ops.exp: .*Drop out="),
        ("ops.gelu(x, 'fast')", "approximate must be"),
        ("ops.celu(x, x)", "alpha must be a literal"),
        ("ops.where(x, x, x)", "must be bool"),
        ("ops.silu(x.to(tl.int32))", "ops.silu is not implemented for int32"),
        ("ops.add(x.to(tl.int32), 1, alpha=0.5)", "alpha cannot be"),
        ("ops.threshold(x.to(tl.int8), 0, 300)", "without overflow"),
    ],
)
def test_a_call_that_has_no_meaning_is_refused(call, message):
    function = emit.define("caller", f"@triton.jit\ndef caller(x):\n    return {call}\n", {"ops": ops})
    with pytest.raises(FerruleError, match=message):
        ferrule.pointwise(function)(torch.ones(4))


@pytest.mark.parametrize(
    ("epilogue", "operands", "message"),
    [
        (ops.silu_, (), "Use ops.silu"),
        (ops.glu, (), "ops.glu has no form"),
        (ops.prelu, (torch.ones(4),), "ops.prelu has no form"),
        (ops.silu, (True,), "silu takes nothing after the product"),
        (ops.mul, (torch.ones(4, dtype=torch.float64),), "is float64"),
        (functools.wraps(ops.silu)(lambda x: -x), (), "must be a @triton.jit function"),
    ],
)
def test_an_epilogue_that_has_no_meaning_is_refused(epilogue, operands, message):
    with pytest.raises(FerruleError, match=message):
        ferrule.matmul(torch.ones(4, 4), torch.ones(4, 4), epilogue=epilogue, operands=operands)


def test_rebinding_an_operator_changes_the_code(monkeypatch):
    operator, (x, y) = ferrule.pointwise(gated), torch.randn(2, 8)
    before, digest = operator(x, y), code_of(gated).digest
    monkeypatch.setitem(globals(), "silu", ops.relu)
    assert code_of(gated).digest != digest
    assert_close(operator(x, y), before + (x.relu() - F.silu(x)) * y)


def test_a_workers_copy_has_the_same_hash_and_needs_no_torch():
    code_of(gated)
    program = (
        "import pickle, sys; f = pickle.load(sys.stdin.buffer);"
        "pickle.dump((f.cache_key, 'torch' in sys.modules), sys.stdout.buffer)"
    )
    done = subprocess.run([sys.executable, "-c", program], input=portable.dumps(gated), capture_output=True, check=True)
    assert pickle.loads(done.stdout) == (gated.cache_key, False)


def test_a_recorded_function_replays_with_the_same_code():
    encoder, digest = Encoder(Layouts()), code_of(gated).digest
    encoder.kernel(gated)
    copy = Decoder(encoder.objects).value({"object": 0})
    assert (code_of(copy).digest, copy.cache_key) == (digest, gated.cache_key)


@triton.jit
def options_of_every_kind(x, y):
    x = ops.nan_to_num(ops.div(x, y, rounding_mode="floor")) + ops.pow(x, 2) + ops.round(y, decimals=1)
    return ops.where(ops.isclose(x, y), ops.add(ops.logit(x), y, alpha=2), ops.celu(ops.div(x, 3)).to(tl.float32))


@pytest.mark.versions
@pytest.mark.parametrize("function", [gated, options_of_every_kind])
def test_a_caller_compiles_for_a_gpu(function):
    binary = compiled(ferrule.pointwise(function), "sm_90", meta(4096), meta(4096)).result()
    assert "ex2" in binary.asm["ptx"]


@pytest.mark.versions
@pytest.mark.parametrize(("name", "options"), some(CASES, 2, "compile"))
def test_each_operator_compiles_for_a_gpu(name, options):
    tensors, keywords = arguments(name, options, torch.int32 if name.startswith("bitwise") else torch.bfloat16)
    result = getattr(ops, name)(*(x.to("meta") for x in tensors), **keywords)
    operator = calling(name, len(tensors), keywords, result).func
    assert "st.global" in compiled(operator, "sm_90", result, *(x.to("meta") for x in tensors)).result().asm["ptx"]


@pytest.mark.versions
@pytest.mark.parametrize(("epilogue", "operands"), [(ops.gelu, ()), (ops.pow, (0.5,))])
def test_an_epilogue_compiles_for_a_gpu(epilogue, operands):
    a = torch.zeros(64, 64, dtype=torch.float16)
    with pretending("sm_90") as launches:
        ferrule.matmul(a, a, epilogue=epilogue, operands=operands)
    assert "ex2" in launches[0].compile("sm_90").asm["ptx"]


@pytest.mark.versions
def test_a_caller_also_compiles_in_this_process(monkeypatch):
    monkeypatch.setattr("ferrule.compiler.compilation.portable.dumps", None)  # so that no worker can be asked
    text = "@triton.jit\ndef caller(x):\n    return silu(x) + ops.gelu(x)\n"
    operator = ferrule.pointwise(emit.define("caller", text, {"ops": ops, "silu": silu}))
    assert "ex2" in compiled(operator, "sm_90", meta(4096)).result().asm["ptx"]
