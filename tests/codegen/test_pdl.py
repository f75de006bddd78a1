"""A generated kernel that starts early touches no memory before it has waited. tests/gpu/test_pdl.py runs the races."""

import re

import numpy as np
import pytest
import torch

from ferrule import ops
from ferrule.codegen.lists import address_table
from tests.families import empty
from tests.targets import collecting

CALLS = {
    "elementwise": lambda: ops.add(empty(64, 64), empty(64, 64).T),
    "whole rows": lambda: ops.rms_norm(empty(8, 256), [256], empty(256)),
    "split rows": lambda: ops.sum(empty(1 << 20), 0),
    "chained scan": lambda: ops.cumsum(empty(1 << 20), 0),
    "indexed": lambda: ops.index_select(empty(64, 64), 0, torch.arange(8)),
    "cat": lambda: ops.cat([empty(64), empty(8)]),
    "pad": lambda: ops.pad(empty(64, 20_001), (1, 1)),
    "foreach": lambda: ops._foreach_neg([empty(64), empty(9)]),
    "foreach reduction": lambda: ops._foreach_norm([empty(64), empty(9)]),
    "foreach table": lambda: address_table._carry(np.arange(3), torch.device("cpu")),
}


def launches_of(name, target):
    with collecting(target) as launches:
        CALLS[name]()
    assert launches
    return launches


@pytest.mark.parametrize("name", CALLS)
def test_the_wait_comes_before_every_access(name):
    for launch in launches_of(name, "sm_90"):
        binary = launch.compile("sm_90")
        assert binary.metadata.launch_pdl
        steps = re.findall(r"griddepcontrol\.\w+|\b(?:ld|st|atom|red)\.\S*global", binary.asm["ptx"])
        assert steps[0] == "griddepcontrol.wait" and len(steps) > 1
        # Only a split's first kernel knows its successor.
        assert ("griddepcontrol.launch_dependents" in steps) is (binary.name in ("sum_split", "vector_norm_foreach"))


@pytest.mark.parametrize("name", CALLS)
def test_older_gpus_launch_plainly(name):
    assert not any("PDL" in each.kwargs or "launch_pdl" in each.kwargs for each in launches_of(name, "sm_89"))
