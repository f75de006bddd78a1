"""What OpInfo's samples do not reach: promotion, outputs, autograd, the compiler, and faults met in the field."""

import inspect
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ferrule import FerruleError, ops
from ferrule.errors import UnsupportedError
from ferrule.ops.groups import find
from ferrule.ops.table import TABLE, register

from . import samples
from .harness import ELEMENTWISE, Trial, is_skipped
from .samples import Call
from .selection import some

NAMES = [name for name, entry in TABLE.items() if entry.group in ELEMENTWISE]


def same(ours, theirs):
    assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=True)


def test_the_table_gives_the_module_its_names():
    assert len(NAMES) >= 110
    assert ops.clip is ops.clamp is TABLE["clamp"].function and ops.clip_ is TABLE["clamp"].inplace
    assert {"add", "add_", "copy_", "entr"} <= set(ops.__all__) and "TABLE" not in ops.__all__
    with pytest.raises(FerruleError, match="add is registered twice"):
        register(TABLE["add"])


def test_python_signatures_are_pytorchs():
    for name in NAMES:
        original = find(TABLE[name].mirrors)
        if inspect.isfunction(original) and original.__name__ == name:
            ours, theirs = (inspect.signature(each).parameters.values() for each in (getattr(ops, name), original))
            assert [(p.name, p.default) for p in ours if p.name != "out"] == [(p.name, p.default) for p in theirs]


def test_in_place_signatures_name_the_keywords_that_work():
    assert list(inspect.signature(ops.add_).parameters) == ["input", "other", "alpha"]
    same(ops.add_(torch.ones(3), other=torch.ones(3), alpha=2), torch.full((3,), 3.0))
    assert list(inspect.signature(ops.mul_).parameters) == ["input", "other"]
    same(ops.mul_(torch.ones(3), other=2), torch.full((3,), 2.0))


def _operands(entry):
    return next(filter(samples.is_plain, samples.calls(entry, samples.dtypes(entry, "cpu")[0])), None)


@pytest.mark.parametrize("name", some(NAMES, 12, "promotion"))
def test_mixed_and_unsupported_dtypes(name):
    trial = Trial(TABLE[name])
    if call := _operands(trial.entry):
        kinds = [torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float64]
        pairs = itertools.product(kinds, kinds if len(call.tensors()) > 1 else [None])
        for first, rest in some(pairs, 2, name):
            dtypes = itertools.chain([first], itertools.repeat(rest))
            mixed = call.map(lambda x: x if x.dtype == torch.bool else (x.abs() % 5 + 1).to(next(dtypes)))  # noqa: B023
            trial.forms(mixed)
        trial.other_output(call)
    trial.report()


def test_every_dtype_that_pytorch_has_on_a_gpu_is_taken():
    """Meta tensors are checked like any others, but nothing runs."""
    for name in some([name for name in NAMES if samples.infos(TABLE[name])], 20, "dtypes"):
        for dtype in samples.dtypes(TABLE[name], "cuda"):
            for call in filter(samples.is_plain, samples.calls(TABLE[name], dtype, "cuda")):
                if not is_skipped(TABLE[name], call):
                    call.map(lambda x: x.to("meta"))(TABLE[name].function)


def test_a_float64_operator_gets_all_of_a_number():
    x = torch.tensor([1.0, 3.0], dtype=torch.float64)
    same(ops.mul(x, 3.1415926), x * 3.1415926)
    same(ops.fill(x, 0.1), torch.fill(x, 0.1))
    same(ops.leaky_relu(-x, 0.1), F.leaky_relu(-x, 0.1))


def test_a_refused_write_leaves_the_memory_alone():
    whole, x = torch.arange(6), torch.arange(6.0)
    refused = [
        lambda: ops.add_(whole, 0.5),
        lambda: ops.div_(whole, 2),
        lambda: ops.add(x, 1, out=x[:1].expand(6)),
        lambda: ops.add(x[1:], 1, out=x[:-1]),
        lambda: ops.copy_(x[1:], x[:-1]),
        lambda: ops.copy_(x, torch.ones(2, 6)),
        lambda: ops.fill_(whole, 1e30),
        lambda: ops.pow_(whole, -1),
        lambda: ops.pow_(whole, -5),
        lambda: ops.clamp_(whole.to(torch.int8), max=1000),
        lambda: ops.masked_fill_(x.half(), x > 1, -1e9),
    ]
    for call in refused:
        with pytest.raises(RuntimeError) as caught:
            call()
        assert isinstance(caught.value, FerruleError)
    assert whole.tolist() == x.tolist() == list(range(6))


def test_an_output_is_resized_and_its_version_advances():
    x, out = torch.randn(2, 3), torch.empty(5)
    with pytest.warns(UserWarning, match="resized"):
        assert ops.neg(x, out=out) is out
    same(out, -x)
    for write in (ops.neg_, ops.zero_, lambda x: ops.copy_(x, out), lambda x: ops.relu(x, inplace=True)):
        for _ in range(2):  # planned, then warm
            version = x._version
            assert write(x) is x and x._version > version


@pytest.mark.parametrize("tracked", [False, True])
def test_a_new_tensor_is_at_version_0(tracked):
    x = torch.randn(2, 3, requires_grad=tracked)

    def copies():
        return ops.flip(x, [0]), ops.clone(x.t(), memory_format=torch.contiguous_format)

    assert [each._version for each in (*copies(), *copies())] == [0] * 4
    with torch.inference_mode():
        same(copies(), (x.flip(0), x.t().contiguous()))


def test_negatives_are_floored_and_booleans_saturate():
    a, b, true = torch.tensor([-7, 7, -7]), torch.tensor([2, -2, -2]), torch.tensor([True])
    assert ops.floor_divide(a, b).tolist() == [-4, -4, 3] and ops.remainder(a, b).tolist() == [1, -1, -1]
    same(ops.add(true, true), true)
    assert ops.floor_divide(a, 0).tolist() == [0, 0, 0]


def test_nan_wins_a_clamp():
    x = torch.tensor([math.nan, 1.0])
    assert ops.clamp(x, 2, 3).tolist()[1] == 2 and ops.clamp(x, 2, 3)[0].isnan()
    assert ops.clamp(x, math.nan).isnan().all() and ops.maximum(x, x.flip(0)).isnan().all()


def test_strides_are_eagers():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert ops.add(x, torch.randn(3, 1, 1)).stride() == (60, 1, 15, 3)
    pixels = torch.randn(2, 3, 1, 1).clone(memory_format=torch.channels_last)
    for each in (x, pixels, x[:, :, ::2], x[:1].expand(4, -1, -1, -1)):
        same(ops._to_copy(each, dtype=torch.float16), each.half())
        same(ops.flip(each, [0, -1]), each.flip(0, -1))
    same(ops.clone(x, memory_format=torch.contiguous_format), x.contiguous())
    same(ops.masked_fill(x, x > 0, 1), x.masked_fill(x > 0, 1))


def test_offsets_past_2_to_the_31_in_a_small_view():
    memory = torch.empty(2**31 + 8, dtype=torch.int8)  # only the pages that are touched take memory
    view = memory.as_strided((2, 4), (2**31, 1))
    ops.fill_(view, 3)
    assert ops.add(view, view).tolist() == [[6] * 4] * 2 and memory[2**31] == 3


def test_casts_between_all_dtypes():
    kinds = [*samples.DTYPES, torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]
    values = torch.tensor([0.0, 0.4, 1.0, 2.5, 100.0, 120.0])
    for source, target in some(itertools.product(kinds, repeat=2), 12, "casts"):
        x = values.to(source)
        for ours in (ops._to_copy(x, dtype=target), ops.copy_(torch.empty(6, dtype=target), x)):
            assert ours.dtype == target and torch.equal(ours.view(torch.uint8), x.to(target).view(torch.uint8))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 2.0, 1.7, True])
def test_powers_of_a_number(exponent):
    trial = Trial(TABLE["pow"])
    for x in (torch.tensor(samples.EDGES), torch.tensor([-2, 1, 3], dtype=torch.int8), torch.tensor([True, False])):
        trial.compare("pow", Call((x, exponent), {}), ops.pow, torch.pow)
    trial.report()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["silu", "gelu", "sigmoid", "tanh"])
def test_the_short_formulas_of_half_types_are_within_an_ulp(name, dtype):
    x = torch.arange(-(2**15), 2**15, 23).to(torch.int16).view(dtype)
    x = x[x.isfinite()]
    exact = find(TABLE[name].mirrors)(x.double()).to(dtype)
    assert_close(getattr(ops, name)(x), exact, rtol=torch.finfo(dtype).eps, atol=5e-7 if name == "gelu" else 6e-8)


def test_what_is_not_supported_says_so():
    x = torch.ones(3)
    refused = [
        lambda: ops.sin(x.to(torch.float8_e5m2)),
        lambda: ops.silu(x.long()),
        lambda: ops.add(x, x.to(torch.uint16)),
        lambda: ops.copy_(x, x.to("meta")),
        lambda: ops._to_copy(x, device="meta"),
        lambda: ops._to_copy(x, dtype=torch.complex64),
        lambda: ops._to_copy(x, pin_memory=True),
        lambda: ops.round(x, decimals=400),
    ]
    for call in refused:
        with pytest.raises(UnsupportedError):
            call()


def _chain(library, x, y):
    z = library.mul(x, x)
    library.mul_(z, library.sigmoid(y))
    library.sin_(z)
    return library.flip(library.add(z, y, alpha=2), [0])


class _Eager:
    mul, add, flip, sigmoid = torch.mul, torch.add, torch.flip, torch.sigmoid
    mul_, sin_ = torch.Tensor.mul_, torch.sin_


def test_gradients_in_place_and_of_second_order():
    x, y = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (3,)))
    found = []
    for library in (ops, _Eager):
        first = torch.autograd.grad(_chain(library, x, y).sum(), (x, y), create_graph=True)
        found.append((first, torch.autograd.grad(sum(each.square().sum() for each in first), (x, y))))
    assert_close(*found)
    assert_close(torch.autograd.grad(ops.copy_(torch.zeros(2, 3), y).sum(), y)[0], torch.full_like(y, 2))


def test_a_graph_is_never_cut():
    leaf = torch.ones(3, requires_grad=True)
    for call in (lambda: ops.neg_(leaf), lambda: ops.neg_(leaf[1:]), lambda: ops.neg(leaf, out=torch.empty(3))):
        with pytest.raises(FerruleError):
            call()
    assert leaf.tolist() == [1, 1, 1]


def _block(library, x, y):
    hidden = library.gelu(library.pow(x, 2), approximate="tanh")
    library.add_(hidden, y, alpha=0.5)
    chosen = library.where(library.gt(x, 0), library.silu(hidden), library.clamp(x, -1, 1))
    chosen = library.clone(chosen.t(), memory_format=torch.contiguous_format).t()
    return library.flip(library._to_copy(library.masked_fill(chosen, y > 1, 2), dtype=torch.float64), [1])


def test_under_torch_compile():
    x, y = torch.randn(4, 6, requires_grad=True), torch.randn(6, requires_grad=True)
    compiled = torch.compile(lambda x, y: _block(ops, x, y), fullgraph=True, backend="aot_eager")
    results = compiled(x, y), _block(ops, x, y)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.square().sum(), (x, y)) for each in results))


@pytest.mark.parametrize("name", some(NAMES, 2, "tracing"))
def test_each_traces_whole(name):
    function = TABLE[name].function
    if call := _operands(TABLE[name]):
        torch._dynamo.reset()
        compiled = torch.compile(lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, backend="aot_eager")
        assert_close(call.copy()(compiled), call.copy()(function), equal_nan=True)
