"""Random operands, and the comparison with eager PyTorch that the CPU and GPU tests share."""

import math
import random

import torch

from . import operators

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIZES = [1, 1, 2, 3, 5, 8, 16, 17, 24, 64, 70]


def random_shape(chance: random.Random, most_elements: int, sizes=SIZES) -> list[int]:
    shape = [chance.choice(sizes) for _ in range(chance.choice([0, 1, 2, 2, 3, 3, 4, 4, 5, 7]))]
    while math.prod(shape) > most_elements:
        shape[chance.randrange(len(shape))] = chance.choice([1, 2, 3])
    if shape and chance.random() < 0.04:
        shape[chance.randrange(len(shape))] = 0
    return shape


def broadcastable(chance: random.Random, shape: list[int]) -> list[int]:
    if chance.random() < 0.5:
        return shape
    return [1 if chance.random() < 0.3 else size for size in shape[chance.randint(0, len(shape)) :]]


def random_tensor(chance: random.Random, shape, dtype, device="cpu", *, writable=False) -> torch.Tensor:
    """Permuted, padded, stepped, offset or expanded, with small values that every dtype holds exactly."""
    order = list(reversed(range(len(shape))))
    if chance.random() < 0.5:
        chance.shuffle(order)
    gaps, strides, step = chance.random() < 0.35, [0] * len(shape), 1
    for axis in order:
        if gaps and not writable and chance.random() < 0.15:
            continue
        step *= 2 if gaps and chance.random() < 0.2 else 1
        strides[axis] = step
        step *= max(shape[axis], 1) + (chance.choice([0, 0, 1, 8]) if gaps else 0)
    offset = chance.choice([0, 0, 0, 1, 8])
    values = torch.randint(-9, 10, (offset + step,), generator=torch.Generator().manual_seed(chance.getrandbits(32)))
    return (values / 4 if dtype.is_floating_point else values).to(dtype).to(device).as_strided(shape, strides, offset)


def assert_same(got: torch.Tensor, expected: torch.Tensor, context=None) -> None:
    assert (got.dtype, got.shape, got.device) == (expected.dtype, expected.shape, expected.device), context
    torch.testing.assert_close(got, expected, equal_nan=True, msg=lambda text: f"{text}\n{context}")


def compare_with_eager(seed: int, device: str, most_elements: int, sizes=SIZES) -> None:
    """Values, dtype and strides of one random call, and of its repetition from the cached plan."""
    chance = random.Random(seed)
    operator, eager = chance.choice(operators.BINARY)
    shape, same = random_shape(chance, most_elements, sizes), chance.choice(DTYPES)
    dtypes = [same if chance.random() < 0.6 else chance.choice(DTYPES) for _ in range(2)]
    a, b = (random_tensor(chance, broadcastable(chance, shape), dtype, device) for dtype in dtypes)
    if chance.random() < 0.15:
        b = chance.choice([True, 3, -2, 0.75])
    context = [operator, *((x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x for x in (a, b))]
    expected = eager(a, b)
    # On the CPU, eager converts its inputs to copies first, and those decide the strides. On a GPU it does not.
    same_type = [x.new_empty(x.untyped_storage().nbytes(), dtype=torch.float32) for x in (a, b) if torch.is_tensor(x)]
    twins = [flat.as_strided(x.shape, x.stride()) for flat, x in zip(same_type, (a, b), strict=False)]
    strides = torch.mul(*[*twins, 1.0][:2]).stride()
    for _ in range(2):
        got = operator(a, b)
        assert_same(got, expected, context)
        assert got.stride() == strides, context

    out = random_tensor(chance, expected.shape, chance.choice([expected.dtype, torch.float64]), device, writable=True)
    whole = torch.empty(0, dtype=out.dtype, device=device).set_(out.untyped_storage())
    wanted = whole.clone()
    wanted.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(got)
    assert operator(a, b, out=out) is out
    assert_same(whole, wanted, [*context, out.stride()])
