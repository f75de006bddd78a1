"""Programmatic dependent launch (PDL): a kernel starts while the one before it in the stream is still finishing.

Every generated entry point takes the constexpr `PDL`, and then waits for that kernel before it touches memory. So it
can neither read too soon nor overwrite too soon. It does not release its own successor early, since another library's
kernel may read its weights or page tables before it waits.
"""

from typing import Any

import torch

from ferrule.hardware import properties


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda" and "pdl" in properties.device(device).features


def options(device: torch.device) -> dict[str, Any]:
    """The keywords of a launch that starts early where it can."""
    return {"PDL": True, "launch_pdl": True} if is_supported(device) else {}
