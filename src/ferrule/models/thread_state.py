"""What this thread is doing with accelerated models."""

import threading
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Call:
    """One forward of a model."""

    routed: bool = False  # whether any part ran on ferrule
    reasons: set[str] = field(default_factory=set)  # why other parts did not
    head: Any = None  # the linear layer whose logits are to be deferred
    logits: list[Any] = field(default_factory=list)  # a `Projection` for each call of the head
    empty_caches: dict[int, bool] = field(default_factory=dict)  # by id, as the first layer found them


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.is_generating = False
        self.is_in_fused_layer = False


thread = _Thread()
