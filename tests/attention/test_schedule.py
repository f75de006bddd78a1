"""The work items of a plan. The interpreter is too slow to meet every edge of a large tile."""

import itertools
import math
import random
import struct

import numpy as np
import pytest
import torch

from ferrule.attention.batch import ragged
from ferrule.attention.problem import Problem
from ferrule.attention.schedule import GRAIN, MERGE_KEYS, SHARES, START_KEYS, Machine, make_schedule, shortest_split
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


def ceil_to_grain(keys):
    return math.ceil(keys / GRAIN) * GRAIN


def even_splits(keys, limit):
    parts = math.ceil(keys / limit)
    return [ceil_to_grain(keys / parts)] * parts


def balanced_limit(lengths, machine, room):
    def splits(limit):
        return [even_splits(keys, limit) for keys in lengths]

    def limit_for(share):
        limit = ceil_to_grain(max(shortest_split(machine.rows), sum(lengths) / machine.width * share))
        while sum(len(sizes) for sizes in splits(limit) if sizes[1:]) > room:
            limit *= 2
        return min(limit, max(lengths))

    def duration(limit):
        times = [size + 3 * machine.rows * (len(sizes) > 1) for sizes in splits(limit) for size in sizes]
        waves = sorted(times, reverse=True)[:: machine.width]
        return sum(waves) + START_KEYS * len(waves) + MERGE_KEYS * (len(times) > len(lengths))

    return min(map(limit_for, SHARES[::-1]), key=duration) if machine.in_waves else limit_for(1)


def plain_schedule(queries, keys, group, machine, split, room):
    """The work items and merges of one KV head without a mask."""
    tiles = [(at, row) for at, count in enumerate(queries) for row in range(0, count * group, machine.rows)]
    limit = split or balanced_limit([max(keys[at], 1) for at, _ in tiles], machine, room)
    items, merges, slots = [], [], itertools.count()
    for at, row in tiles:
        sizes = even_splits(max(keys[at], 1), limit)
        for part, size in enumerate([split] * len(sizes) if split else sizes):
            slot, end = next(slots) if sizes[1:] else -1, min((part + 1) * size, keys[at])
            request = sum(queries[:at]), queries[at], keys[at], sum(keys[:at])
            items.append(WorkItem(*request, row, slot, part * size, end, 0, end, 0, 0, 0, at, part))
            if slot >= 0 and part == 0:
                merges.append((*request[:2], row, slot, len(sizes)))
    return sorted(items, key=lambda work: work.kv_start - work.kv_end), merges


@pytest.mark.parametrize("in_waves", [False, True])
def test_the_schedule_is_that_of_a_plain_reference(in_waves):
    for seed in range(200):
        rng = random.Random(seed)
        pick, requests = rng.choice, rng.choice([1, 3, 20])
        queries = [1 + rng.randrange(40), *(pick([0, 1, 1, 9]) for _ in range(requests - 1))]
        keys = [1 + rng.randrange(pick([70, 3000, 16000])) for _ in queries]
        group, machine = pick([1, 3, 8]), Machine(pick([16, 128]), pick([2, 9, 132]), in_waves)
        split, room = pick([None, None, 1000]), pick([0, 7, math.inf])
        problem = Problem(group, 1, 8, 8, 0, *[torch.half] * 3, 1.0)
        batch = ragged(np.cumsum([0, *queries]), np.cumsum([0, *keys]))
        found = make_schedule(problem, batch, machine, machine.rows, split, room)

        items, merges = plain_schedule(queries, keys, group, machine, split, room)
        assert list(struct.iter_unpack("16i", found.records)) == items
        assert list(struct.iter_unpack("5i12x", found.merge_records)) == merges
        slots, parts = sum(work.slot >= 0 for work in items), max(work.part for work in items) + 1
        assert found[2:] == (len(items), len(merges), slots, parts, items[0].kv_end - items[0].kv_start)
