"""Calls of the indexing operators, for the tests on the CPU and on a GPU."""

import contextlib
import random

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ferrule import ops
from ferrule.ops.groups import find
from ferrule.ops.table import TABLE


def index_arguments(schema, new):
    """The arguments of ATen's indexing overloads that must agree with each other. `new` makes a tensor of a shape."""
    name, rows = schema.name.removeprefix("aten::").strip("_"), torch.tensor([3, 0, 5, 1, 2, 4])
    if "_pad" in name:
        rank = int(name[-2]) if name[-2].isdigit() else 2
        amounts = [2, 1, 0, 2, 1, 1][: 2 * rank]
        return {"self": new((2, 3, 4, 5)[3 - rank :]), "pad": amounts, "padding": amounts}
    if name == "embedding":
        return {"weight": new((6, 4)), "indices": rows}
    if name == "embedding_dense_backward":
        scales = (grad := new((6, 4))).is_floating_point()
        return {"grad_output": grad, "indices": rows // 2, "num_weights": 5, "scale_grad_by_freq": scales}
    if name in ("cat", "stack"):
        return {"tensors": [new((4, 6)), new((4, 6))]}
    if name in ("gather", "scatter", "scatter_add"):
        return {"index": rows.repeat(4, 1), "reduce": "add", "sparse_grad": False}
    return {"index": rows, "indices": [None, rows]} if name.startswith("index_") else {}


class Draw(random.Random):
    """Tensors in awkward layouts. Their values are small whole numbers, so that sums are exact in any order."""

    def __init__(self, seed, dtype, device):
        super().__init__(seed)
        self.dtype, self.device, self._generator = dtype, device, torch.Generator().manual_seed(self.getrandbits(32))

    def shape(self, least=1, most=3):
        return [self.choice([1, 2, 3, 5, 8, 16]) for _ in range(self.randint(least, most))]

    def _laid_out(self, values):
        order, gap, start = list(range(values.ndim)), self.choice([0, 0, 0, 1, 8]), self.choice([0, 0, 0, 1])
        if self.random() < 0.3:
            self.shuffle(order)
        strides, step = [0] * values.ndim, self.choice([1, 1, 1, 1, 2])
        for axis in reversed(order):
            strides[axis], step = step, step * values.shape[axis] + gap
        memory = torch.zeros(start + step, dtype=values.dtype, device=self.device)
        return memory.as_strided(values.shape, strides, start).copy_(values)

    def tensor(self, shape):
        return self._laid_out(torch.randint(0, 3, shape, generator=self._generator).to(self.dtype))

    def index(self, shape, size, least=0):
        found = torch.randint(least, size, shape, generator=self._generator)
        return self._laid_out(found.to(self.choice([torch.int64, torch.int32])))


def _embedding(draw):
    rows, width = draw.shape(2, 2)
    options = {"padding_idx": draw.choice([None, 0, -1])}
    return (draw.index(draw.shape(0, 2), rows), draw.tensor([rows, width])), options


def _by_rows(draw):
    shape = draw.shape()
    dim = draw.randrange(-len(shape), len(shape))
    return draw.tensor(shape), dim, draw.index(draw.shape(1, 1), shape[dim])


def _index_add(draw):
    input, dim, index = _by_rows(draw)
    alpha = {} if draw.dtype == torch.bool else draw.choice([{}, {"alpha": 2}])
    return (input, dim, index, draw.tensor(input.index_select(dim, index).shape)), alpha


def _elementwise(draw):
    shape = draw.shape()
    dim = draw.randrange(len(shape))
    sizes = [draw.choice([size, size, draw.randint(1, 20 if axis == dim else size)]) for axis, size in enumerate(shape)]
    varying = [size if axis == dim else draw.choice([1, size]) for axis, size in enumerate(sizes)]
    return draw.tensor(shape), dim, draw.index(varying, shape[dim]).long().expand(sizes)


def _scatter(draw, numbers=True):
    input, dim, index = _elementwise(draw)
    return (input, dim, index, 1 if numbers and draw.random() < 0.3 else draw.tensor(index.shape)), {}


def _index_put(draw):
    input, common = draw.tensor(draw.shape(1, 4)), draw.shape(0, 2)
    dims = draw.sample(range(input.ndim), draw.randint(1, input.ndim))
    indices = [
        draw.index([draw.choice([1, each, each]) for each in common], size, -size) if dim in dims else None
        for dim, size in enumerate(input.shape)
    ]
    shape = torch.ops.aten.index(input, indices).shape
    values = draw.tensor([draw.choice([1, size, size, size]) for size in shape[draw.choice([0, 0, 1]) :]])
    return (input, indices, values, draw.random() < 0.5), {}


def _pad(draw):
    mode, count = draw.choice(["constant", "reflect", "replicate", "circular"]), draw.randint(1, 2)
    input = draw.tensor(draw.shape(count + 1, count + 2))
    sizes = [input.shape[-1 - at // 2] for at in range(2 * count)]
    amounts = [draw.choice([0, size // 2, size - 1, -(size // 5)]) // (1 + (mode == "circular")) for size in sizes]
    return (input, amounts, mode, 1 if mode == "constant" else None), {}


def _cat(draw):
    shape = draw.shape(1, 4)
    dim = draw.randrange(len(shape))
    lengths = [draw.choice([0, 1, 3, 8, 16]) for _ in range(draw.randint(1, 5))]
    return ([draw.tensor([*shape[:dim], each, *shape[dim + 1 :]]) for each in lengths], dim), {}


def _stack(draw):
    shape = draw.shape(0, 3)
    return ([draw.tensor(shape) for _ in range(draw.randint(1, 5))], draw.randint(-len(shape) - 1, len(shape))), {}


CALLS = {
    "embedding": _embedding,
    "index_select": lambda draw: (_by_rows(draw), {}),
    "index_add": _index_add,
    "gather": lambda draw: (_elementwise(draw), {}),
    "scatter": _scatter,
    "scatter_add": lambda draw: _scatter(draw, numbers=False),
    "index_put": _index_put,
    "pad": _pad,
    "cat": _cat,
    "stack": _stack,
}


@contextlib.contextmanager
def deterministic(enabled=True):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def with_gradients(function, args, options):
    """The result, and then the gradients of the floats."""
    args = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), args)
    result, leaves = function(*args, **options), [x for x in tree_leaves(args) if getattr(x, "requires_grad", False)]
    weights = (torch.arange(result.numel(), device=result.device) % 3).view(result.shape).to(result.dtype)
    return [result.detach(), *(torch.autograd.grad(result, leaves, weights) if leaves else ())]


def check_random_call(name, seed, dtype, device, ordered):
    """Against PyTorch on the CPU in float64. Without `ordered`, a store's repeated indices may have any winner."""
    args, options = CALLS[name](Draw(f"{name} {seed}", dtype, device))
    reference = torch.ops.aten.index_put if name == "index_put" else find(TABLE[name].mirrors)
    wide = tree_map_only(torch.Tensor, lambda x: (x.double() if _is_value(name, args, x) else x).cpu(), args)
    with deterministic():
        expected = with_gradients(reference, wide, options)
    with deterministic(ordered):
        found = with_gradients(getattr(ops, name), args, options)
    if not ordered and (name == "scatter" or (name == "index_put" and not args[3])):
        found[0], expected[0] = (x[0].cpu()[_uncontested(name, wide)] for x in (found, expected))
    for ours, theirs in zip(found, expected, strict=False):
        if dtype.is_floating_point and theirs.numel() and theirs.abs().max() > 2 / torch.finfo(dtype).eps:
            continue  # a sum that this dtype does not hold exactly
        theirs = theirs if dtype.is_floating_point else theirs.long()
        torch.testing.assert_close(ours.cpu(), theirs.to(dtype), rtol=0, atol=0, msg=lambda text: f"{seed}: {text}")


def _is_value(name, args, x):
    indices = {"embedding": args[:1], "index_put": args[1], "pad": (), "cat": (), "stack": ()}.get(name, args[2:3])
    return all(x is not each for each in indices)


def _uncontested(name, args):
    """The elements that at most one point stores to."""
    zeros, one = torch.zeros_like(args[0]), args[0].new_ones(())
    if name == "scatter":
        return zeros.scatter_add(*args[1:3], one.expand(args[2].shape)) < 2
    return torch.ops.aten.index_put(zeros, args[1], one, True) < 2
