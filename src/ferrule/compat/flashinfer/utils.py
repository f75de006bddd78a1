"""`flashinfer.utils`: the helpers that are not about FlashInfer's own compiler or back ends."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ferrule import attention, quant
from ferrule.attention.problem import is_fp8
from ferrule.compat.flashinfer.missing import missing_names
from ferrule.compat.requirements import BackendSupportedError, backend_requirement, supported_compute_capability
from ferrule.errors import ArgumentError, DeviceError, OperandError
from ferrule.hardware import properties
from ferrule.triton_api.host_math import cdiv, next_power_of_2

__all__ = [
    "BackendSupportedError",
    "GPUArchitectureError",
    "MaskMode",
    "PosEncodingMode",
    "TensorLayout",
    "backend_requirement",
    "canonicalize_torch_dtype",
    "ceil_div",
    "check_shape_dtype_device",
    "device_support_pdl",
    "get_alibi_slopes",
    "get_compute_capability",
    "get_device_index",
    "get_device_name",
    "get_device_properties",
    "get_device_sm_count",
    "get_gpu_memory_bandwidth",
    "get_indptr",
    "get_native_fp4_dtype",
    "get_shared_bytes_per_block_optin",
    "get_shuffle_matrix_a_row_indices",
    "get_shuffle_matrix_sf_a_row_indices",
    "is_float8",
    "is_sm12x_supported",
    "is_sm90a_supported",
    "is_sm100a_supported",
    "is_sm100f_supported",
    "is_sm110a_supported",
    "is_sm120a_supported",
    "is_sm120f_supported",
    "is_sm121a_supported",
    "last_positive_power_of_2",
    "next_positive_power_of_2",
    "resolve_enable_pdl",
    "round_up",
    "supported_compute_capability",
    "version_at_least",
]
__getattr__ = missing_names(__name__)

GPUArchitectureError = DeviceError
get_device_properties = torch.cuda.get_device_properties


class PosEncodingMode(enum.Enum):
    NONE, ROPE_LLAMA, ALIBI = range(3)


class MaskMode(enum.Enum):
    NON_CAUSAL, CAUSAL, CUSTOM, MULTIITEMSCORING = range(4)


class TensorLayout(enum.Enum):
    NHD, HND = range(2)


def ceil_div(x: int, y: int) -> Any:
    return cdiv(x, y)


def round_up(x: int, y: int) -> Any:
    return cdiv(x, y) * y


def next_positive_power_of_2(x: int) -> Any:
    return next_power_of_2(max(x, 1))


def last_positive_power_of_2(x: int) -> Any:
    return next_positive_power_of_2(x + 1) // 2


def version_at_least(version: str, base_version: str) -> bool:
    return bool(TorchVersion(version) >= base_version)


def is_float8(x: Tensor) -> bool:
    return is_fp8(x.dtype)


def get_native_fp4_dtype() -> torch.dtype:
    return torch.float4_e2m1fn_x2


def canonicalize_torch_dtype(dtype: torch.dtype | str) -> torch.dtype:
    if not isinstance(found := getattr(torch, dtype, None) if isinstance(dtype, str) else dtype, torch.dtype):
        raise ArgumentError(f"{dtype!r} is neither a torch.dtype nor the name of one.")
    return found


def check_shape_dtype_device(
    x: Tensor,
    expected_shape: Sequence[int] | None,
    expected_dtype: torch.dtype | None,
    expected_device: torch.device | None,
    name: str,
) -> None:
    wanted = {"shape": expected_shape and tuple(expected_shape), "dtype": expected_dtype, "device": expected_device}
    for what, expected in wanted.items():
        if expected and getattr(x, what) != expected:
            raise OperandError(f"The {what} of {name} must be {expected}, not {getattr(x, what)}.")


def get_indptr(x: Tensor) -> Tensor:
    return attention.get_indptr(x.long())


def get_alibi_slopes(n_heads: int, device: torch.device | None = None) -> Tensor:
    return attention.get_alibi_slopes(n_heads).to(device or torch.get_default_device())


def get_shuffle_matrix_a_row_indices(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """The source of each row of `quant.shuffle_rows`' result."""
    return quant.shuffle_rows(torch.arange(len(input_tensor))[:, None], epilogue_tile_m)[:, 0]


def get_shuffle_matrix_sf_a_row_indices(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    """Scales are shuffled as their rows are, whatever the size of a block."""
    return get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)


def _nvidia(device: torch.device) -> Any:
    if (found := properties.device(device)).vendor != "nvidia":
        raise DeviceError(f"The device must be an NVIDIA GPU, not {found}.")
    return found


def get_compute_capability(device: torch.device) -> Any:
    return _nvidia(device).capability


def get_device_index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def get_device_name(device: torch.device) -> Any:
    return _nvidia(device).model


def get_device_sm_count(device: torch.device) -> Any:
    return _nvidia(device).multiprocessors


def get_shared_bytes_per_block_optin(device: torch.device) -> Any:
    return _nvidia(device).shared_memory


def get_gpu_memory_bandwidth(device: torch.device) -> Any:
    """In GB/s, or None if the driver does not tell."""
    return (peak := _nvidia(device).peak_bandwidth) and peak / 1e9


def device_support_pdl(device: torch.device) -> bool:
    return "pdl" in properties.device(device).features


def resolve_enable_pdl(enable_pdl: bool | None, device: torch.device) -> bool:
    return device_support_pdl(device) if enable_pdl is None else enable_pdl


def _has_capability(*leading: int) -> Any:
    """FlashInfer's also ask for a version of nvcc, which ferrule does not use."""
    return lambda device: get_compute_capability(device)[: len(leading)] == leading


is_sm90a_supported = _has_capability(9)
is_sm100a_supported = is_sm100f_supported = _has_capability(10)
is_sm110a_supported = _has_capability(11)
is_sm120a_supported = _has_capability(12, 0)
is_sm121a_supported = _has_capability(12, 1)
is_sm120f_supported = is_sm12x_supported = _has_capability(12)
