"""The conversions that `torch.autocast` makes before PyTorch's own operators."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

# Cast to autocast's dtype, to float32, or to float32 if any argument is float32.
Policy = Literal["lower", "float32", "widest"]


def _is_eligible(value: Any, device_type: str) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.device.type == device_type
        and value.dtype in (torch.float16, torch.bfloat16, torch.float32)
    )


def converted(policy: Policy, device_type: str, values: Sequence[Any]) -> list[Any]:
    """The values, cast by the policy if autocast is on for this device type."""
    if not torch.is_autocast_enabled(device_type):
        return list(values)
    if policy == "widest" and not any(_is_eligible(x, device_type) and x.dtype == torch.float32 for x in values):
        return list(values)
    dtype = torch.get_autocast_dtype(device_type) if policy == "lower" else torch.float32
    return [each.to(dtype) if _is_eligible(each, device_type) else each for each in values]
