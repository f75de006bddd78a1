"""Random low-bit checkpoints of one [N, K] layer on the GPU, each as its tensors and its config."""

import torch

from ferrule import quant


def _plain(N: int, K: int) -> torch.Tensor:
    return torch.randn(N, K, device="cuda", dtype=torch.bfloat16) / K**0.5


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, device="cuda", dtype=torch.int32)


def _scales(*shape: int) -> torch.Tensor:
    return (torch.rand(shape, device="cuda") + 1) / 1024


def _rounded(format: str, N: int, K: int) -> tuple[dict, dict]:
    plain = torch.nn.Linear(K, N, bias=False, device="meta")
    plain.weight = torch.nn.Parameter(_plain(N, K))
    layer = quant.Linear.from_linear(plain, format)
    return layer.state_dict(), layer.quantization_config


def _mxfp4(N: int, K: int) -> tuple[dict, dict]:
    data, scales = quant.fp4_quantize(_plain(N, K), format="mxfp4", layout="linear")
    return {"blocks": data.view(N, -1, 16), "scales": scales.view(N, -1)}, {"quant_method": "mxfp4"}


def _int4(N: int, K: int) -> tuple[dict, dict]:
    tensors = {"weight_packed": _words(N, K // 8), "weight_scale": _scales(N, K // 128).bfloat16()}
    group = {"weights": {"num_bits": 4, "group_size": 128}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": group}}
    return {**tensors, "weight_shape": torch.tensor([N, K])}, config


def _awq(N: int, K: int) -> tuple[dict, dict]:
    tensors = {"qweight": _words(K, N // 8), "qzeros": _words(K // 128, N // 8), "scales": _scales(K // 128, N).half()}
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": 128}


def _ordered_gptq(N: int, K: int) -> tuple[dict, dict]:
    tensors = {"qweight": _words(K // 8, N), "qzeros": _words(K // 128, N // 8), "scales": _scales(K // 128, N).half()}
    groups = torch.randperm(K, device="cuda", dtype=torch.int32) // 128
    return {**tensors, "g_idx": groups}, {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}


def _block_fp8(N: int, K: int) -> tuple[dict, dict]:
    data = (_plain(N, K) * (100 * K**0.5)).clamp_(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": data, "weight_scale_inv": _scales(N // 128, K // 128) / 8}
    return tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}


CHECKPOINTS = {
    "NVFP4": lambda N, K: _rounded("nvfp4", N, K),
    "MXFP4": _mxfp4,
    "int4": _int4,
    "AWQ": _awq,
    "GPTQ with activation order": _ordered_gptq,
    "FP8 by row": lambda N, K: _rounded("fp8", N, K),
    "FP8 by block": _block_fp8,
}
