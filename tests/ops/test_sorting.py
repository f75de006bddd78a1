"""`sort` and `topk`. With small tiles, short rows take every path that long ones do."""

import random
import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ferrule
from ferrule import FerruleError, ops
from ferrule.errors import UnsupportedError
from ferrule.ops.sorting import planner
from tests.launch.helpers import library_calls, python_calls
from tests.targets import TARGETS, collecting, fits

from . import orders, samples
from .selection import WHOLE, some

# One for each form of a record.
KINDS = [torch.bfloat16, torch.bool, torch.float32, torch.int64]


@pytest.fixture
def small_tiles(monkeypatch):
    sizes = {"TILE": 32, "UNGROUPED": 16, "_LARGEST_GROUP": 8, "_GROUPING_BLOCK": 128, "_MERGING_BLOCK": 128}
    for name, size in sizes.items():
        monkeypatch.setattr(planner, name, size)
    with ferrule.settings(verify=True):  # any change of settings drops the plans that are kept
        yield


@pytest.mark.parametrize("dtype", samples.DTYPES if WHOLE else KINDS, ids=str)
def test_any_length_and_k(dtype, small_tiles):
    rng = random.Random(str(dtype))
    for seed in range(60 if WHOLE else 4):
        length = rng.choice([rng.randint(1, 40), rng.randint(41, 300), rng.choice([32, 33, 64, 65, 128])])
        k = [None, rng.randint(1, length), rng.randint(1, length // 16 + 1), rng.randint(1, length // 16 + 1)][seed % 4]
        orders.check(orders.awkward((1 + (length < 130), length), dtype, seed), k, descending=rng.random() < 0.5)


@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.parametrize("k", [None, 20])
def test_merges_of_several_passes(ways, k, small_tiles, monkeypatch):
    """Of the six runs, the last is short. Four at a time, the second merge lacks two."""
    monkeypatch.setattr(planner, "_WIDE_MERGE", ways)
    orders.check(orders.awkward((1, 85), torch.float32), k)


@pytest.mark.parametrize(("k", "descending"), some([(k, d) for k in (1, 5, 12) for d in (False, True)], 2, "adverse"))
def test_the_best_elements_in_one_group(k, descending, small_tiles):
    orders.check(orders.adverse_rows(203, torch.float32), k, descending=descending)


def test_any_dim_and_strides(small_tiles):
    calls = [(x, dim) for x in orders.strided_views(orders.awkward((2, 3, 70), torch.float32)) for dim in (0, 1, -1)]
    for x, dim in some(calls, 3, "strides"):
        orders.check(x, min(2, x.shape[dim]), dim)
        orders.check(x, None, dim)
        assert ops.sort(x, dim).indices.stride() == torch.sort(x, dim).indices.stride() or 1 in x.shape


@pytest.mark.parametrize(("length", "k"), [(262_144, 50), (65_537, 3), *[(262_145, None)] * WHOLE])
def test_a_vocabulary(length, k):
    """The last position does not fit in 16 bits, beside a key that does."""
    x = torch.randn(length, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[-1] = 9
    orders.check(x, k)


@pytest.mark.parametrize("backend", ["interpreter", "auto"])
def test_outputs(backend):
    x = orders.awkward((3, 9), torch.int16)
    expected = torch.sort(x, stable=True)
    with ferrule.settings(cpu_backend=backend):
        out = torch.empty(9, 3, dtype=x.dtype).T, torch.zeros(3, 18, dtype=torch.int64)[:, ::2]
        found = ops.sort(x, out=out)
        assert found.values is out[0] and found.indices is out[1] and [each._version for each in out] == [1, 1]
        assert_close(found, expected)
        assert_close(ops.topk(x, 2, largest=False, out=(x.new_empty(0), out[1][:, :2])).values, expected.values[:, :2])
        assert_close(ops.sort(x, out=(x, out[1])), expected)
        assert ops.topk(x > 0, np.int64(1)).values.tolist() == (x > 0).any(1, True).tolist()
        assert [each._version for each in ops.sort(x)] == [0, 0]


_X = torch.ones(2, 4)
_INDICES = torch.ones(2, 4, dtype=torch.int64)
REFUSALS = {
    "k is 5, which is out of range for a dimension of 4": lambda: ops.topk(_X, 5),
    "k is -1": lambda: ops.topk(_X, -1),
    "k must be a whole number, not 1.0": lambda: ops.topk(_X, 1) and ops.topk(_X, 1.0),
    "k must be a whole number, not None": lambda: ops.topk(_X, None),
    "descending must be True or False, not 1": lambda: ops.sort(_X, 0, True) and ops.sort(_X, 0, 1),
    "dim must be a whole number, not tensor": lambda: ops.sort(_X, torch.tensor(0)),
    "Dimension out of range": lambda: ops.sort(_X, 2),
    "'input' must be a tensor, not list": lambda: ops.sort([1]),
    "not implemented for torch.float8_e5m2": lambda: ops.sort(_X.to(torch.float8_e5m2)),
    "'input' is lazily negated": lambda: ops.sort(_X.cfloat().conj().imag),
    "out must be a pair": lambda: ops.sort(_X, out=_X),
    "'indices' must be torch.int64 on cpu, not torch.float32": lambda: ops.sort(_X, out=(_X + 1, _X + 1)),
    "'values' .*'input'": lambda: ops.topk(_X, 2, out=(_X[:, :2], _INDICES[:, :2])),
    "'input' requires grad": lambda: ops.sort(_X.clone().requires_grad_(), out=(_X + 1, _INDICES)),
    "Rows have at most 536,870,912 elements": lambda: ops.topk(torch.ones(1).expand(2**29 + 1), 1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(UnsupportedError if "at most" in message else FerruleError, match=message):
        REFUSALS[message]()
    assert _X.all() and _INDICES.all()


def test_second_derivatives():
    x = torch.randn(2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with ferrule.settings(cpu_backend="auto"):
        assert torch.autograd.gradgradcheck(lambda x: ops.topk(x, 2, 1).values * ops.sort(x, 0).values[:, :2], [x])


def test_one_graph_serves_any_sizes_and_k():
    def function(library, x):
        return library.topk(x, x.shape[1] // 2).values.sum(1) * library.sort(x, 0).values[:, 0]

    torch.compiler.reset()
    compiled = torch.compile(lambda x: function(ops, x), backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in [((3, 8), "default"), ((5, 11), "fail_on_recompile")]:
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        with torch.compiler.set_stance(stance):
            found, expected = compiled(x), function(torch, x)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))


def test_routing():
    x = orders.awkward((3, 9), torch.int32)
    expected = x.argsort(dim=1, descending=True, stable=True), x.topk(2).values
    with ferrule.enable("sorting", device="cpu") as routed:
        assert_close((x.argsort(1, True), x.topk(2).values), expected)
    assert {name: each.routed for name, each in routed.summary().items()} == {"sort": 1, "topk": 1}


def _launches(target, shape, dtype, k):
    with collecting(target) as launches:
        x = torch.empty(shape, dtype=dtype)
        ops.sort(x) if k is None else ops.topk(x, k)
    return launches


@pytest.mark.parametrize(("shape", "k"), [((256, 151_936), 50), ((1, 128_256), 50), ((1, 262_144), 1000)])
def test_a_small_k_sorts_a_small_part_of_the_row(shape, k):
    launches = [each.arguments for each in _launches("sm_90", shape, torch.bfloat16, k)]
    assert 0 < sum(each.get("slots", 0) for each in launches) <= 2 * (shape[1] * k) ** 0.5


@pytest.mark.versions
@pytest.mark.parametrize("target", some(TARGETS, 1, "sorting"))
@pytest.mark.parametrize("dtype", KINDS if WHOLE else KINDS[-1:], ids=str)
def test_every_kernel_compiles_and_fits(target, dtype, request):
    """Whole tiles take seconds to compile."""
    if not WHOLE:
        request.getfixturevalue("small_tiles")
    for launch in _launches(target, (2, 20_000 if WHOLE else 320), dtype, 1200 if WHOLE else 20):
        assert fits(binary := launch.compile(target), target) and ".local" not in binary.asm["ptx"]


@pytest.mark.versions
def test_a_long_row_is_read_in_vectors():
    ptx = _launches("sm_90", (4, 128_256), torch.bfloat16, 50)[0].compile("sm_90").asm["ptx"]
    assert set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.v4.b32"}


@pytest.mark.versions
def test_a_router_is_one_launch_and_new_sizes_are_not_planned_in_python(gpu):
    for tokens in (4096, 100, 77):
        x = gpu.tensor(tokens, 128)
        with python_calls() as calls:
            ops.topk(x, 8)
    assert len(library_calls(calls)) <= 3
    launches = gpu.take()
    assert [each.grid[0] for each in launches] == [4096, 100, 77] and len({each.binary for each in launches}) == 1
