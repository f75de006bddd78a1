"""Quantizing on the CPU, against the formats' definitions."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from ferrule import FerruleError, quant

from . import formats
from .formats import BLOCKS, LAYOUTS, check_fp4, check_fp8, spread

pytestmark = pytest.mark.usefixtures("each_backend")


@pytest.mark.parametrize("format", BLOCKS)
def test_every_code_and_tie(format):
    formats.check_codes_and_ties(format, "cpu")
    formats.check_every_byte_decodes(format, "cpu")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", BLOCKS)
def test_every_layout_with_padding(format, layout):
    check_fp4(spread(133, 160), format, layout)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_global_scale(dtype):
    x = spread(3, 5, 48, dtype=dtype)
    scale = quant.fp4_global_scale(x)
    assert scale == (448 * 6 / x.abs().max().double()).float()
    for given in (scale, 3, quant.fp4_global_scale(x, per_matrix=True)):
        check_fp4(x, "nvfp4", "8x4", given)
    assert quant.fp4_global_scale(torch.zeros(4)) == 1


@pytest.mark.parametrize("format", BLOCKS)
def test_any_length_rank_and_strides(format):
    for x in (spread(37), spread(50, 6).T, spread(4, 3, 70).transpose(0, 1)[..., ::2]):
        check_fp4(x, format)


def test_empty_tensors():
    for shape, scales_shape in [((0, 32), (0, 4)), ((3, 0), (128, 0))]:
        data, scales = quant.fp4_quantize(torch.empty(shape))
        assert (scales.shape, quant.fp4_dequantize(data, scales).shape) == (scales_shape, shape)
        assert quant.fp8_quantize(torch.empty(shape), per="row")[1].shape == (shape[0], 1)


def test_zeros_nan_infinity_overflow_and_underflow():
    formats.check_extreme_blocks("cpu")


def test_scales_near_the_limits_of_fp32():
    formats.check_extreme_scales("cpu")


def test_numpy_numbers_count_as_numbers():
    x = spread(9, 32)
    check_fp4(x, "nvfp4", global_scale=np.float32(3))
    check_fp8(x, "tensor", scale=np.float32(0.5))
    data, scales = quant.fp4_quantize(x, 3)
    part = quant.FP4Tensor(data[4:], scales, np.int64(3), start_row=np.int32(4), original_shape=list(np.array([5, 32])))
    assert torch.equal(part.dequantize(), formats.quantized(x, "nvfp4", 3)[2][4:].float())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("per", ["tensor", "row"])
def test_fp8(per, dtype):
    x = spread(3, 5, 100, dtype=torch.bfloat16)
    x[1, 2] = 0
    check_fp8(x, per, dtype)


def test_fp8_with_long_rows_and_given_scales():
    for length in (9000, 33000):
        check_fp8(spread(2, length), "row")
    x = spread(40, 6).T
    x[0, 0] = float("inf")
    check_fp8(x, "tensor", scale=0.01)
    check_fp8(x, "row", scale=torch.rand(6, 2)[:, :1] + 0.1)


def test_a_scale_found_from_nan_or_infinity_spoils_all_that_shares_it():
    x = torch.tensor([[1, torch.inf], [1, torch.nan], [6, 3]])
    data, scales = quant.fp8_quantize(x, per="row")
    scale = quant.fp4_global_scale(x[:, None], per_matrix=True)
    for values in (data.float() * scales, quant.fp4_dequantize(*quant.fp4_quantize(x[:, None], scale), scale)[:, 0]):
        assert values[:2].isnan().all()
        torch.testing.assert_close(values[2], x[2])


def round_trips(x):
    data, scales = quant.fp8_quantize(x, per="row")
    return quant.fp4_dequantize(*quant.fp4_quantize(x)), data.float() * scales


def test_meta_and_fake_tensors_give_shapes():
    with FakeTensorMode():
        fake = torch.empty(3, 32)
    for x in (fake, torch.empty(3, 32, device="meta")):
        assert [(type(y), y.shape, y.device) for y in round_trips(x)] == [(type(x), x.shape, x.device)] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace_is_refused():
    with pytest.raises(FerruleError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(round_trips, torch.ones(3, 32))


X = torch.ones(2, 4, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quant.fp4_quantize(X.double()), "'x' is float64, not float16 or"),
        (lambda: quant.fp4_quantize([1.0]), "'x' must be a tensor, not list"),
        (lambda: quant.fp4_quantize(X[0, 0, 0]), r"shape \(\), but needs 1"),
        (lambda: quant.fp4_quantize(X, format="nvfp"), "no format 'nvfp'. Did you mean 'nvfp4'"),
        (lambda: quant.fp4_quantize(X, layout=0), "no layout 0"),
        (lambda: quant.fp4_quantize(X, 0.0), "one positive number from .* not 0.0"),
        (lambda: quant.fp4_quantize(X, torch.ones(4)), r"shape \(4,\).*each of the 2 matrices"),
        (lambda: quant.fp4_quantize(X, torch.ones(1).half()), "'global_scale' is float16"),
        (lambda: quant.fp4_quantize(X, torch.ones(1, device="meta")), "'global_scale' is on meta"),
        (lambda: quant.fp4_quantize(X, 2.0, format="mxfp4"), "MXFP4 has no global scale, but it is 2.0"),
        (lambda: quant.fp8_quantize(X, per="column"), "'column'"),
        (lambda: quant.fp8_quantize(X, dtype=torch.int8), "dtype is int8"),
        (lambda: quant.fp8_quantize(X, torch.ones(8), per="row"), r"shape \(8,\), but per='row' needs \(2, 4, 1\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(FerruleError, match=message):
        call()


def test_a_negative_scale_gives_nan():
    formats.check_negative_scales("cpu")
