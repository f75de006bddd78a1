"""Programmatic dependent launch (PDL): a kernel starts while the one before it in the stream is still finishing.

Every generated entry point takes the constexpr `PDL`, and then waits for that kernel before it touches memory. So it
can neither read too soon nor overwrite too soon. It does not release its own successor early, since another library's
kernel may read its weights or page tables before it waits.
"""

from collections.abc import Container
from typing import Any

import torch

from ferrule.hardware import properties

_EARLY = {"PDL": True, "launch_pdl": True}


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda" and "pdl" in properties.device(device).features


def options(device: torch.device) -> dict[str, Any]:
    """The keywords of a launch that starts early where it can."""
    return dict(_EARLY) if is_supported(device) else {}


def adapted(keywords: dict[str, Any], features: Container[str]) -> dict[str, Any]:
    """A recorded launch's keywords, as they would be on a GPU with these features."""
    if "pdl" in features or any(keywords.get(name) is not True for name in _EARLY):
        return keywords
    return {name: value for name, value in keywords.items() if name not in _EARLY}
