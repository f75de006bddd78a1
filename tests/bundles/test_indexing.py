"""The indexing operators in a bundle: calls that are unlike the example get the right values too."""

import pytest
import torch

from ferrule import ops

from . import test_operators


def _index(new, count, size):
    return new.place(torch.arange(count) * 5 % size)


def looking_up(new):
    def function(weight, index):
        return ops.pad(ops.embedding(index, weight), (1, 2), value=3.0)

    sizes = [(9, 16, 6), (20, 32, 7), (3, 5, 1), (4, 1, 9)]
    return function, [(new(rows, width), _index(new, count, rows)) for rows, width, count in sizes]


def adding(new):
    def function(x, index, source):
        return ops.cat([ops.index_add(x, 0, index, source), source])

    sizes = [(9, 16, 6), (20, 32, 7), (3, 5, 1), (4, 3, 0)]
    return function, [(new(rows, width), _index(new, count, rows), new(count, width)) for rows, width, count in sizes]


@pytest.mark.parametrize("case", [looking_up, adding])
def test_any_sizes(case, standin, bundled, monkeypatch):
    test_operators.test_every_layout_and_size_gets_the_right_values(case, standin, bundled, monkeypatch)
