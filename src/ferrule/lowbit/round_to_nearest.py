"""Quantizes a plain weight, without calibration, into a checkpoint of compressed-tensors' kind."""

from typing import Any

import torch
from torch.nn.functional import pad

from ferrule.lowbit import nibbles
from ferrule.quant.fp4 import fp4_global_scale, fp4_quantize
from ferrule.quant.fp8 import fp8_quantize

Checkpoint = tuple[dict[str, torch.Tensor], dict[str, Any]]
_GROUP_SIZE = 128


def _config(format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


_FP8 = {"type": "float", "num_bits": 8}
_FP8_CONFIG = _config(
    "float-quantized", {**_FP8, "strategy": "channel"}, {**_FP8, "strategy": "token", "dynamic": True}
)
_INT4_CONFIG = _config(
    "pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": _GROUP_SIZE, "symmetric": False}
)
_NVFP4_CONFIG = _config(
    "nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
)


def _fp8(weight: torch.Tensor) -> Checkpoint:
    data, scales = fp8_quantize(weight, per="row")
    return {"weight": data, "weight_scale": scales}, _FP8_CONFIG


def _int4(weight: torch.Tensor) -> Checkpoint:
    N, K = weight.shape
    groups = pad(weight, (0, -K % _GROUP_SIZE)).reshape(N, -1, _GROUP_SIZE).float()
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    limits = torch.finfo(weight.dtype)
    scales = ((high - low) / 15).clamp(min=limits.tiny * limits.eps).to(weight.dtype)
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8)
    tensors = {
        "weight_packed": nibbles.pack(codes.flatten(1)[:, :K]),
        "weight_scale": scales[..., 0],
        "weight_zero_point": nibbles.pack(zeros[..., 0].T.to(torch.uint8)).T,
        "weight_shape": torch.tensor([N, K]),
    }
    return tensors, _INT4_CONFIG


def _nvfp4(weight: torch.Tensor) -> Checkpoint:
    global_scale = fp4_global_scale(weight)
    data, scales = fp4_quantize(weight, global_scale, layout="linear")
    tensors = {"weight_packed": data, "weight_scale": scales, "weight_global_scale": global_scale.reshape(1)}
    if weight.shape[1] % 2:
        tensors["weight_shape"] = torch.tensor(weight.shape)
    return tensors, _NVFP4_CONFIG


QUANTIZERS = {"fp8": _fp8, "int4": _int4, "nvfp4": _nvfp4}
