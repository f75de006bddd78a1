"""Compiled writes land where eager's do, whatever the view's offset."""

import contextlib

import pytest
import torch

import ferrule
from ferrule import attention, ops

from .cases import ints

NEW, POSITIONS = torch.randn(2, 1, 16), ints(2, 3)
PLACES, PAGES = (ints(0, 1), POSITIONS), (ints(0, 1), ints(0, 1, 2), ints(3, 4))


def step(stack):
    attention.append_paged_kv_cache(NEW, -NEW, *PLACES, stack[1], *PAGES)
    attention.apply_rope_pos_ids_inplace(stack[0, :2, 0, 1:2, 0], stack[0, :2, 0, 2:3, 0], POSITIONS)
    ops.add_(stack[0, -1], 1.0)
    ferrule.matmul(NEW[:, 0], NEW[:, 0].T, out=stack[1, -1, 1, 1:3, 0, 4:6])


@pytest.mark.parametrize(
    ("backend", "dynamic", "mode"),
    [("inductor", True, torch.inference_mode), ("aot_eager", False, contextlib.nullcontext)],
)
def test_views_of_an_input_that_has_an_offset_of_its_own(backend, dynamic, mode):
    torch.compiler.reset()
    compiled = torch.compile(step, backend=backend, dynamic=dynamic, fullgraph=True)
    for pages in (3, 5):
        found = (expected := torch.randn(3, 2, pages, 2, 4, 1, 16)).clone()
        with mode():
            step(expected[1])
            compiled(found[1])
        assert found.equal(expected)
