"""Indexing, `cat`, `stack` and `pad`, beyond PyTorch's samples."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ferrule
from ferrule import ops
from ferrule.errors import OperandError, UnsupportedError
from ferrule.ops import row_sums
from ferrule.ops.scatter_gather import add_rows

from .indexing import CALLS, check_random_call, deterministic, with_gradients
from .selection import some

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.float64, torch.uint8, torch.float16, torch.bool]


@pytest.fixture(params=["interpreter", "auto"])
def backend(request):
    with ferrule.settings(cpu_backend=request.param):
        yield


@pytest.mark.parametrize("name", CALLS)
def test_random_layouts_and_their_gradients(name, backend):
    for seed in some(range(84), 5, name):
        check_random_call(name, seed, DTYPES[seed % len(DTYPES)], "cpu", ordered=seed % 2 == 0)


@pytest.mark.parametrize("width", [1, 8, 130])
def test_segments_that_span_chunks(width):
    """Their lengths straddle a chunk's 32 rows, and the longest has more carries than are loaded at once."""
    lengths = torch.tensor([31, 1, 32, 33, 0, 2, 330, 5] if width < 100 else [3, 1, 0, 1, 0, 2, 30, 1])
    generator = torch.Generator().manual_seed(0)
    index = torch.arange(8).repeat_interleave(lengths)[torch.randperm(lengths.sum(), generator=generator)]
    input, source = (torch.randint(-99, 99, (rows, width), generator=generator).float() for rows in (8, len(index)))
    with ferrule.settings(mode="deterministic"):
        assert torch.equal(ops.index_add(input, 0, index, source), input.index_add(0, index, source))


def test_wide_rows_whose_segments_span_chunks(monkeypatch):
    """With chunks of 4, segments start and end at each place in a chunk. The longest has more heads than a tile."""
    monkeypatch.setattr(row_sums, "_CHUNK", 4)
    monkeypatch.setattr(row_sums, "_ROWS_IN_FLIGHT", 2)
    monkeypatch.setattr(row_sums, "_PARTIALS_TILE", (2, 128))
    generator, lengths = torch.Generator().manual_seed(0), torch.tensor([4, 3, 1, 0, 6, 15, 2, 1, 5])
    index = torch.arange(9).repeat_interleave(lengths)[torch.randperm(37, generator=generator)]
    table, rows = (torch.randint(-99, 99, (count, 70), generator=generator).float() for count in (9, 37))
    with ferrule.settings(verify=True):  # a change of settings drops the plans
        for padding_idx in (None, 5):
            args = index[None], table, padding_idx
            assert_close(with_gradients(ops.embedding, args, {}), with_gradients(F.embedding, args, {}))
        expected = table.index_add(0, index, rows + 0.25).bfloat16()
        add_rows(table := table.bfloat16(), index, rows + 0.25)
        assert torch.equal(table, expected)
        monkeypatch.setattr("ferrule.ops.indexed_reference.check_range", lambda *_: None)
        with pytest.raises(ferrule.FerruleError, match="assertion failed: an index is out of range"):
            add_rows(table, torch.tensor([0, 2**32]), rows[:2])


def test_ordered_sums_are_rounded_once():
    """With a rounding after each term, as atomics have, the sum would stop at 256."""
    index, ones, zeros = (
        torch.zeros(300, dtype=torch.int64),
        torch.ones(300, 1).bfloat16(),
        torch.zeros(1, 1).bfloat16(),
    )
    assert ops.index_put(zeros, (index,), ones, True).item() == 300
    weight = zeros.clone().requires_grad_()
    assert torch.autograd.grad(ops.embedding(index, weight), weight, ones)[0].item() == 300
    for enabled in (False, True, False):  # a plan that is kept must follow the switch
        with deterministic(enabled):
            assert ops.index_add(zeros, 0, index, ones).item() == (300 if enabled else 256)


def test_a_batch_invariant_sum_does_not_depend_on_the_other_rows():
    generator = torch.Generator().manual_seed(0)
    index, src = torch.randint(2, (2, 90), generator=generator), torch.randn(2, 90, generator=generator)
    with ferrule.settings(batch_invariant=True):
        both, alone = (ops.scatter_add(torch.zeros(2, 2)[at:], 1, index[at:], src[at:]) for at in (0, 1))
    assert torch.equal(both[1], alone[0])


@pytest.mark.parametrize("padding_idx", [None, 1])
def test_gradients_scaled_by_frequency(padding_idx, backend):
    args = torch.tensor([[1, 0, 3], [3, 1, 3]]), torch.randn(5, 4), padding_idx, None, 2.0, True
    assert_close(with_gradients(ops.embedding, args, {}), with_gradients(F.embedding, args, {}))


def test_wider_rows_are_added_with_one_rounding(backend):
    """From 256 on, bf16 has only even numbers. A term that was rounded first, or added alone, would be lost."""
    table, rows = torch.full((3, 2), 256.0).bfloat16(), torch.tensor([[0.75], [1.001], [0.75]]).expand(3, 2)
    add_rows(table, torch.tensor([2, 0, 2]), rows)
    assert table.tolist() == [[258] * 2, [256] * 2, [258] * 2]


STORES = {
    "scatter_": lambda f, x, index: f(x, 0, index, x.new_ones(2)),
    "scatter_add_": lambda f, x, index: f(x, 0, index, x.new_ones(2)),
    "index_add_": lambda f, x, index: f(x, 0, index, x.new_ones(2)),
    "index_put_": lambda f, x, index: f(x, (index,), x.new_ones(2)),
}
LOADS = {
    "gather": lambda f, x, index: f(x, 0, index),
    "index_select": lambda f, x, index: f(x, 0, index),
    "embedding": lambda f, x, index: f(index, x[:, None]),
}


@pytest.mark.parametrize("name", STORES | LOADS)
def test_an_index_out_of_range_raises_before_anything_is_written(name, backend):
    call, x = (STORES | LOADS)[name], torch.zeros(4)
    call(getattr(ops, name), x.clone(), torch.tensor([0, 3]))  # so that the calls below take the fast path
    for bad in (4, -5 if name == "index_put_" else -1, 2**32):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for dimension 0 of size 4"):
            call(getattr(ops, name), x, torch.tensor([0, bad]))
    with pytest.raises(IndexError, match="which is empty"):
        call(getattr(ops, name), x[:0], torch.tensor([0, 0]))
    assert not x.any()


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("name", STORES | LOADS)
def test_the_kernels_mask_such_an_index_and_assert(name, ordered, monkeypatch):
    """As on a GPU, with no check beforehand. The interpreter would report an access outside the tensors first."""
    monkeypatch.setattr("ferrule.ops.indexed_reference.check_range", lambda *_: None)
    with ferrule.settings(verify=True), deterministic(ordered):  # a change of settings drops the plans
        for bad in (4, -5, 2**32):
            with pytest.raises(ferrule.FerruleError, match="assertion failed: an index is out of range"):
                (STORES | LOADS)[name](getattr(ops, name), torch.zeros(4), torch.tensor([0, bad]))


@pytest.mark.parametrize("name", STORES)
def test_in_place_under_autograd_and_compiled(name):
    def program(function, x):
        y = x * 2
        STORES[name](function, y[1:], torch.tensor([2, 0]))
        return y * y

    torch.compiler.reset()
    ours, x = getattr(ops, name), torch.randn(5)
    expected = with_gradients(lambda x: program(getattr(torch.Tensor, name), x), (x,), {})
    assert_close(with_gradients(lambda x: program(ours, x), (x,), {}), expected)
    compiled = torch.compile(lambda x: program(ours, x), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), expected[0])
    assert_close(with_gradients(compiled, (x,), {}), expected)
    with pytest.raises(OperandError, match="leaf"):
        STORES[name](ours, x.requires_grad_(), torch.tensor([2, 0]))


def _block(library, weight, index):
    x = library.embedding(index, weight, 0)
    x = library.cat([x, library.pad(x, (1, -1), "replicate")], -1)
    picked = library.stack([library.index_select(x, 0, index % 2), library.pad(x, (0, 0, 1, -1))]).sum(0)
    return library.gather(library.index_add(picked, 0, index % 3, x, alpha=0.5), 1, index[:, None] % 4)


class _PyTorch:
    def __getattr__(self, name):
        return getattr(F if name in ("embedding", "pad") else torch, name)


def test_one_compiled_graph_serves_any_number_of_indices():
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: _block(ops, *args), backend="aot_eager", fullgraph=True, dynamic=True)
    for count, stance in ((5, "default"), (9, "fail_on_recompile")):
        args = torch.randn(7, 4), torch.arange(count) * 3 % 7
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, args, {}), with_gradients(_block, (_PyTorch(), *args), {}))


def test_one_compiled_graph_serves_any_amounts_of_padding():
    def program(library, x):
        return library.pad(library.pad(x, (0, 16 - x.shape[1]), value=2.0), (x.shape[0], 1), "reflect")

    torch.compiler.reset()
    compiled = torch.compile(lambda x: program(ops, x), backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in (((3, 5), "default"), ((4, 9), "fail_on_recompile")):
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, (x,), {}), with_gradients(program, (_PyTorch(), x), {}))


def test_second_derivatives(backend):
    def second(library):
        weight = torch.linspace(-1, 1, 28, dtype=torch.float64).view(7, 4).requires_grad_()
        loss = _block(library, weight, torch.tensor([3, 1, 3, 0])).pow(3).sum()
        return torch.autograd.grad(torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum(), weight)

    assert_close(second(ops), second(_PyTorch()))


def test_a_source_that_is_larger_than_the_index_gets_a_gradient():
    src = torch.randn(3, 2, requires_grad=True)
    result = ops.scatter(torch.zeros(2, 4), 1, torch.tensor([[3], [1]]), src)
    assert torch.autograd.grad(result, src, torch.arange(8.0).view(2, 4))[0].tolist() == [[3, 0], [5, 0], [0, 0]]


def test_padding_by_nothing(backend):
    args = torch.randn(2, 3), (0, 0), "reflect"
    with deterministic():
        assert_close(with_gradients(ops.pad, args, {}), [args[0], torch.arange(3.0).repeat(2, 1)])


def test_lazily_negated_operands_and_fp8(backend):
    x, index = torch.randn(4, 3, dtype=torch.complex64).conj().imag, torch.tensor([3, 0, 0, 1])
    for call in (
        lambda f: f.index_select(x, 0, index),
        lambda f: f.index_put(x, (index,), x, True),
        lambda f: f.cat([x, -x]),
    ):
        assert_close(call(ops), call(torch))
    halves = [x.to(torch.float8_e4m3fn), x.t().to(torch.float8_e4m3fn).t()]
    assert torch.equal(ops.stack(halves, 1).float(), torch.stack(halves, 1).float())


def test_masks(backend):
    x, mask = torch.randn(3, 4, 2), torch.arange(12).view(3, 4) % 5 == 0
    assert_close(ops.index_put(x, (mask,), x[0, 0]), torch.index_put(x, (mask,), x[0, 0]))
    with pytest.raises(IndexError, match="mask of the shape"):
        ops.index_put(x, (mask[:2],), x[0, 0])


def test_a_long_list_of_mixed_dtypes():
    """Only the last tensor widens the result enough to hold the first."""
    tensors = [torch.tensor([2049]), *(torch.full((at % 9 // 8,), at).half() for at in range(130)), torch.ones(2)]
    assert_close(ops.cat(tensors), torch.cat(tensors), rtol=0, atol=0)


def test_results_are_laid_out_as_pytorchs():
    x, index = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.tensor([1])
    for call in (
        lambda library: library.cat([x, x], 1),
        lambda library: library.cat([x, x.contiguous()], 1),
        lambda library: library.pad(x, (1, 1)),
        lambda library: library.index_put(x, (index,), x[0]),
        lambda library: library.index_add(x, 0, index, x[:1]),
    ):
        assert_close(call(ops), call(_PyTorch()), check_stride=True)


def test_an_output_may_not_overlap_a_source():
    x, index = torch.zeros(4), torch.tensor([1, 0])
    for call in (
        lambda: ops.index_add_(x, 0, index, x[:2]),
        lambda: ops.gather(x, 0, index, out=x[:2]),
        lambda: ops.cat([x[2:], x[:2]], out=x),
    ):
        with pytest.raises(OperandError, match="single memory location"):
            call()


def test_options_that_are_not_served_are_named():
    x, index = torch.zeros(2, 2), torch.zeros(2, 2, dtype=torch.int64)
    for name, call in {
        "max_norm": lambda: ops.embedding(index, x, max_norm=1.0),
        "sparse": lambda: ops.embedding(index, x, sparse=True),
        "sparse_grad": lambda: ops.gather(x, 0, index, sparse_grad=True),
        "multiply": lambda: ops.scatter(x, 0, index, x, reduce="multiply"),
    }.items():
        with pytest.raises(UnsupportedError, match=name):
            call()


def test_routed_calls(backend):
    def program(weight):
        y = _block(_PyTorch(), weight, index := torch.tensor([3, 1, 3, 0])).repeat(1, 2)
        y[index[:2], 1] = 5.0
        y[y > 4] = 1.0
        return y

    expected = with_gradients(program, args := (torch.randn(7, 4),), {})
    with ferrule.enable("indexing", device="cpu") as routing:
        assert_close(with_gradients(program, args, {}), expected)
    assert {name for name, counts in routing.summary().items() if counts.routed} == CALLS.keys() - {"scatter"}
