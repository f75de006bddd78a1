"""FP4 worked out from its definition, by tables and in float64, and the checks that every device must pass."""

import torch

from ferrule import quant

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.tensor([(8 * (c >= 8) + c % 8) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)], dtype=torch.float64)
BLOCKS = {"nvfp4": 16, "mxfp4": 32}
LAYOUTS = ("linear", "128x4", "8x4")


def nearest(size, table):
    """The index of the nearest entry, the even one of two. `size` is first rounded to fp32, as a kernel's is."""
    distances = (size.float().double().clamp(max=table[-1])[..., None] - table).abs()
    best = distances == distances.amin(-1, keepdim=True)
    return (best * (2 - torch.arange(len(table)) % 2)).argmax(-1)


def scale_place(row, column, columns, layout):
    tiles = (columns + 3) // 4
    if layout == "128x4":
        return 512 * (tiles * (row // 128) + column // 4) + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4
    return (
        32 * (tiles * (row // 8) + column // 4) + 4 * (row % 8) + column % 4
        if layout == "8x4"
        else row * columns + column
    )


def laid_out(linear, layout):
    """Flat bytes, with zeros for padding."""
    rows, columns = linear.shape
    height, width = {"linear": (1, 1), "128x4": (128, 4), "8x4": (8, 4)}[layout]
    flat = torch.zeros((rows + -rows % height) * (columns + -columns % width), dtype=torch.uint8)
    flat[scale_place(torch.arange(rows)[:, None], torch.arange(columns), columns, layout)] = linear
    return flat


def quantized(x, format, global_scale=1.0):
    """The packed data, the linear scales' bytes, and the values that they stand for."""
    block, length = BLOCKS[format], x.shape[-1]
    whole = torch.as_tensor(global_scale, dtype=torch.float32).cpu().double().reshape(-1, *[1] * x.ndim)
    blocks = torch.nn.functional.pad(x.cpu().double(), (0, -length % block)).unflatten(-1, (-1, block))
    largest = blocks.abs().amax(-1, keepdim=True)
    if format == "nvfp4":
        scale_bytes = nearest(whole * largest / 6, E4M3)
        scales = E4M3[scale_bytes]
    else:
        scale_bytes = (127 + (largest / 6).log2().ceil()).clamp(min=0).long()
        scales = 2.0 ** (scale_bytes - 127).double()
    codes = nearest(torch.where(scales > 0, blocks.abs() * whole / scales, 0), VALUES)
    values = (VALUES[codes] * scales / whole).copysign(blocks).flatten(-2)[..., :length]
    codes = (codes + 8 * blocks.signbit()).flatten(-2)
    data = (codes[..., 0::2] + 16 * codes[..., 1::2])[..., : (length + 1) // 2]
    return data.byte(), scale_bytes.byte().reshape(-1, blocks.shape[-2]), values


def check_fp4(x, format, layout="128x4", global_scale=None):
    data, scales = quant.fp4_quantize(x, global_scale, format=format, layout=layout)
    expected_data, expected_scales, values = quantized(x, format, 1.0 if global_scale is None else global_scale)
    assert torch.equal(scales.view(torch.uint8).cpu().flatten(), laid_out(expected_scales, layout))
    assert torch.equal(data.cpu(), expected_data)
    tensor = quant.FP4Tensor(data, scales, global_scale, layout=layout, original_shape=x.shape)
    assert torch.equal(tensor.dequantize().cpu(), values.float())


def spread(*shape, dtype=torch.float32, device="cpu"):
    """Rows of very different sizes."""
    torch.manual_seed(0)
    return (torch.randn(shape) * 2.0 ** torch.randint(-8, 6, (*shape[:-1], 1))).to(device, dtype)


def check_codes_and_ties(format, device):
    """Under every scale: each value and each tie, with both signs, and the floats on either side of the ties."""
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    scales = E4M3[1:].float() if format == "nvfp4" else 2.0 ** torch.arange(-120.0, 126)
    block = BLOCKS[format]
    for points, nudge, codes in [
        (VALUES.float(), None, range(8)),
        (ties, None, [0, 2, 2, 4, 4, 6, 6]),
        (ties, 1 - 2**-21, range(7)),
        (ties, 1 + 2**-21, range(1, 8)),
    ]:
        row = torch.zeros(block)
        row[: len(points)], row[-1] = points * (nudge or 1), 6
        expected = torch.zeros(block, dtype=torch.uint8)
        expected[: len(points)], expected[-1] = torch.tensor(codes), 7
        x = torch.stack([row, -row]) * scales[:, None, None]
        data, found = quant.fp4_quantize(x.to(device), format=format, layout="linear")
        expected = torch.stack([expected, expected + 8])
        assert torch.equal(data.cpu(), (expected[:, 0::2] + 16 * expected[:, 1::2]).expand(data.shape))
        assert torch.equal(found.cpu().float().flatten(), scales.repeat_interleave(2))


def check_every_byte_decodes(format, device):
    """Under every scale that is a number."""
    count, block = (127, 16) if format == "nvfp4" else (253, 32)
    data = torch.arange(256, dtype=torch.uint8).repeat(count, 1)
    scale_bytes = torch.arange(count, dtype=torch.uint8)[:, None].repeat(1, 512 // block)
    scales = scale_bytes.view(torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu)
    factors = E4M3 if format == "nvfp4" else 2.0 ** (torch.arange(count).double() - 127)
    codes = torch.stack([torch.arange(256) % 16, torch.arange(256) // 16], 1).flatten()
    expected = torch.cat([VALUES, -VALUES])[codes] * factors[:, None]
    found = quant.fp4_dequantize(data.to(device), scales.to(device), layout="linear")
    assert torch.equal(found.cpu().double(), expected)
    return quant.FP4Tensor(data.to(device), scales.to(device), layout="linear"), expected


def check_extreme_blocks(device):
    x = torch.zeros(5, 32, device=device)
    x[1, 3], x[2, 3], x[3, :2], x[4, 3] = float("nan"), -float("inf"), 1e30, 1e-30
    data, scales = quant.fp4_quantize(x, layout="linear")
    assert (scales.view(torch.uint8) & 0x7F).tolist() == [[0, 0], [0x7F, 0], [0x7E, 0], [0x7E, 0], [0, 0]]
    values = quant.fp4_dequantize(data, scales, layout="linear")
    assert not data[0].any()
    assert not values[4].any()
    assert values[1, :16].isnan().all()
    assert (values[2, 3], values[3, 0]) == (-448 * 6, 448 * 6)
    data, scales = quant.fp4_quantize(x, format="mxfp4", layout="linear")
    assert scales.view(torch.uint8)[:3].flatten().tolist() == [0, 0xFF, 0xFF]
    assert not data[0].any()
    assert quant.fp4_dequantize(data, scales, layout="linear")[1:3].isnan().all()


def check_extreme_scales(device):
    """Near fp32's limits a scale's reciprocal or its ratio to another is out of range, or short of bits."""
    x = spread(64, 32, device=device)
    x[0, :8], x[0, 8:16] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]), 0
    for scale in (2.0**127, 1.3e38, 7e35, 2.0**65, 2.0**-65, 3 * 2.0**-120, 2.0**-126):
        values = (x.double() / scale).float()  # some overflow at the small end
        check_fp4(values.nan_to_num(), "nvfp4", global_scale=scale)
        check_fp4(values, "nvfp4", global_scale=torch.tensor(scale, device=device))
    for scale in (2.0**127, 3 * 2.0**119, 2.0**-126, 3 * 2.0**-135):
        values, given = (x.double() * scale * 16).float(), torch.tensor(scale, device=device)
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            limit = torch.finfo(dtype).max
            expected = (values.cpu().double() / scale).clamp(-limit, limit).float().to(dtype).float()
            assert torch.equal(quant.fp8_quantize(values, given, dtype=dtype)[0].cpu().float(), expected)


def check_fp8(x, per, dtype=torch.float8_e4m3fn, scale=None):
    data, found = quant.fp8_quantize(x, scale, per=per, dtype=dtype)
    x, limit = x.cpu().double(), torch.finfo(dtype).max
    if scale is None:
        scale = (x.abs().amax(-1, keepdim=True) if per == "row" else x.abs().max()) / limit
    scale = torch.as_tensor(scale).cpu().float().clamp(min=2**-126)
    assert (data.dtype, found.dtype) == (dtype, torch.float32)
    assert torch.equal(found.cpu(), scale)
    assert torch.equal(data.cpu().float(), (x / scale).clamp(-limit, limit).float().to(dtype).float())


def check_compiled(device, row_counts):
    def round_trips(x):
        scale = quant.fp4_global_scale(x)
        by_row, by_tensor = quant.fp8_quantize(x, per="row"), quant.fp8_quantize(x, 0.5)
        restored = quant.fp4_dequantize(*quant.fp4_quantize(x, scale), scale)
        return restored, *(data.float() * scales for data, scales in (by_row, by_tensor))

    compiled = torch.compile(round_trips, backend="aot_eager", fullgraph=True)
    for rows in row_counts:
        x = spread(rows, 32, device=device)
        assert all(map(torch.equal, compiled(x), round_trips(x)))


def check_negative_scales(device):
    """Only the device knows a tensor's value, so this cannot be refused."""
    x, scale = torch.ones(2, 1, 32, device=device), torch.tensor([-2.0, 2.0], device=device)
    fp8 = quant.fp8_quantize(x, scale.view(2, 1, 1), per="row")[0].float() * 2
    for values in (fp8, quant.fp4_dequantize(*quant.fp4_quantize(x, scale * 3), scale * 3)):
        assert values[0].isnan().all() and torch.equal(values[1], x[1])
