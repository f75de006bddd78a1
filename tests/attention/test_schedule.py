"""The KV range of each work item. The interpreter is too slow to meet every edge of a large tile."""

import random
import struct

import pytest
import torch

from ferrule.attention.schedule import Machine, make_schedule
from ferrule.attention.work_items import WorkItem

from . import reference
from .cases import Batch, Case


@pytest.mark.parametrize("mask", ["none", "causal", "items"])
def test_each_visible_key_is_taken_once_and_no_hidden_one_goes_unmasked(mask):
    for seed in range(25):
        pick = random.Random(seed).choice
        queries, keys, group, rows = pick([3, 30]), pick([20, 33]), pick([1, 3]), pick([2, 8])
        case = Case("ragged", ((queries, keys),), (group, 1), (2, 2), mask=mask, window=pick([-1, 0, 12]), seed=seed)
        batch = Batch(case)
        plan = batch.plan(batch.wrapper(workspace=0))._plan
        schedule = make_schedule(plan.problem, plan.batch, Machine(rows, 1, False), rows, pick([5, 64]), 0)

        # With equal scores and a column of values for each key, the output shows which are visible.
        blank, options = torch.zeros(max(queries, keys), 1, 1), {"items": batch.items and batch.items[0]}
        weights, _ = reference.attention(
            blank[:queries],
            blank[:keys],
            torch.eye(keys)[:, None],
            1,
            causal=mask == "causal",
            window=case.window,
            **options,
        )
        seen = (weights[:, 0] > 0).repeat_interleave(group, 0).numpy()
        taken = 0 * seen
        for work in map(WorkItem._make, struct.iter_unpack("16i", schedule.records)):
            tile = slice(work.first_row, work.first_row + rows)
            for step in range(work.kv_start, work.kv_end):
                key = step if step < work.prefix else step + work.gap
                taken[tile, key] += 1
                assert seen[tile, key].all() or not work.unmasked_start <= step < work.unmasked_end
        assert (taken[seen] == 1).all()
