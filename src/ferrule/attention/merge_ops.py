"""Merging attention states. A state is an output over some keys, with its LSE in base 2."""

import math
from typing import Any

import torch

from ferrule.attention.backend_choice import by_device
from ferrule.attention.merge_kernels import merge_pair, merge_stack
from ferrule.attention.online_softmax import FP_FUSION
from ferrule.attention.tensor_checks import expect, floats, require_writable
from ferrule.backends.dispatcher import dispatch
from ferrule.errors import OperandError
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.triton_api.host_math import cdiv, next_power_of_2

State = tuple[torch.Tensor, torch.Tensor]
_MAX_PAIR_DIM = 8192


@dispatch(rank=by_device)
def _stack(out: torch.Tensor, lse: torch.Tensor, v: torch.Tensor, s: torch.Tensor) -> None: ...


@dispatch(rank=by_device)
def _pair(out: torch.Tensor, lse: torch.Tensor, states: tuple[torch.Tensor, ...], mask: Any) -> None: ...


@_stack.register("triton")
def _stack_by_kernel(out: torch.Tensor, lse: torch.Tensor, v: torch.Tensor, s: torch.Tensor) -> None:
    _, parts, heads, dims = v.shape
    columns = min(next_power_of_2(dims), 256)
    merge_stack[lse.numel(), cdiv(dims, columns)](
        out, lse, v.contiguous(), s.contiguous(), parts, heads, dims, columns, num_warps=2, **FP_FUSION
    )


@_stack.register("torch")
def _stack_in_torch(out: torch.Tensor, lse: torch.Tensor, v: torch.Tensor, s: torch.Tensor) -> None:
    row_max = torch.nn.functional.pad(s, (0, 0, 0, 1), value=-math.inf).amax(1, keepdim=True).nan_to_num(neginf=0.0)
    weights = (s - row_max).exp2()
    row_sum = weights.sum(1)
    acc = torch.where(s[..., None] == -math.inf, 0, weights[..., None] * v).sum(1)
    out.copy_(acc / row_sum.masked_fill(row_sum == 0, 1)[..., None])
    lse.copy_(row_max[:, 0] + row_sum.log2())


@_pair.register("triton")
def _pair_by_kernel(out: torch.Tensor, lse: torch.Tensor, states: tuple[torch.Tensor, ...], mask: Any) -> None:
    _, heads, dims = out.shape
    columns = next_power_of_2(dims)
    rows = max(2048 // columns, 1)
    dense = [each if each is None else each.contiguous() for each in (*states, mask)]
    merge_pair[(cdiv(lse.numel(), rows),)](out, lse, *dense, lse.numel(), heads, dims, rows, columns, **FP_FUSION)


@_pair.register("torch")
def _pair_in_torch(out: torch.Tensor, lse: torch.Tensor, states: tuple[torch.Tensor, ...], mask: Any) -> None:
    with torch.autocast(out.device.type, enabled=False):  # under which stack refuses the other 16-bit dtype
        v, s = torch.stack(states[0::2], 1), torch.stack(states[1::2], 1)
    _stack_in_torch(out, lse, v, s)
    if mask is not None:
        out.copy_(torch.where(mask[:, None, None], out, v[:, 0]))
        lse.copy_(torch.where(mask[:, None], lse, s[:, 0]))


def _launch_pair(out: torch.Tensor, lse: torch.Tensor, *arguments: Any) -> None:
    *states, backend = arguments
    _pair(out, lse, tuple(states), None, backend=backend)


def _launch_in_place(v: torch.Tensor, s: torch.Tensor, v_other: Any, s_other: Any, mask: Any, backend: str) -> None:
    dense = v.contiguous(), s.contiguous()
    _pair(*dense, (*dense, v_other, s_other), mask, backend=backend)
    for given, merged in zip((v, s), dense, strict=True):
        if merged is not given:
            given.copy_(merged)


def _launch_stack(out: torch.Tensor, lse: torch.Tensor, v: torch.Tensor, s: torch.Tensor, backend: str) -> None:
    _stack(out, lse, v, s, backend=backend)


_MERGE_PAIR = Handwritten("attention.merge_state", _launch_pair)
_MERGE_IN_PLACE = Handwritten("attention.merge_state_in_place", _launch_in_place, aliasable=lambda output: (output,))
_MERGE_STACK = Handwritten("attention.merge_states", _launch_stack)


def _check_pair(names: tuple[str, ...], v: Any, s: Any, v_other: Any, s_other: Any) -> None:
    if not 0 < floats(names[0], v, 3).shape[2] <= _MAX_PAIR_DIM:
        raise OperandError(
            f"The last axis of {names[0]} must have from 1 to {_MAX_PAIR_DIM} elements, not {v.shape[2]}."
        )
    expect(names[1], s, v.shape[:2], torch.float32, v.device)
    expect(names[2], v_other, v.shape, v.dtype, v.device)
    expect(names[3], s_other, v.shape[:2], torch.float32, v.device)


def merge_state(
    v_a: torch.Tensor, s_a: torch.Tensor, v_b: torch.Tensor, s_b: torch.Tensor, *, backend: str = "auto"
) -> State:
    """The state over both sets of keys. Each v is [tokens, heads, dims], and each s float32 [tokens, heads]."""
    _check_pair(("v_a", "s_a", "v_b", "s_b"), v_a, s_a, v_b, s_b)
    out, lse = _MERGE_PAIR([New(v_a.shape, v_a.dtype), New(s_a.shape, s_a.dtype)], v_a, s_a, v_b, s_b, backend)
    return out, lse


def merge_state_in_place(
    v: torch.Tensor,
    s: torch.Tensor,
    v_other: torch.Tensor,
    s_other: torch.Tensor,
    mask: torch.Tensor | None = None,
    *,
    backend: str = "auto",
) -> None:
    """Merges the other state into v and s, for the tokens where `mask` is true, or for all."""
    _check_pair(("v", "s", "v_other", "s_other"), v, s, v_other, s_other)
    require_writable("v", v)
    require_writable("s", s)
    if mask is not None:
        expect("mask", mask, v.shape[:1], torch.bool, v.device)
    _MERGE_IN_PLACE([v, s], v_other, s_other, mask, backend)


def merge_states(v: torch.Tensor, s: torch.Tensor, *, backend: str = "auto") -> State:
    """Merges along axis 1 of v, [tokens, parts, heads, dims], and of s, float32 [tokens, parts, heads]."""
    tokens, _, heads, dims = floats("v", v, 4).shape
    expect("s", s, v.shape[:3], torch.float32, v.device)
    if not dims:
        raise OperandError("The last axis of v is empty.")
    out, lse = _MERGE_STACK([New((tokens, heads, dims), v.dtype), New((tokens, heads), s.dtype)], v, s, backend)
    return out, lse
