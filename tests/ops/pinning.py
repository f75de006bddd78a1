"""Pins down what PyTorch's results leave open, so that they can be compared: random numbers, and the order of ties.

PyTorch's function still runs, and gives the errors, shapes, dtypes and gradients.
"""

import dataclasses
import functools

import torch

from ferrule.ops import random
from ferrule.settings import current

from . import philox


def is_random(entry):
    return entry.group == random.group.title


def _seeded(function):
    @functools.wraps(function)
    def run(*args, **kwargs):
        torch.manual_seed(1)
        return function(*args, **kwargs)

    return run


def seeded(entry):
    return dataclasses.replace(entry, function=_seeded(entry.function)) if is_random(entry) else entry


def _drawing(values, eager, *args, **kwargs):
    result = eager(*args, **kwargs)
    result.data.copy_(values(_seeded(philox.next_key)(result.device), result))
    return result


def _dropping(eager, input, p=0.5, training=True, inplace=False):
    if not training or p == 0:
        return eager(input, p, training, inplace)
    eager(input.detach(), p)
    result = philox.dropped(_seeded(philox.next_key)(input.device), input, p)
    return input.copy_(result) if inplace else result


def _stably(result, input, dim, descending):
    for ours, stable in zip(
        result, torch.sort(input.detach(), dim=dim, descending=descending, stable=True), strict=True
    ):
        ours.data.copy_(stable.narrow(dim, 0, ours.shape[dim]) if ours.ndim else stable)
    return result


def _sorting(eager, input, *args, **kwargs):
    options = {"dim": -1, "descending": False} | dict(zip(("dim", "descending"), args, strict=False)) | kwargs
    return _stably(eager(input, *args, **kwargs), input, options["dim"], options["descending"])


def _selecting(eager, input, k, dim=-1, largest=True, sorted=True, **outputs):
    result = eager(input, k, dim, largest, True, **outputs)
    is_pytorchs = not input.is_cuda and current().cpu_backend != "interpreter"
    return result if is_pytorchs else _stably(result, input, dim, largest)


_PINS = {
    "rand_like": functools.partial(_drawing, philox.uniform),
    "randn_like": functools.partial(_drawing, philox.normal),
    "dropout": _dropping,
    "sort": _sorting,
    "topk": _selecting,
}


def pinned(entry, eager):
    return functools.partial(_PINS[entry.name], eager) if entry.name in _PINS else eager
