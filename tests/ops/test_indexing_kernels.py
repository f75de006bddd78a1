"""What the compiler makes of the indexing kernels, and what reaches the driver."""

import re

import pytest
import torch

import ferrule
from ferrule import ops
from ferrule.ops.row_sums import sum_partials
from ferrule.ops.scatter_gather import add_rows
from tests.launch.helpers import library_calls, python_calls
from tests.op.test_general_plans import compare
from tests.targets import TARGETS, collecting, fits

from .indexing import CALLS, Draw, deterministic, with_gradients
from .selection import some


def new(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def index(*shape):
    return torch.zeros(shape, dtype=torch.int64)


# In each, the last launch moves rows of 24 elements: whole vectors, but no multiple of 16.
ROWS = {
    "embedding": lambda: ops.embedding(index(3, 5), new(9, 24)),
    "gather": lambda: ops.gather(new(3, 9, 24), 1, index(3, 5, 1).expand(3, 5, 24)),
    "index_add_": lambda: ops.index_add_(new(9, 24), 0, index(5), new(5, 24), alpha=2),
    "index_put_": lambda: ops.index_put_(new(9, 4, 3, 8), (index(5), index(5)), new(5, 3, 8)),
    "ordered sums": lambda: ops.index_put_(new(9, 24), (index(50),), new(50, 24), True),
    "pad": lambda: ops.pad(new(5, 24), (8, 16, 1, 0)),
}


def _accesses(launch):
    """The kinds of its global loads, stores and atomics, other than the loads of indices and keys."""
    ptx = launch.compile("sm_90").asm["ptx"]
    return set(re.findall(r"\b(?:ld|st|atom|red)\.global\S*", ptx)) - {"ld.global.b64", "ld.global.b32"}, ptx


@pytest.mark.versions
@pytest.mark.parametrize("name", some(ROWS, 4, "vectors"))
def test_contiguous_rows_move_in_vectors(name):
    with collecting("sm_90") as launches:
        ROWS[name]()
    accesses, ptx = _accesses(launches[-1])
    assert len(accesses) == 2 and all(re.search(r"v4\.b32|v8\.bf16|v4\.bf16x2", each) for each in accesses), accesses
    assert ("__assertfail" in ptx) == (name not in ("pad", "ordered sums"))


@pytest.mark.versions
def test_cat_has_a_path_for_vectors():
    with collecting("sm_90") as launches:
        ops.cat([new(5, 24), new(5, 8), new(5, 3)], 1)
    assert {"ld.global.v4.b32", "st.global.v4.b32"} < _accesses(launches[0])[0]


def test_many_tensors_take_few_launches():
    with collecting("sm_90") as launches:
        ops.cat([new(at + 2, 8) for at in range(128)])
        ops.stack([new(4, 8)] * 64, 1)
    assert len(launches) == 2 + 2


def test_offsets_past_32_bits_get_wide_keys_and_indices():
    """The memory is never touched."""
    table = torch.empty(2**31 + 64, dtype=torch.uint8).view(-1, 64)
    with collecting("sm_90") as launches:
        ops.index_add_(table, 0, index(2), table.new_empty(2, 64))
        ops.cat([table[:: 2**24], table[:1]], 0)
    assert launches[2].named("keys").dtype == torch.int64
    assert "count_0: tl.int64" in launches[3].kernel.src


@pytest.mark.parametrize("name", CALLS)
def test_general_plans_launch_what_python_would(name):
    """The calls differ in their sizes and strides. Those that share their options soon share plans."""

    def call(*tensors):
        with deterministic(len(tensors[0].shape) % 2 == 0):
            return with_gradients(getattr(ops, name), *by_tensors[id(tensors[0])])

    drawn = [CALLS[name](Draw(seed, torch.float32, "cpu")) for seed in some(range(400), 20, name)]
    leaves = [[x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor)] for args, _ in drawn]
    by_tensors = {id(tensors[0]): each for tensors, each in zip(leaves, drawn, strict=True)}
    compare(call, leaves)


@pytest.mark.versions
@pytest.mark.parametrize("target", some(TARGETS, 1, "row sums"))
def test_the_partial_sums_of_wide_rows_compile(target):
    """Triton's layout pass has crashed on this kernel's loop."""
    with collecting(target) as launches:
        add_rows(new(9, 768), index(200), new(200, 768))
    assert launches[-1].kernel is sum_partials and fits(launches[-1].compile(target), target)


def test_general_plans_for_sums_of_wide_rows():
    calls = [(new(50, 64), index(count), new(count, 64)) for count in (40, 48, 56, 9, 1500, 1600, 1700, 9000, 12)]
    assert compare(add_rows, calls) < len(calls)


@pytest.mark.versions
@pytest.mark.parametrize("name", some(["embedding", "index_add", "cat"], 1, "new shapes"))
def test_a_new_shape_is_planned_without_python(gpu, name):
    def step(rows):
        x, places = gpu.tensor(rows, 64).requires_grad_(), gpu.tensor(rows, dtype=torch.int64)
        arguments = {"embedding": (places, x), "index_add": (x, 0, places, x), "cat": ([x, x], 1)}[name]
        with python_calls() as calls:
            getattr(ops, name)(*arguments)
        return library_calls(calls), gpu.take()

    with ferrule.settings(verify=True):  # any change of settings drops the plans
        for rows in (32, 48, 64):
            step(rows)
        (known, _), (frames, launches) = step(64), step(80)
    assert frames == known and len(frames) <= 6 and len(launches) == 1 + (name == "index_add")
