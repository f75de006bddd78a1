"""How Triton's NVIDIA launcher passes host-side descriptors, in the terms of the native one."""

import struct
from collections.abc import Sequence
from typing import Any

from ferrule.triton_api import TensorDescriptor, driver

_MAX_RANK = 5


def is_descriptor_type(name: str) -> bool:
    return name.startswith("tensordesc")


def _maps(metadata: Any) -> list[dict[str, Any]]:
    """Empty for a GPU without TMA, which takes a descriptor as a pointer with sizes and strides."""
    return getattr(metadata, "tensordesc_meta", None) or []


def beyond_native(metadata: Any) -> str | None:
    if any(each.get("is_im2col") for each in _maps(metadata)):
        return "im2col descriptors"
    return "padded FP4 descriptors" if any(each["fp4_padded"] for each in _maps(metadata)) else None


def _map_fields(described: dict[str, Any]) -> list[int]:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    # The releases with this name also work around a driver's flaw in the maps of small tensors.
    mends = hasattr(driver.active().utils, "fill_tma_descriptor_tiled")
    element = described["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[described["elem_type"]]
    return [True, mends, described["swizzle"], *element, *described["block_size"]]


def encodings(parameter_types: Sequence[str], metadata: Any) -> bytes:
    """An `Encoding` of launch/csrc/native.h for each descriptor among a binary's parameters."""
    maps, records = _maps(metadata), list[bytes]()
    for position, name in enumerate(parameter_types):
        if is_descriptor_type(name):
            index, rank = len(records), name.partition("]")[0].count(",") + 1  # as in "tensordesc<fp32[16, 32]>"
            fields = [position - index, rank, hasattr(TensorDescriptor, "round_f32_to_tf32")]
            fields += _map_fields(maps[index]) if maps else []
            records.append(struct.pack(f"{len(fields)}i", *fields).ljust(4 * (8 + _MAX_RANK), b"\0"))
    return b"".join(records)
