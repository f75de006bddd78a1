"""Independent generated kernels that share a launch."""

import pytest
import torch
import triton

import ferrule
from ferrule.codegen import combo
from tests.fusion.scenarios import as_on_a_gpu
from tests.targets import collecting

from . import combos


def names(launches):
    return [each.kernel.fn.__name__ for each in launches]


def test_each_member_gives_what_it_would_alone():
    combos.check("cpu")


@pytest.mark.versions
def test_it_compiles_and_its_members_keep_their_vectors():
    with collecting("sm_90") as launches:
        combos.together(combos.calls_on("cpu"))
    assert names(launches) == ["running_total_row", "combo"]
    ptx = launches[-1].compile("sm_90").asm["ptx"]
    assert "ld.global.v4" in ptx and ptx.count("griddepcontrol.wait") == 1


@pytest.mark.versions
def test_members_from_one_template_each_keep_their_own_code():
    with as_on_a_gpu(), collecting("sm_90") as launches, torch.no_grad():
        ferrule.fuse(combos.unrelated)(*combos.inputs_on("cpu"))
    [launch] = launches
    code = launch.compile("sm_90").asm["ttir"]
    assert all(each in code for each in ("__nv_sinf", "__nv_cosf", "arith.addf"))


def test_a_kernel_that_strides_by_its_grid_stays_alone():
    @ferrule.pointwise(config={"max_grid_size": 1})
    @triton.jit
    def doubled(x):
        return 2 * x

    x = torch.ones(5000)
    results = combos.together([(doubled, (x,)), (ferrule.ops.neg, (x,))])
    assert [each.unique().tolist() for [each] in results] == [[2], [-1]]


def test_a_fused_functions_independent_kernels_share_a_launch_if_they_are_small(monkeypatch):
    def launched():
        with as_on_a_gpu(), collecting("sm_90") as launches, torch.no_grad():
            ferrule.fuse(combos.unrelated)(*combos.inputs_on("cpu"))
        return names(launches)

    with as_on_a_gpu():
        combos.check_fused("cpu")
    assert launched() == ["combo"]
    monkeypatch.setattr(combo, "MOST_PROGRAMS", 0)
    assert len(launched()) == 3


def test_a_kernel_is_not_held_back_past_a_write_to_its_input():
    def reads_then_writes(x, y):
        total, doubled = x.sum(0), y * 2
        x.add_(1)
        return total, doubled

    x = torch.ones(3, 4)
    assert ferrule.fuse(reads_then_writes)(x, torch.ones(5))[0].tolist() == [3] * 4 and x.unique().tolist() == [2]


def test_group_norms_backward_takes_its_small_sums_in_one_launch():
    x, weight = torch.ones(2, 8, 5, requires_grad=True), torch.ones(8, requires_grad=True)
    y = ferrule.ops.group_norm(x, 2, weight)
    with collecting("sm_90") as launches:
        y.backward(x.detach())
    assert len(launches) == 3 and names(launches)[1] == "combo"
