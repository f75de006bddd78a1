"""Independent generated kernels that share a launch."""

import pytest
import torch
import triton

import ferrule
from tests.targets import collecting

from . import combos


def test_each_member_gives_what_it_would_alone():
    combos.check("cpu")


@pytest.mark.versions
def test_it_compiles_and_its_members_keep_their_vectors():
    with collecting("sm_90") as launches:
        plan, operands, _ = combos.combined(combos.calls_on("cpu"))
        plan.assemble()(*operands)
    ptx = launches[-1].compile("sm_90").asm["ptx"]
    assert "ld.global.v4" in ptx and ptx.count("griddepcontrol.wait") == 1


def test_a_kernel_that_strides_by_its_grid_stays_alone():
    @ferrule.pointwise(config={"max_grid_size": 1})
    @triton.jit
    def doubled(x):
        return 2 * x

    x = torch.ones(5000)
    plan, operands, results = combos.combined([(doubled, (x,)), (ferrule.ops.neg, (x,))])
    plan.assemble()(*operands)
    assert [each.unique().tolist() for [each] in results] == [[2], [-1]]
