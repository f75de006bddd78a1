"""A new shape of a known kind runs the passes that Python would plan, without Python."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ferrule
from ferrule import ops
from ferrule.codegen.cpu import execution, machine_code
from ferrule.op.plan_cache import PlanCache
from tests.launch.helpers import library_calls, python_calls
from tests.op.misses import record_every_miss
from tests.op.test_general_plans import CALLS, Theme
from tests.ops.selection import some

GENERATED = [*list(CALLS)[: list(CALLS).index("dropout")], "mean's backward"]


@pytest.fixture(autouse=True)
def every_miss_is_recorded(monkeypatch):
    record_every_miss(monkeypatch)


def passes_of(function, calls):
    """Nothing is compiled or run. A kernel's spec stands for its address."""

    def collect(report, kernel, walk, *operands):
        found.append((kernel[0], walk, [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in operands]))

    found = []
    with (
        ferrule.settings(verify=True),  # any change of settings drops the plans
        mock.patch.object(machine_code, "obtain", lambda kernel, _: SimpleNamespace(run=[kernel])),
        mock.patch.object(execution, "native", SimpleNamespace(run_tiles=collect)),
        mock.patch.object(PlanCache, "miss", autospec=True, side_effect=PlanCache.miss) as missing,
    ):
        for inputs in calls:
            try:
                function(*inputs)
            except ferrule.FerruleError as error:
                found.append(str(error))
    return found, missing.call_count


@pytest.mark.parametrize("name", some(GENERATED, 4, "cpu general plans"))
def test_any_sizes_and_strides(name):
    (function, draw), noise = CALLS[name], random.Random(name)
    calls = [draw(Theme(f"{name} {theme}", noise)) for theme in range(8) for _ in range(15)]
    with mock.patch.object(PlanCache, "generalize", return_value=False):
        expected, misses = passes_of(function, calls)
    found, fewer_misses = passes_of(function, calls)
    assert found == expected and fewer_misses < misses


@pytest.mark.parametrize(
    ("ours", "eager"),
    [(lambda x: ops.mul(x, x), lambda x: x * x), (lambda x: ops.sum(x.view(-1), 0), torch.sum)],
    ids=["one pass", "two passes and scratch"],
)
def test_a_new_shape_runs_no_more_python_than_a_known_one(ours, eager):
    def frames(x):
        with python_calls() as calls:
            found = ours(x)
        torch.testing.assert_close(found, eager(x.double()).float())
        return library_calls(calls)

    *_, last = (frames(x := torch.rand(rows, 1000)) for rows in range(140, 145))
    assert last == frames(x) and not any("codegen" in code.co_filename for code in last)
