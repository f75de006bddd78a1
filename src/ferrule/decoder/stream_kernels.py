"""The work on each token between the matmuls: the embedding, the residual's sum and norm, and the gate.

No launch's binary depends on the number of tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ferrule import ops
from ferrule.decoder.overlapping import launch_options, release_next, wait_for_previous
from ferrule.decoder.parts import Architecture, Norm
from ferrule.experts.gates import TORCH_GATES, apply_gate
from ferrule.kernel.decorators import jit
from ferrule.quant.reference import runs_on_torch
from ferrule.settings import current
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_GATE_BLOCK = 2048


def widened(x: Tensor) -> Tensor:
    """PyTorch's last bits on the CPU depend on an element's place in its tensor. Rounding from float64 hides that."""
    return x.double() if current().batch_invariant and x.is_cpu else x.float()


def _row_tile(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@jit(do_not_specialize=["advance"])
def embed_tokens(
    hidden: tl.tensor, cos_sin: tl.tuple, tokens: tl.tensor, positions: tl.tensor, table: tl.tensor, scale: tl.tensor,
    frequencies: tl.tuple, MAGNITUDES: tl.constexpr, advance: tl.int32, VOCABULARY: tl.constexpr, PAIRS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    release_next(PDL)
    row, columns, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, PAIR_BLOCK)
    token, position = tl.load(tokens + row), tl.load(positions + row)
    is_known = (token >= 0) & (token < VOCABULARY)
    x = tl.load(table + token * WIDTH + columns, is_known & (columns < WIDTH), float("nan"))
    if scale is not None:
        x = x.to(tl.float32) * tl.load(scale).to(x.dtype).to(tl.float32)
    tl.store(hidden + row * WIDTH + columns, x, columns < WIDTH)
    for at in tl.static_range(len(frequencies)):
        angles = position.to(tl.float32) * tl.load(frequencies[at] + pairs, pairs < PAIRS, 0).to(tl.float32)
        tl.store(cos_sin[at] + 2 * row * PAIRS + pairs, tl.cos(angles) * MAGNITUDES[at], pairs < PAIRS)
        tl.store(cos_sin[at] + (2 * row + 1) * PAIRS + pairs, tl.sin(angles) * MAGNITUDES[at], pairs < PAIRS)
    tl.debug_barrier()  # every warp has read the position
    tl.store(positions + row, position + 1, advance != 0)


def embed(model: Architecture, tokens: Tensor, positions: Tensor, advance: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The embeddings, and for each RoPE the tokens' cosines then sines. `advance` then adds 1 to the positions."""
    (vocabulary, width), count, scale = model.embedding.shape, len(tokens), model.embedding_scale
    if runs_on_torch(tokens):
        angles = [(widened(positions[:, None] * rope.frequencies.float()), rope.magnitude) for rope in model.ropes]
        tables = tuple(torch.cat([each.cos(), each.sin()], 1).float() * magnitude for each, magnitude in angles)
        positions += advance
        hidden = F.embedding(tokens, model.embedding)
        return hidden if scale is None else hidden * scale.to(model.dtype), tables
    hidden, pairs = tokens.new_empty((count, width), dtype=model.dtype), model.head_dim // 2
    tables = tuple(tokens.new_empty((count, model.head_dim), dtype=torch.float32) for _ in model.ropes)
    embed_tokens[(count,)](
        *(hidden, tables, tokens, positions, model.embedding, scale, *zip(*model.ropes, strict=True), int(advance)),
        *(vocabulary, pairs, next_power_of_2(pairs)),
        **_row_tile(width),
        **launch_options(tokens.device, is_first=True),
    )
    return hidden, tables


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, SHIFT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * (weight.to(tl.float32) + SHIFT)


@jit
def add_and_norm_rows(
    out: tl.tensor, hidden: tl.tensor, weight: tl.tensor, eps: tl.tensor, update: tl.tensor, update_weight: tl.tensor,
    update_eps: tl.tensor, SPLITS: tl.constexpr, SHIFT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    release_next(PDL)
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    factors = tl.load(weight + columns, inside, 0)
    if update_weight is not None:
        update_factors = tl.load(update_weight + columns, inside, 0)
    wait_for_previous(PDL)
    x = tl.load(hidden + at, inside, 0)
    if update is not None:
        added = tl.load(update + at, inside, 0).to(tl.float32)
        for split in tl.static_range(1, SPLITS):
            added += tl.load(update + tl.num_programs(0).to(tl.int64) * split * WIDTH + at, inside, 0)
        if update_weight is not None:
            added = _normed(added, update_factors, update_eps, SHIFT, WIDTH)
        x = (x.to(tl.float32) + added).to(x.dtype)
    normed = _normed(x.to(tl.float32), factors, eps, SHIFT, WIDTH)
    if update is not None:  # after the sum's barrier, since threads may share an element
        tl.store(hidden + at, x, inside)
    tl.store(out + at, normed, inside)


def norm_on_cpu(x: Tensor, norm: Norm) -> Tensor:
    """Halide's compiles take seconds, and the matmuls take most of a step, so it runs only when asked for."""
    wide, rms_norm = widened(x), ops.rms_norm if current().cpu_backend == "halide" else F.rms_norm
    return rms_norm(wide, x.shape[-1:], norm.weight.to(wide.dtype) + norm.shift, norm.eps).to(x.dtype)


def add_and_norm(hidden: Tensor, norm: Norm, update: Tensor | None, update_norm: Norm | None) -> Tensor:
    """Adds any `update` to `hidden` in place, after the update's own norm if it has one. Returns the sum's norm.

    For the kernel, `update` may also be the splits of a matmul, [splits, rows, width].
    """
    if runs_on_torch(hidden):
        if update is not None:
            hidden += update if update_norm is None else norm_on_cpu(update, update_norm)
        return norm_on_cpu(hidden, norm)
    out, of_update = hidden.new_empty(hidden.shape), update_norm[:2] if update_norm else (None, None)
    splits = update.shape[0] if update is not None and update.ndim == 3 else 1
    add_and_norm_rows[(len(hidden),)](
        *(out, hidden, norm.weight, norm.eps, update, *of_update, splits, norm.shift),
        **_row_tile(hidden.shape[1]),
        **launch_options(hidden.device),
    )
    return out


@jit
def gate_rows(
    out: tl.tensor, gates: tl.tensor, ups: tl.tensor, stride: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    release_next(PDL)
    wait_for_previous(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * stride + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(ups + row * stride + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, apply_gate(gate, up, ACTIVATION), columns < WIDTH)


def gated(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    """The two have the same strides."""
    if runs_on_torch(gates):
        halves = (widened(gates), widened(ups)) if current().batch_invariant else (gates, ups)
        result: Tensor = TORCH_GATES[activation](*halves)
        return result.to(gates.dtype)
    out, (rows, width) = gates.new_empty(gates.shape), gates.shape
    gate_rows[rows, cdiv(width, _GATE_BLOCK)](
        out, gates, ups, gates.stride(0), activation, width, _GATE_BLOCK, **launch_options(gates.device)
    )
    return out
