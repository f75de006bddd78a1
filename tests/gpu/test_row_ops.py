"""The reductions, scans and norms of `ferrule.ops` at sizes that OpInfo's samples do not reach."""

import pytest
import torch
from torch.testing import assert_close

from ferrule import ops
from ferrule.ops.table import TABLE
from tests.ops import rows

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
aten = torch.ops.aten


@pytest.mark.parametrize("name", rows.FORWARDS)
def test_nan_infinities_and_ties_in_split_rows(name):
    rows.check_awkward_rows(name, 70_000, DEVICE)


@pytest.mark.parametrize("name", ["argmax", "min", "softmax", "cummax"])
def test_nan_infinities_and_ties_in_columns(name):
    rows.check_awkward_rows(name, 3000, DEVICE, dim=0)


def test_max_over_a_long_middle_dimension():
    x = torch.randn(4, 1048577, 4, device=DEVICE)
    x[1, -1, 2] = 100
    assert_close(ops.max(x, 1), x.max(1), rtol=0, atol=0)


def test_every_row_past_2_to_the_31_elements():
    x = torch.zeros(4194305, 512, device=DEVICE, dtype=torch.float16)
    row = torch.arange(len(x), device=DEVICE)
    peaks = (row % 7 + 1).half()
    x.scatter_(1, row[:, None] % 512, peaks[:, None])
    assert torch.equal(ops.sum(x, 1), peaks) and torch.equal(ops.argmax(x, 1), row % 512)
    x[-1, 3] = 9
    assert ops.argmax(x).item() == 2**31 + 3
    assert_close(ops.softmax(x, 1)[-4:], x[-4:].softmax(1))
    x[-1, 4] = torch.nan
    assert ops.argmin(x).item() == 2**31 + 4
    view = x[:: 2**21, :4]  # small, but its offsets are not
    assert torch.equal(ops.cumsum(view, 0), view.cumsum(0))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "parameters"),
    [
        ("softmax", (16, 131072), torch.bfloat16, 0),
        ("softmax", (2, 12, 512, 512), torch.float32, 0),
        ("log_softmax", (256, 50257), torch.float32, 0),
        ("layer_norm", (4, 1024, 768), torch.float32, 2),
        ("layer_norm", (2048, 4096), torch.bfloat16, 2),
        ("rms_norm", (2, 2048, 4096), torch.bfloat16, 1),
        ("rms_norm", (64, 16384), torch.float32, 0),
    ],
    ids=str,
)
def test_gradients_at_model_sizes(name, shape, dtype, parameters):
    rows.check_gradients(name, shape, dtype, DEVICE, parameters)


def test_what_only_pytorchs_gpu_kernels_do():
    x, weight = torch.randn(8, 64, device=DEVICE).half(), torch.randn(64, device=DEVICE).half()
    for name, overload, args in [
        ("softmax", "_softmax", (x, 1, True)),
        ("log_softmax", "_log_softmax", (x, 1, True)),
        ("layer_norm", "native_layer_norm", (x, [64], weight, None, 1e-5)),
        ("rms_norm", "_fused_rms_norm", (x * 1e-3, [64], weight, None)),
    ]:
        ours = TABLE[name].overloads[f"{overload}.default"](*args)
        assert_close(ours, getattr(aten, overload)(*args), rtol=2e-3, atol=1e-4)
    args = torch.randn(8, 64, device=DEVICE), x.float().softmax(1), 1, torch.float16
    assert_close(ops._softmax_backward_data(*args), aten._softmax_backward_data(*args))


def test_routed():
    rows.check_routing(DEVICE)


def test_under_torch_compile():
    rows.check_compiled(DEVICE, "aot_eager")
