"""`FP4Tensor`, and the layouts and shuffles that take no kernel."""

import pytest
import torch

from ferrule import FerruleError, quant
from ferrule.quant import FP4Tensor

from .formats import LAYOUTS, laid_out, spread

DATA = torch.zeros(6, 40, dtype=torch.uint8)
SCALES = torch.zeros(128, 8, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_that_share_scales(layout, each_backend):
    data, scales = quant.fp4_quantize(spread(200, 80), 2.0, layout=layout)
    part = FP4Tensor(data[70:150], scales.flatten(), 2.0, start_row=70, layout=layout)
    assert torch.equal(part.dequantize(), quant.fp4_dequantize(data, scales, 2.0, layout=layout)[70:150])


def test_views_copy_nothing():
    tensor = FP4Tensor(*quant.fp4_quantize(spread(3, 6, 63), format="mxfp4"), original_shape=[3, 6, 63])
    assert (tensor.format, tensor.shape, tensor.T.shape, tensor.mT.T.shape) == (
        "mxfp4",
        (3, 6, 63),
        (3, 63, 6),
        (3, 6, 63),
    )
    assert torch.equal(tensor.T.dequantize(torch.bfloat16), tensor.dequantize().bfloat16().mT)
    view = tensor.as_float4()
    assert (view.dtype, view.shape, view.data_ptr()) == (torch.float4_e2m1fn_x2, (3, 6, 32), tensor.data.data_ptr())
    assert tensor.T.as_float4().shape == (3, 32, 6)
    assert torch.equal(FP4Tensor(view, tensor.scales).data, tensor.data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": DATA.char()}, "'data' is int8, not uint8"),
        ({"data": DATA[:, ::2]}, r"'data' has the strides \(40, 2\)"),
        ({"scales": SCALES.view(torch.uint8)}, "'scales' is torch.uint8. View it as"),
        ({"scales": SCALES[:6]}, r"shape \(6, 8\).*multiple of 128 rows of 8"),
        ({"scales": SCALES.view(256, 4)}, r"shape \(256, 4\).*rows of 80 values"),
        ({"scales": SCALES.to("meta")}, "'scales' is on meta"),
        ({"layout": "linear"}, "rows of 5 in the linear layout"),
        ({"layout": "swizzled"}, "no layout 'swizzled'"),
        ({"start_row": 123}, "6 rows from start_row 123"),
        ({"start_row": -1}, "at least 0, not -1"),
        ({"original_shape": (6, 78)}, r"is \(6, 78\).*holds \(6, 80\) or \(6, 79\)"),
        ({"original_shape": (6, torch.tensor([80, 79]))}, r"original_shape is \(6, tensor"),
        ({"original_shape": (6, torch.empty((), device="meta"))}, r"original_shape is \(6, tensor"),
        ({"original_shape": torch.tensor([6, 80])}, "original_shape is tensor"),
        ({"transposed": torch.ones(2)}, "transposed must be True or False"),
        ({"global_scale": float("inf")}, "not inf"),
        ({"global_scale": torch.ones(6)}, r"shape \(6,\)"),
        ({"global_scale": 2.0, "scales": SCALES.view(-1, 4).view(torch.float8_e8m0fnu)}, "no global scale"),
    ],
)
def test_each_field_is_checked(changes, message):
    with pytest.raises(FerruleError, match=f"FP4Tensor: .*{message}"):
        FP4Tensor(**{"data": DATA, "scales": SCALES, **changes})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scales_move_between_layouts(layout):
    linear = torch.randint(1, 255, (261, 7), dtype=torch.uint8)
    tiled = quant.tile_scales(linear.view(torch.float8_e8m0fnu), layout)
    assert tiled.dtype == torch.float8_e8m0fnu
    assert torch.equal(tiled.view(torch.uint8).flatten(), laid_out(linear, layout))
    assert torch.equal(quant.untile_scales(tiled, 261, 7, layout).view(torch.uint8), linear)
    with pytest.raises(FerruleError, match="but 100 rows of 7 take"):
        quant.untile_scales(tiled, 100, 7, layout)


@pytest.mark.parametrize(("tile", "group"), [(128, 32), (256, 32), (64, 16)])
def test_row_shuffles(tile, group):
    x, row = torch.randint(0, 255, (256, 6), dtype=torch.uint8), torch.arange(256)
    within, lanes = row % group, group // 8
    expected = torch.empty_like(x)
    expected[row - within + 8 * (within % lanes) + within // lanes] = x
    assert torch.equal(quant.shuffle_rows(x, tile), expected)
    assert torch.equal(quant.shuffle_rows(x.view(2, 128, 6), tile), expected.view(2, 128, 6))
    assert torch.equal(quant.shuffle_scales(x, tile).flatten(), laid_out(expected, "128x4"))
    with pytest.raises(FerruleError, match=f"40 rows, which is no multiple of {group}"):
        quant.shuffle_rows(x[:40], tile)


def test_interleaving_halves():
    assert quant.interleave_halves(torch.arange(6)[:, None]).flatten().tolist() == [0, 3, 1, 4, 2, 5]
    with pytest.raises(FerruleError, match="5 rows, which is odd"):
        quant.interleave_halves(torch.ones(5, 2))
