"""The three kinds of weight, into one of which every checkpoint is read.

The readers give a weight's parts in a plain order. `repack` turns them into the tensors of a QuantizedWeight, and
`restore` turns those back. Parts that concern the input pass through both.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from ferrule.gemm import repacked
from ferrule.gemm.quantized import BYTES, Quantization
from ferrule.lowbit import nibbles
from ferrule.lowbit.activation_formats import Parts
from ferrule.triton_api.host_math import cdiv

_LEAST_GROUP = 16


@dataclass(frozen=True)
class Weight(ABC):
    shape: tuple[int, ...]  # [N, K], or [experts, N, K]

    @abstractmethod
    def quantization(self, plain: Parts) -> Quantization | None:
        """None for a weight that cannot be repacked."""

    @abstractmethod
    def repack(self, plain: Parts, quantization: Quantization) -> Parts: ...

    @abstractmethod
    def restore(self, parts: Parts, quantization: Quantization) -> Parts:
        """Exact, but the caller gives each part its dtype and shape again."""


@dataclass(frozen=True)
class ByteWeight(Weight):
    """`data` is FP8 or int8 [N, K]. `scales` has a value for each block."""

    block: tuple[int, int] | str  # or "tensor", or "channel"

    def quantization(self, plain: Parts) -> Quantization:
        N, K = self.shape
        return Quantization(BYTES, N, K, *((1, 0) if isinstance(self.block, str) else self.block))

    def repack(self, plain: Parts, quantization: Quantization) -> Parts:
        (N, _), scales = self.shape, plain["scales"]
        # Checkpoints hold power-of-two scales as uint8.
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        if quantization.group:
            return {"data": plain["data"], "scales": scales.reshape(cdiv(N, quantization.block_rows), -1)}
        return {"data": plain["data"], "row_scales": scales.reshape(-1).expand(N)}

    def restore(self, parts: Parts, quantization: Quantization) -> Parts:
        scales = parts["scales"] if quantization.group else parts["row_scales"][: 1 if self.block == "tensor" else None]
        return {"data": parts["data"], "scales": scales}


@dataclass(frozen=True)
class Int4Weight(Weight):
    """(code - zero) * scale, in groups along K.

    data    int32 [N, K / 8], in plain order
    scales  [N, groups]
    zeros   int32 [groups, N / 8], in plain order. Without them every zero is 8
    groups  [K], the group of each input. Without them it is k // group_size

    With activation order, repacking sorts the columns by group. The part `order` then has the input of each column.
    """

    group_size: int

    def _groups(self, device: torch.device) -> torch.Tensor:
        return torch.arange(self.shape[1], device=device) // self.group_size

    def quantization(self, plain: Parts) -> Quantization | None:
        """The kernels' groups divide a step, so a longer group's scale is repeated."""
        N, K = self.shape
        group = repacked.STEP if self.group_size >= K else math.gcd(self.group_size, repacked.STEP)
        groups = plain.get("groups")
        is_even = groups is None or groups.is_meta or bool((groups.sort().values == self._groups(groups.device)).all())
        return Quantization("int4", N, K, 1, group) if is_even and group >= _LEAST_GROUP else None

    def _repeats(self, quantization: Quantization) -> int:
        return int(cdiv(min(self.group_size, self.shape[1]), quantization.group))

    def repack(self, plain: Parts, quantization: Quantization) -> Parts:
        data, groups, count = plain["data"], plain.get("groups"), cdiv(self.shape[1], quantization.group)
        parts = {}
        if groups is not None and not groups.is_meta and not bool((groups[1:] >= groups[:-1]).all()):
            parts["order"] = groups.argsort(stable=True).int()
            data = nibbles.permute(data, parts["order"])
        by_group = {"scales": plain["scales"]}
        if "zeros" in plain:
            by_group["zeros"] = nibbles.unpack(plain["zeros"]).T
        for role, values in by_group.items():
            repeated = values.repeat_interleave(self._repeats(quantization), 1)[:, :count]
            parts[role] = repacked.repack_groups(repeated, quantization.group)
        return {"data": repacked.repack(data.contiguous().view(torch.uint8), is_fp4=False), **parts}

    def restore(self, parts: Parts, quantization: Quantization) -> Parts:
        (N, K), device = self.shape, parts["data"].device
        data = repacked.restore(parts["data"], N, 4 * cdiv(K, 8), is_fp4=False).view(torch.int32)
        plain = {"data": data, "groups": self._groups(device)}
        if "order" in parts:
            inverse = parts["order"].argsort()
            plain = {"data": nibbles.permute(data, inverse), "groups": plain["groups"][inverse]}

        def by_group(role: str) -> torch.Tensor:
            values = repacked.restore_groups(parts[role], quantization.group)
            return values[:, :: self._repeats(quantization)][:, : cdiv(K, self.group_size)]

        if "zeros" in parts:
            plain["zeros"] = nibbles.pack(by_group("zeros")[: 8 * cdiv(N, 8)].T)
        return {**plain, "scales": by_group("scales")[:N]}

    def dequantize(self, plain: Parts) -> torch.Tensor:
        """In fp32, for a weight that cannot be repacked."""
        (N, K), data = self.shape, plain["data"]
        groups = plain["groups"] if "groups" in plain else self._groups(data.device)
        zeros = nibbles.unpack(plain["zeros"])[:, :N].T.index_select(1, groups) if "zeros" in plain else 8
        return nibbles.unpack(data)[:, :K].float().sub_(zeros).mul_(plain["scales"].index_select(1, groups))


@dataclass(frozen=True)
class FP4Weight(Weight):
    """An FP4Tensor's `data`, and its `scales` in the linear layout. NVFP4 also has a `divisor` or a `multiplier`."""

    format: str

    def quantization(self, plain: Parts) -> Quantization:
        N, K = self.shape[-2:]
        return Quantization(self.format, N, K, 1, 16 if self.format == "nvfp4" else 32, "divisor" in plain)

    def repack(self, plain: Parts, quantization: Quantization) -> Parts:
        *stack, N, _ = self.shape

        def rows(role: str) -> torch.Tensor:
            """Each matrix of a stack starts a row tile."""
            matrices = plain[role].view(torch.uint8).reshape(*stack, N, -1)
            return (pad(matrices, (0, 0, 0, padding)) if (padding := -N % repacked.TILE_ROWS) else matrices).flatten(
                0, -2
            )

        data, scales = (
            repacked.repack(rows("data"), is_fp4=True),
            repacked.repack_groups(rows("scales"), quantization.group),
        )
        parts = {"data": data.unflatten(0, (*stack, -1)), "scales": scales.unflatten(0, (*stack, -1))}
        if self.format == "nvfp4":
            parts["row_scales"] = plain["divisor" if quantization.divides else "multiplier"].reshape(1).expand(N)
        return parts

    def restore(self, parts: Parts, quantization: Quantization) -> Parts:
        (*stack, N, K), data = self.shape, parts["data"].flatten(0, -2)
        plain = {
            "data": repacked.restore(data, len(data) * repacked.TILE_ROWS, cdiv(K, 2), is_fp4=True),
            "scales": repacked.restore_groups(parts["scales"].flatten(0, -2), quantization.group),
        }
        plain["scales"] = plain["scales"][:, : cdiv(K, quantization.group)]
        plain = {role: each.unflatten(0, (*stack, -1))[..., :N, :] for role, each in plain.items()}
        if self.format == "nvfp4":
            plain["divisor" if quantization.divides else "multiplier"] = parts["row_scales"][:1]
        return plain
