"""Which caches Hopper's kernel reads by TMA, and how their descriptors reach the driver."""

import pytest
import torch

from ferrule.attention.hopper import tensor_maps
from ferrule.attention.problem import Problem
from ferrule.launch import arguments, launcher
from tests.targets import pretending

from .block_tables import Tabled
from .cases import BRAIN, Batch, Case

PREFILL = Case("paged", ((70, 200),), (4, 2), (128, 128), 64, mask="causal", dtype=BRAIN)


def launch_of(case):
    batch = Batch(case)
    with pretending("sm_90") as launches:
        batch.run(batch.plan(batch.wrapper(backend="hopper")))
    return launches[0]


@pytest.mark.parametrize("form", ["tuple", "joined"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_map_has_every_head_where_the_kernel_looks_and_ends_with_the_cache(layout, form):
    case = PREFILL.but(layout=layout, form=form, page=192)
    given, pools = launch_of(case).arguments, Batch(case).pools
    for name, pool in zip("kv", pools, strict=True):
        described = given[f"{name}_map"]
        matrix = described.base.as_strided(described.shape, described.strides)
        page, slot, head = (given[f"{name}_{axis}"] * given["UNIT"] for axis in ("page", "slot", "head"))
        for each in range(2):
            row, column = divmod(each * head + (name == "v") * given["v_start"] * given["UNIT"], slot)
            rows = row + torch.arange(len(pool))[:, None] * (page // slot) + torch.arange(192)
            torch.testing.assert_close(matrix[rows, column : column + 128], pool[:, :, each], equal_nan=True)
        assert rows.max() == len(matrix) - 1


@pytest.mark.parametrize(
    "changes", [{"page": 32}, {"page": 96}, {"window": 9}, {"dims": (192, 128)}, {"kind": "ragged"}], ids=str
)
def test_other_plans_gather(changes):
    assert "k_map" not in launch_of(PREFILL.but(**changes)).arguments


@pytest.mark.parametrize(
    ("pages", "strides"),
    [
        (9, (64 * 256 + 8, 256, 128, 0)),  # a page starts inside a row
        (9, (64 * 256, 256, 192, 0)),  # a head runs past its row
        (9, (256, 0, 128, 0)),
        (0, (0, 256, 128, 0)),
        (2**25, (64 * 256, 256, 128, 0)),
        (2, (2**37, 2**31, 128, 0)),
    ],
)
def test_a_cache_that_is_no_such_matrix(pages, strides):
    problem = Problem(4, 2, 128, 128, 64, BRAIN, BRAIN, BRAIN, 1.0)
    assert tensor_maps._matrix(problem, 9, (64 * 256, 256, 128, 0)) == (9 * 64, 256)
    assert tensor_maps._matrix(problem, pages, strides) is None


def test_one_binary_serves_every_size_of_cache_natively(standin, monkeypatch):
    def run(pages):
        batch = Tabled(PREFILL, pages=pages)
        with pretending("sm_90") as launches:
            batch.attend(backend="hopper")
        [launch] = [each for each in launches if "k_map" in each.kwargs]
        return launch

    def on_gpu(value):
        return arguments.with_tensors(value, standin.to_gpu)

    def send(launch):
        launch.kernel[(1,)](*map(on_gpu, launch.args), **{name: on_gpu(x) for name, x in launch.kwargs.items()})

    first, second = run(9), run(32)
    send(first), send(first)
    monkeypatch.setattr(launcher.Launcher, "resolve", None)
    send(second)
    assert len({each.binary for each in standin.take()}) == 1
