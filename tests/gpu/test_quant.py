"""Quantizing on a GPU, against the formats' definitions."""

import pytest
import torch

from ferrule import quant
from tests.quant import formats
from tests.quant.formats import BLOCKS, LAYOUTS, check_fp4, check_fp8, spread

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("format", BLOCKS)
def test_every_code_and_tie(format):
    formats.check_codes_and_ties(format, "cuda")
    formats.check_every_byte_decodes(format, "cuda")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_with_padding(layout):
    x = spread(2, 70, 2208, dtype=torch.bfloat16, device="cuda")
    check_fp4(x, "nvfp4", layout, quant.fp4_global_scale(x, per_matrix=layout == "8x4"))
    check_fp4(x, "mxfp4", layout)
    linear, tiled = (quant.fp4_quantize(x, format="mxfp4", layout=each)[1] for each in ("linear", layout))
    assert torch.equal(quant.tile_scales(linear, layout).view(torch.uint8), tiled.view(torch.uint8))


def test_odd_lengths_and_extreme_blocks():
    check_fp4(spread(37, 6, dtype=torch.float16, device="cuda").T, "nvfp4", global_scale=3)
    formats.check_extreme_blocks("cuda")
    formats.check_extreme_scales("cuda")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8(dtype):
    x = spread(50, 1000, dtype=torch.bfloat16, device="cuda")
    x[3] = 0
    for per in ("row", "tensor"):
        check_fp8(x, per, dtype)
    check_fp8(spread(3, 18944, dtype=torch.bfloat16, device="cuda"), "row", dtype)
    x[0, 0] = float("inf")
    check_fp8(x, "tensor", dtype, scale=0.01)


def test_torch_compile():
    formats.check_compiled("cuda", [3, 5])


def test_a_negative_scale_gives_nan():
    formats.check_negative_scales("cuda")
