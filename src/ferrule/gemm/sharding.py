"""The DTensor sharding rule of matmul."""

from typing import Any

import torch

from ferrule.errors import OperandError
from ferrule.gemm.inference import GemmOptions, GemmResult
from ferrule.op.sharding import Axes, Labels, broadcast_labels


def axes_of(options: GemmOptions, inputs: dict[str, Any], result: GemmResult, is_linear: bool) -> Axes:
    """K may be sharded only if the call `is_linear`: a bias or an epilogue needs the complete accumulator."""
    if options.packing or options.quantization or inputs["offsets"] is not None:
        raise OperandError(
            "matmul: quantized weights and offsets take no DTensor. Pass each rank's part, from .to_local()."
        )
    a, b = inputs["a"], inputs["b"]
    batch, inner = tuple(range(len(result.batch))), "K" if is_linear else None
    out = (*batch, *("M",) * (a.ndim > 1), *("N",) * (b.ndim > 1))

    def of_matrix(x: torch.Tensor, last: Labels) -> Labels:
        return (*broadcast_labels(x.shape[:-2], result.batch, batch), *last) if x.ndim > 1 else (inner,)

    def labels(name: str, x: Any) -> Labels:
        if not isinstance(x, torch.Tensor):
            return ()
        if name in ("a", "b"):
            return of_matrix(x, ("M", inner) if name == "a" else (inner, "N"))
        if name in ("scale_a", "scale_b"):
            return broadcast_labels(x.shape, (*result.batch, result.M, result.N), (*batch, "M", "N"))
        return broadcast_labels(x.shape, result.shape, out)

    return Axes([labels(*each) for each in inputs.items()], [out], [result.shape], ["K"])
