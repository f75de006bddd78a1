"""`quant.Linear.weight`, which libraries such as PEFT read for a layer's shape and device."""

from typing import Any, NoReturn

import torch

from ferrule.errors import UnsupportedError
from ferrule.lowbit.checkpoint_schema import OWNER
from ferrule.torch_api.tensor_kinds import make_wrapper_subclass


def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedError(
        f"{OWNER}: the weight is packed and frozen, so it has only a shape and a device. `dequantize()` gives its "
        "values. To merge an adapter, load it on the plain model."
    )


class WeightStandIn(torch.Tensor):
    """A tensor without values. A dequantized copy would swallow writes, such as the merge of an adapter."""

    _is_hf_initialized = True  # or transformers would try to draw it at random
    data: Any = property(_refuse, _refuse)

    def __new__(cls, shape: tuple[int, ...], packed: torch.Tensor) -> Any:
        return make_wrapper_subclass(cls, shape, dtype=packed.dtype, device=packed.device)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a packed {list(self.shape)} weight on {self.device}>"
