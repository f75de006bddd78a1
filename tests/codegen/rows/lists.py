"""The comparison of `reduction.foreach` with eager PyTorch that the CPU and GPU tests share."""

import random

import torch

from ..layouts import random_shape, random_tensor
from .operators import close, dot, moments, peak, total


def check_lists(tensors):
    """They hold floats."""
    for found, x in zip(total.foreach(tensors), tensors, strict=True):
        assert (found.shape, found.device) == ((), x.device)
        close(found, x.double().sum(), x.dtype)
    for found, x in zip(dot.foreach(tensors, tensors, dtype=torch.float64), tensors, strict=True):
        close(found, x.double().square().sum(), torch.float64)

    tensors = [x for x in tensors if x.numel()]
    for value, index, x in zip(*peak.foreach(tensors), tensors, strict=True):
        assert (value.item(), index.item()) == tuple(each.item() for each in x.flatten().max(0))
    corrections = [-(index % 3) for index in range(len(tensors))]
    for spread, centre, x, correction in zip(*moments.foreach(tensors, corrections), tensors, corrections, strict=True):
        close(spread, x.double().var(correction=correction), x.dtype)
        close(centre, x.double().mean(), x.dtype)


def check_random_lists(seed, device, dtypes, most_elements, most_items):
    chance = random.Random(seed)

    def item():
        shape = [chance.randint(0, most_elements)] if chance.random() < 0.4 else random_shape(chance, most_elements)
        return random_tensor(chance, shape, chance.choice(dtypes), device)

    check_lists([item() for _ in range(chance.randint(1, most_items))])
