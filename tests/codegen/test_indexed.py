"""The generator of indexed kernels, with elementwise work between its loads and its store."""

import pytest
import torch
import triton

import ferrule
from ferrule.codegen.indexed.accesses import Access, Lookup, direct
from ferrule.codegen.indexed.planner import Transfer
from ferrule.codegen.indexed.scattering import add_scatter
from ferrule.codegen.operands import Number, Strided
from ferrule.launch.plans import LaunchPlan
from ferrule.op.layout import View


@triton.jit
def weighted(row, weight, shift):
    return row * weight + shift


@pytest.mark.parametrize("mode", ["tune", "deterministic"])
def test_a_gather_through_two_indices_and_a_scatter_in_one_transfer(mode):
    """out[targets] += table[pages[slots]] * weights + 0.5"""
    table, weights, out = torch.arange(48.0).view(6, 8), torch.arange(5.0)[:, None], torch.zeros(3, 8)
    pages, slots, targets = (
        torch.tensor([5, 2, 0]),
        torch.tensor([[2], [0], [1], [1], [0]]),
        torch.tensor([[0, 2, 2, 0, 2]]).T,
    )
    tensors, plan = (table, weights, out, pages, slots, targets), LaunchPlan(7)

    def access(at, index=None):
        x = tensors[at]
        found = direct(plan.operands[at], Strided(View(tuple(x.shape), x.stride()), x.dtype, x.device, False), 2)
        lookups = (Lookup(index, len(x), x.stride(0), "assert"),)
        return found if index is None else found._replace(strides=(0, x.ndim - 1), lookups=lookups)

    loads = access(0, access(3, access(4))), access(1), Access(plan.operands[6], Number(torch.float64))
    with ferrule.settings(mode=mode):
        add_scatter(plan, Transfer((5, 8), loads, access(2, access(5)), weighted), torch.sort, adds=True)
        plan.assemble()(*tensors, 0.5)
    assert torch.equal(out, torch.zeros(3, 8).index_add(0, targets[:, 0], table[pages[slots[:, 0]]] * weights + 0.5))
