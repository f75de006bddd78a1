"""Results in the interpreter, against PyTorch in float64."""

import math
import pickle
import random
import re

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.codegen.rows import tiling

from ..layouts import random_tensor
from .operators import (
    add,
    check_invariance,
    check_random_layout,
    check_reductions,
    check_scans,
    close,
    dot,
    moments,
    normed,
    peak,
    running_total,
    total,
)


def kernels(operator, *args):
    return re.findall(
        r"^# \w+?_(row|looped|outer|small_outer|split|merge|cooperative) runs", operator.source(*args), re.MULTILINE
    )


@pytest.mark.parametrize(
    ("shape", "dim", "names"),
    [
        ((5, 100), 1, ["row"]),
        ((2, 300), 1, ["looped"]),
        ((12, 24), 0, ["outer"]),
        ((3, 50), 0, ["small_outer"]),
        ((1, 900), 1, ["split", "merge"]),
        ((90, 12), 0, ["split", "merge"]),
        ((3, 131), 1, ["looped"]),
        ((2, 515), 1, ["split", "merge"]),
    ],
)
def test_each_walk_of_a_reduction(tiny_tiles, shape, dim, names):
    x = torch.randn(shape)
    assert kernels(total, x, dim) == names
    check_reductions(x, (dim,))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(17, torch.float32), (65, torch.bfloat16), (96, torch.float32), (131, torch.float32), (577, torch.float16)],
)
def test_whole_rows_in_chunks_and_with_ragged_ends(monkeypatch, length, dtype):
    """Nine rows start at every alignment, and leave the last tile partly empty. Around them lies NaN."""
    monkeypatch.setattr(tiling, "LARGE", 1)
    monkeypatch.setattr(tiling, "SMALL_ROWS", 1)
    room, out = torch.full((2, 9, length + 2 * (length % 2)), torch.nan, dtype=dtype)
    x = room[:, :length].normal_()
    source = normed.source(x, 0.1, dim=1, out0=out[:, :length])
    assert ("values1" in source, "fetch_edges" in source) == (length > 90, length % 2 == 1)
    check_reductions(x.contiguous(), (1,))
    normed(x, 0.1, dim=1, out0=out[:, :length])
    close(out[:, :length].contiguous(), x * (x.double().square().mean(1, keepdim=True) + 0.1).rsqrt(), dtype)
    assert out[:, length:].isnan().all()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim", "name", "dtype"),
    [
        ((3, 60), 1, "row", torch.bfloat16),
        ((4, 150), 1, "looped", torch.float32),
        ((9, 40), 0, "outer", torch.float32),
        ((1, 700), 1, "split", torch.float32),
        ((130, 4), 0, "split", torch.float64),
    ],
)
def test_each_walk_of_a_scan(tiny_tiles, shape, dim, name, dtype, reverse):
    x = torch.randn(shape, dtype=dtype)
    assert kernels(running_total, x, dim) == [name]
    check_scans(x, dim, reverse)


@pytest.mark.parametrize("length", [384, 515])
def test_long_rows_are_mapped_by_later_programs_of_the_same_launch(tiny_tiles, monkeypatch, length):
    monkeypatch.setattr(tiling, "CACHED_BYTES", 1000)
    x = torch.randn(3, length)
    assert kernels(normed, x, 0.5, None, 1) == ["cooperative"] and kernels(total, x, 1) != ["cooperative"]
    factor = (x.double().square().mean(1) + 0.5).rsqrt()
    expected = x * factor[:, None], factor
    for found, wanted in zip(normed(x, 0.5, dim=1, out0=x), expected, strict=True):
        close(found, wanted)


@pytest.mark.parametrize("run", [37, 131])
def test_a_row_of_unaligned_runs_is_split_at_their_ends(tiny_tiles, run):
    x = torch.randn(5, 3, run)
    assert kernels(total, x, (0, 2)) == ["split", "merge"] and "peel(" in total.source(x, dim=(0, 2))
    check_reductions(x, (0, 2))


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts(tiny_tiles, seed):
    check_random_layout(seed, "cpu", 400)


def test_a_rows_bits_do_not_depend_on_the_batch(tiny_tiles):
    check_invariance("cpu", length=100, batch=4)


def test_inputs_broadcast_and_promote():
    chance = random.Random(0)
    x, y = random_tensor(chance, (4, 1, 6), torch.float16), random_tensor(chance, (5, 6), torch.int32)
    close(dot(x, y, (0, 2)), (x.double() * y).sum((0, 2)), torch.float16)
    close(dot(y, 0.5, -1, True), (y.double() / 2).sum(-1, True), torch.float32)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1, 1)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_tensors_with_one_element_or_none(shape, keepdim):
    x = torch.randn(shape)
    for dim in (None, (), 0, -1):
        close(total(x, dim, keepdim), x.double().sum(dim, keepdim))
    close(running_total(x, -1), x.double().cumsum(-1))


def test_an_empty_row_gives_the_identity_within_the_dtypes_range():
    values, indices = peak(torch.empty(2, 0, dtype=torch.int8), 1)
    assert values.tolist() == [-128] * 2 and indices.tolist() == [2**31 - 1] * 2
    assert peak(torch.empty(0))[0].item() == -math.inf


def test_dtype_converts_the_inputs_first():
    x = torch.tensor([1.5, 2.5, 200.25])
    assert (total(x, dtype=torch.int32).item(), total(x, dtype=torch.int32).dtype) == (203, torch.int32)
    assert running_total(x, 0, dtype=torch.uint8).tolist() == [1, 3, 203]
    assert total(torch.tensor([1e8, 1, -1e8]), dtype=torch.float64).item() == 1
    truths = torch.ones(4, dtype=torch.bool)
    assert (total(truths).item(), total(truths, dtype=torch.bool).item()) == (4, True)


def test_half_types_accumulate_in_float32():
    assert total(torch.ones(5000, dtype=torch.bfloat16), dtype=torch.float32).item() == 5000
    assert total(torch.ones(4096, dtype=torch.bfloat16)).item() == 4096


def test_fp8_negated_views_and_buffers():
    x = torch.arange(12.0).view(3, 4)
    assert total(x.to(torch.float8_e4m3fn), 1, dtype=torch.float32).tolist() == [6, 22, 38]
    assert total(torch._neg_view(x), 0).tolist() == [-12, -15, -18, -21]
    backwards = ferrule.StridedBuffer(x, shape=[12], strides=[-1], offset=11)
    assert torch.equal(running_total(backwards, 0), x.flatten().flip(0).cumsum(0))


def test_a_split_scan_passes_on_a_state_of_booleans(tiny_tiles):
    @ferrule.scan(identity=False)
    @triton.jit
    def seen(a, b):
        return a | b

    x = torch.arange(520) == 400
    assert kernels(seen, x, 0) == ["split"] and torch.equal(seen(x, 0), torch.arange(520) >= 400)


def test_a_map_may_add_booleans():
    @triton.jit
    def larger(a, b):
        return tl.maximum(a, b)

    truths = torch.ones(3, dtype=torch.bool)
    assert ferrule.reduction(larger, identity=False, map=add)(truths, truths).item() is True


def test_parts_of_a_state_may_be_named_index_and_count():
    @ferrule.reduction(identity=(0, 0))
    @triton.jit
    def sums(index, count, other_index, other_count):
        return index + other_index, count + other_count

    assert [each.item() for each in sums(torch.tensor([1, 2]), torch.tensor([10, 20]))] == [3, 30]


def test_an_operator_that_was_assigned_is_pickled_by_that_name():
    assert pickle.loads(pickle.dumps([total, differentiable])) == [total, differentiable]


def test_a_reduced_output_may_not_be_an_input_that_other_rows_read():
    matrix, vector = torch.ones(3, 3), torch.ones(3)
    assert dot(matrix, vector, dim=1, out=torch.empty(3)).tolist() == [3] * 3
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        dot(matrix, vector, dim=1, out=vector)


def test_numbers_defaults_and_absent_tensors():
    x = torch.randn(3, 9)
    close(moments(x, correction=0, dim=1)[0], x.double().var(1, correction=0))
    close(normed(x, dim=-1)[0], torch.nn.functional.rms_norm(x.double(), [9], eps=1e-5))


def test_then_and_a_scans_finalize_know_their_place():
    @triton.jit
    def placed(sum_, x, index, count):
        return sum_ * 1000 + x * 100 + index * 10 + count

    x = torch.tensor([[1, 2], [3, 4]]).t()
    assert ferrule.reduction(add, identity=0, then=placed)(x).tolist() == [[10104, 10314], [10224, 10434]]
    assert ferrule.scan(add, identity=0, finalize=placed)(x, 1, True).tolist() == [[4102, 3312], [6202, 4412]]


def test_outputs_that_are_passed_in():
    x, out = torch.randn(6, 4), torch.zeros(4, 2, dtype=torch.float64)[:, 0]
    assert total(x, 0, out=out) is out and out._version == 1
    close(out.float(), x.double().sum(0))
    assert total(x, 1, True, out=(resized := torch.empty(0))) is resized and resized.shape == (6, 1)
    expected = x.double().cumsum(1)
    for _ in range(2):
        copy = x.clone()
        close(running_total(copy, 1, out=copy), expected)
    indices = torch.empty(6, dtype=torch.int64)
    assert peak(x, 1, out1=indices)[1] is indices and torch.equal(indices, x.argmax(1))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: total(x, 2), IndexError, r"total: Dimension out of range .*\[-2, 1\], but got 2"),
        (lambda x: total(x, (1, -1)), RuntimeError, "dim 1 appears multiple times"),
        (lambda x: total(x, 1.0), TypeError, "dim must be a whole number"),
        (lambda x: total(x, True), TypeError, "dim must be a whole number"),
        (lambda x: total(x, 0, 1), TypeError, "keepdim must be True or False"),
        (lambda x: total(x, dtype="float32"), TypeError, "dtype must be a torch.dtype"),
        (lambda x: total(x, dtype=torch.complex64), RuntimeError, "complex64 is not supported"),
        (lambda x: total(x, axis=0), TypeError, "no argument 'axis'"),
        (lambda x: total(3), TypeError, "'x' must be a tensor"),
        (lambda x: dot(1, 2), TypeError, "needs at least one tensor"),
        (lambda x: dot(x, x[:, :2]), RuntimeError, "does not broadcast"),
        (lambda x: total(x, 0, out=x[0]), RuntimeError, "refer to a single memory location"),
        (lambda x: total(x, 0, out=x), RuntimeError, r"doesn't match the result's shape \(3,\)"),
        (lambda x: total(x, 0, out=torch.empty(3, dtype=torch.int32)), RuntimeError, "can't be cast"),
        (lambda x: running_total(x, 0, out=x.t()), RuntimeError, "refer to a single memory location"),
        (lambda x: running_total(x), TypeError, "missing the input 'dim'"),
        (lambda x: running_total(x, (0, 1)), TypeError, "along one dimension"),
        (lambda x: moments(x, x), TypeError, "'correction' must be a number"),
        (lambda x: moments(x.int()), RuntimeError, "returns floats for integers"),
    ],
)
def test_a_bad_call_names_its_fault_and_writes_nothing(call, kind, message):
    x = torch.ones(3, 3)
    with pytest.raises(kind, match=message) as caught:
        call(x)
    assert isinstance(caught.value, ferrule.FerruleError) and (x == 1).all()


@triton.jit
def both(x):
    return x, x


@triton.jit
def numbered(x, index):
    return x * index


@triton.jit
def along(x, dim):
    return x * dim


@triton.jit
def centred(mean, x):
    return x - mean


@triton.jit
def blockwise(x):
    return tl.sum(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"identity": None}, "identity must be a number"),
        ({"identity": (0, 0)}, "must take 4 parameters"),
        ({"map": both}, "in map, the number of outputs is 1 by identity, but 2"),
        ({"map": lambda x: x}, "map needs @triton.jit, but is the plain function"),
        ({"map": numbered}, "takes 'index', so give promotion_methods"),
        ({"map": along}, "'dim' is an option of every call"),
        ({"map": blockwise}, "is not elementwise"),
        ({"finalize": numbered}, "cannot take 'index'"),
        ({"finalize": centred}, "cannot take the tensor 'x'"),
        ({"promotion_methods": [(0, "DEFAULT")] * 2}, "must be a list of 1"),
        ({"backward": add}, "backward must be a Python function"),
        ({"name": 3}, "name must be a string"),
    ],
)
def test_an_inconsistent_definition_fails_at_once(options, message):
    with pytest.raises(ferrule.FerruleError, match=message):
        ferrule.reduction(add, **{"identity": 0, **options})


def test_a_name_stays_text():
    operator = ferrule.reduction(add, identity=0, name="x(): pass\nimport os #")
    assert operator(torch.ones(3)).item() == 3 and "import os" not in operator.source(torch.ones(3))


def spread_gradient(grad, x, dim, keepdim, dtype):
    return (grad if keepdim else grad.unsqueeze(dim)).expand(x.shape)


differentiable = ferrule.reduction(add, identity=0, backward=spread_gradient)


@pytest.mark.parametrize("dynamic", [None, False, True], ids=["eager", "static", "dynamic"])
def test_gradients_and_torch_compile(dynamic):
    def model(x):
        values, indices = peak(x.detach(), [0], True)
        return differentiable(x * x, 1), running_total(indices, 1, dtype=torch.float64) + values

    torch._dynamo.reset()
    run = model if dynamic is None else torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for shape in [(3, 5), (4, 7)]:
        x = torch.randn(shape, requires_grad=True)
        sums, rest = run(x)
        sums.sum().backward()
        close(x.grad, 2 * x.detach().double())
        close(rest, x.argmax(0, True).double().cumsum(1) + x.detach().amax(0), torch.float64)
