"""Random checkpoints, packed from the formats' definitions with no code of ferrule's.

Each maker returns the tensors, the config and the weight that they stand for, in float64.
"""

from functools import partial

import torch

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}


def words(codes, order=range(8)):
    """Nibble i of each word holds the column `order[i]` of its eight."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 8))
    packed = sum(codes[:, column::8] * 16**nibble for nibble, column in enumerate(order))
    return packed.to(torch.int32)


def scales_of(*shape, dtype=torch.float32):
    return (torch.rand(shape) * 0.02 + 0.002).to(dtype)


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def block_fp8(ue8m0=False, N=130, K=200):
    data, scales = (torch.randn(N, K) * 50).to(E4M3), scales_of(-(-N // 128), -(-K // 128))
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    if ue8m0:
        scales, config["scale_fmt"] = scales.to(torch.float8_e8m0fnu), "ue8m0"
    weight = data.double() * scales.double()[torch.arange(N) // 128][:, torch.arange(K) // 128]
    return {"weight": data, "weight_scale_inv": scales}, config, weight


def eight_bits(type, strategy, inputs, N=13, K=50):
    data = torch.randint(-128, 128, (N, K)).to(E4M3 if type == "float" else torch.int8)
    scales = scales_of(*((N, 1) if strategy == "channel" else (1,)), dtype=torch.bfloat16)
    tensors = {"weight": data, "weight_scale": scales}
    if inputs and not inputs["dynamic"]:
        tensors["input_scale"] = torch.tensor([0.04])
        if not inputs.get("symmetric", True):
            tensors["input_zero_point"] = torch.tensor([-9], dtype=torch.int8)
    weights = {"type": type, "num_bits": 8, "strategy": strategy}
    config = compressed(f"{type}-quantized", weights, inputs and {**inputs, "type": type})
    return tensors, config, data.double() * scales.double()


def int4(N, K, size, shuffled=False):
    count, groups = -(-K // size), torch.arange(K) // size
    codes, zeros = torch.randint(16, (N, K)), torch.randint(16, (N, count))
    zeros[:2] = torch.tensor([[0], [15]])  # where GPTQ's offset of one wraps, or would carry
    return codes, zeros, scales_of(N, count, dtype=torch.float16), groups[torch.randperm(K)] if shuffled else groups


def packed_int4(symmetric, N=13, K=75):
    codes, zeros, scales, groups = int4(N, K, 32)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor([N, K])}
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T).T
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": symmetric}
    weight = (codes - (8 if symmetric else zeros[:, groups])) * scales.double()[:, groups]
    return tensors, compressed("pack-quantized", weights), weight


def awq(size=32, N=24, K=75):
    codes, zeros, scales, groups = int4(N, K, size)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    tensors = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}
    return tensors, config, (codes - zeros[:, groups]) * scales.double()[:, groups]


def gptq(format, desc_act=False, size=32, N=13, K=72):
    codes, zeros, scales, groups = int4(N, K, K if size == -1 else size, desc_act)
    stored = (zeros - 1) % 16 if format == "gptq" else zeros
    tensors = {"qweight": words(codes).T, "qzeros": words(stored.T), "scales": scales.T, "g_idx": groups.int()}
    config = {"quant_method": "gptq", "bits": 4, "group_size": size, "desc_act": desc_act, "checkpoint_format": format}
    return tensors, config, (codes - zeros[:, groups]) * scales.double()[:, groups]


def fp4(*shape):
    codes = torch.randint(16, shape)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), E2M1[codes]


def nvfp4(modelopt, N=13, K=40):
    (data, values), scales = fp4(N, K), (torch.rand(N, -(-K // 16)) * 400).to(E4M3)
    values, whole = values * scales.double()[:, torch.arange(K) // 16], torch.tensor(3e-4)
    if modelopt:
        tensors = {"weight": data, "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.tensor(0.1)}
        return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, values * whole
    tensors = {"weight_packed": data, "weight_scale": scales, "weight_global_scale": 1 / whole[None]}
    config = compressed("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 16})
    return {**tensors, "input_global_scale": torch.tensor([9.0])}, config, values / (1 / whole)


def mxfp4(*stack, N=13, K=96, stem=""):
    (data, values), scales = (
        fp4(*stack, N, K // 32, 32),
        torch.randint(120, 126, (*stack, N, K // 32), dtype=torch.uint8),
    )
    weight = (values * 2.0 ** (scales.double()[..., None] - 127)).flatten(-2)
    return {f"{stem}blocks": data, f"{stem}scales": scales}, {"quant_method": "mxfp4"}, weight


MAKERS = {
    "block_fp8": block_fp8,
    "block_ue8m0": partial(block_fp8, True),
    "fp8_channel": partial(eight_bits, "float", "channel", TOKENS),
    "fp8_static": partial(eight_bits, "float", "tensor", {"dynamic": False}),
    "fp8_weight_only": partial(eight_bits, "float", "channel", None),
    "int8_channel": partial(eight_bits, "int", "channel", TOKENS),
    "int8_asymmetric": partial(eight_bits, "int", "tensor", {"dynamic": False, "symmetric": False}),
    "int4": partial(packed_int4, True),
    "int4_asymmetric": partial(packed_int4, False),
    "awq": awq,
    "awq_128": partial(awq, 128),
    "gptq": partial(gptq, "gptq"),
    "gptq_desc_act": partial(gptq, "gptq", True),
    "gptq_v2": partial(gptq, "gptq_v2", True),
    "gptq_one_group": partial(gptq, "gptq", size=-1),
    "modelopt": partial(nvfp4, True),
    "nvfp4": partial(nvfp4, False),
    "mxfp4": mxfp4,
}


def with_bias(name):
    tensors, config, weight = MAKERS[name]()
    return {**tensors, "bias": torch.randn(len(weight)).bfloat16()}, config, weight


def assert_same_bits(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (found[name], tensor))), name


def error(found, wanted):
    return float((found.detach().double() - wanted.detach().double()).norm() / wanted.detach().double().norm())
