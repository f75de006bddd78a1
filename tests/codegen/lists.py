"""Random lists of operands, and the comparison with eager PyTorch that the CPU and GPU tests share."""

import random

import torch

from . import operators
from .layouts import DTYPES, assert_same, broadcastable, random_shape, random_tensor


def _dense(chance: random.Random, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With the strides that a gradient of `like` would have, and sometimes at an odd address."""
    flat = random_tensor(chance, [like.numel()], dtype, like.device, writable=True)
    flat = flat if flat.is_contiguous() else flat.contiguous()
    return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())


def random_lists(chance: random.Random, device: str, most_elements: int, most_items: int, dtypes: list):
    """A list of tensors, and any kind of second input."""
    shapes = [random_shape(chance, most_elements) for _ in range(chance.randint(1, most_items))]
    first = [random_tensor(chance, shape, chance.choice(dtypes), device, writable=True) for shape in shapes]
    first = [x if chance.random() < 0.2 else _dense(chance, x, x.dtype) for x in first]

    def partner(x):
        if chance.random() < 0.2:
            return random_tensor(chance, broadcastable(chance, list(x.shape)), x.dtype, device)
        return _dense(chance, x, x.dtype)

    kinds = [
        lambda: [partner(x) for x in first],
        lambda: [partner(x) for x in first],
        lambda: [chance.choice([3, -2, 0.75, 1.5]) for _ in first],
        lambda: chance.choice([True, 3, 0.75]),
        lambda: random_tensor(chance, [], dtypes[0], chance.choice(["cpu", device])),
        lambda: [random_tensor(chance, [], dtypes[0], chance.choice(["cpu", device])) for _ in first],
    ]
    return first, chance.choice(kinds)()


def compare_with_eager(seed: int, device: str, most_elements: int, most_items: int, dtypes=DTYPES) -> None:
    """Values, dtypes and strides of one random call, planned and then repeated, and of the same call in place."""
    chance = random.Random(seed)
    operator, eager = chance.choice(operators.BINARY)
    first, second = random_lists(chance, device, most_elements, most_items, chance.choices(dtypes, k=2))
    pairs = list(zip(first, second if isinstance(second, list) else [second] * len(first), strict=True))
    expected = [eager(a, b) for a, b in pairs]
    for _ in range(2):
        results = operator.foreach(first, second)
        for got, wanted in zip(results, expected, strict=True):
            assert_same(got, wanted, seed)
    for got, (a, b) in zip(results, pairs, strict=True):
        twins = [_on_meta(x) for x in (a, b)]
        assert got.stride() == operator(*twins).stride(), seed

    outputs = [a if a.dtype == x.dtype else _dense(chance, x, x.dtype) for a, x in zip(first, expected, strict=True)]
    memories = [torch.empty(0, dtype=out.dtype, device=device).set_(out.untyped_storage()) for out in outputs]
    wanted = [memory.clone() for memory in memories]
    for memory, out, x in zip(wanted, outputs, results, strict=True):
        memory.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(x)
    versions = [out._version for out in outputs]
    assert all(got is out for got, out in zip(operator.foreach(first, second, out=outputs), outputs, strict=True))
    assert [out._version - 1 for out in outputs] == versions
    for memory, x in zip(memories, wanted, strict=True):
        assert_same(memory, x, seed)


def _on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x
