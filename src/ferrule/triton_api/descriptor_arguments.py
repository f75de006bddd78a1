"""How Triton's NVIDIA launcher passes host-side descriptors, translated for the native launcher."""

import struct
from collections.abc import Sequence
from typing import Any

from ferrule.triton_api import TensorDescriptor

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


def _map_fields(described: dict[str, Any]) -> dict[str, Any]:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST, CudaUtils

    # The releases with this name also work around a driver's flaw in the maps of small tensors.
    mends = "fill_tma_descriptor_tiled" in CudaUtils.__init__.__code__.co_names
    return {
        "mapped": True,
        "mends": mends,
        "swizzle": described["swizzle"],
        "element_size": described["elem_size"],
        "element_type": TMA_DTYPE_DEVICE_TO_HOST[described["elem_type"]],
        "box": list(described["block_size"]),
    }


def forms(parameter_types: Sequence[str], metadata: Any) -> dict[int, dict[str, Any]]:
    """How each descriptor among a binary's parameters is passed, by its position."""
    maps, found = _maps(metadata), dict[int, dict[str, Any]]()
    for position, name in enumerate(parameter_types):
        if is_descriptor_type(name):
            rank = name.partition("]")[0].count(",") + 1  # as in "tensordesc<fp32[16, 32]>"
            form = {"rank": rank, "may_round": hasattr(TensorDescriptor, "round_f32_to_tf32")}
            found[position] = form | (_map_fields(maps[len(found)]) if maps else {})
    return found


def encodings(parameter_types: Sequence[str], metadata: Any) -> bytes:
    """An `Encoding` of launch/csrc/native.h for each descriptor."""
    records = []
    for index, (position, form) in enumerate(forms(parameter_types, metadata).items()):
        box = form.pop("box", [])
        fields = [position - index, *form.values(), *box]
        records.append(struct.pack(f"{len(fields)}i", *fields).ljust(4 * (8 + _MAX_RANK), b"\0"))
    return b"".join(records)
