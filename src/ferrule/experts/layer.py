"""`ferrule.moe`: its checks, and its back end in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ferrule.errors import DimensionError, OperandError
from ferrule.experts.expert_weights import ExpertWeights
from ferrule.experts.gates import TORCH_GATES
from ferrule.experts.token_tiles import launch_layer
from ferrule.gemm.backend_choice import ONE_BINARY
from ferrule.gemm.reference import exact_dtype
from ferrule.op.backward_rules import is_tracked
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.op.plan_cache import RecordedFunction
from ferrule.op.torch_states import is_plain_call
from ferrule.quant.checks import FLOATS, INDICES, check_tensor, chosen
from ferrule.quant.reference import runs_on_torch, uses_torch
from ferrule.settings import current
from ferrule.torch_api.constants import constant_when_traced
from ferrule.torch_api.modes import fp32_precision

# Pairs of a token and an expert are numbered in 32 bits, with room for a tile's padding.
_MOST_PAIRS = 2**30


def _in_torch(out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *layer: Any) -> None:
    """Rounds where the kernels do: after the gate, after the second product, and after the sum."""
    (gate_up, down), (activation, interleaved, _) = ExpertWeights.pair_from(*layer[:3]), layer[3:]
    # BLAS chooses its order of summation by the number of rows. Rounding from float64 hides that.
    experts, dtype = len(down.data), torch.float64 if current().batch_invariant else exact_dtype()
    used, terms = ids.unique().tolist(), x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.float32)
    if used[0] < -1 or used[-1] > experts:
        raise DimensionError(f"moe: the expert ids go from {used[0]} to {used[-1]}, but there are {experts} experts.")
    for expert in set(used) - {-1, experts}:
        token, choice = torch.where(ids == expert)
        both = gate_up.multiply(x[token], expert, dtype)
        gated = TORCH_GATES[activation](*((both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)))
        result = down.multiply(gated.to(x.dtype), expert, dtype).to(x.dtype)
        terms[token, choice] = result * weights[token, choice, None].float()
    out.copy_(terms.sum(1))


def _launch(out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *arguments: Any) -> None:
    gate_up, down, *others, activation, interleaved, allows_tf32, in_torch, one_binary = arguments
    layer = gate_up, down, tuple(others), activation, interleaved, allows_tf32
    if out.numel() == 0:
        return
    if in_torch:
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            _in_torch(out, x, ids, weights, *layer)
    else:
        launch_layer(out, x, ids.contiguous(), weights.contiguous(), *layer, one_binary=one_binary)


_MOE = Handwritten("moe", _launch)


@constant_when_traced
def _allows_tf32() -> bool:
    return bool(fp32_precision("cuda", "matmul") == "tf32")


def _expect(name: str, value: Tensor | ExpertWeights | None, shape: tuple[int, ...], axes: str) -> None:
    if value is not None and value.shape != shape:
        raise OperandError(f"moe: {name!r} has the shape {list(value.shape)}, but must be {axes} = {list(shape)}.")


def _checked(
    x: Tensor, gate_up: Any, down: Any, expert_ids: Tensor, expert_weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, activation: str, interleaved: bool,
) -> tuple[ExpertWeights, ExpertWeights]:  # fmt: skip
    check_tensor("moe", "x", x, FLOATS)
    device = x.device
    first = ExpertWeights.of("gate_up", gate_up, gate_up_bias, x, in_halves=not interleaved)
    second = ExpertWeights.of("down", down, down_bias, x)
    check_tensor("moe", "expert_ids", expert_ids, INDICES, device=device)
    check_tensor("moe", "expert_weights", expert_weights, FLOATS, device=device)
    if (x.ndim, len(second.shape), expert_ids.ndim) != (2, 3, 2) or any(
        n == 0 for n in (*second.shape, expert_ids.shape[1])
    ):
        raise OperandError(
            f"moe: 'x', 'down' and 'expert_ids' have the shapes {list(x.shape)}, {list(second.shape)} and "
            f"{list(expert_ids.shape)}. They must be [tokens, H], [E, H, I] and [tokens, k], and only tokens may be 0."
        )
    (tokens, hidden), (experts, _, intermediate), top_k = x.shape, second.shape, expert_ids.shape[1]
    _expect("down", second, (experts, hidden, intermediate), "[E, H, I]")
    _expect("gate_up", first, (experts, 2 * intermediate, hidden), "[E, 2I, H]")
    _expect("expert_ids", expert_ids, (tokens, top_k), "[tokens, k]")
    _expect("expert_weights", expert_weights, (tokens, top_k), "[tokens, k]")
    _expect("gate_up_bias", first.bias, (experts, 2 * intermediate), "[E, 2I]")
    _expect("down_bias", second.bias, (experts, hidden), "[E, H]")
    if expert_ids.numel() > _MOST_PAIRS:
        raise OperandError(f"moe: tokens * k is {expert_ids.numel()}, over the limit of 2**30. Split the tokens.")
    chosen("moe", "activation", activation, TORCH_GATES)
    return first, second


def _checked_output(x: Tensor, *others: Any) -> Tensor:
    _checked(x, *others)
    return x.new_empty(x.shape)


_CHECKED_OUTPUT = RecordedFunction("moe", _checked_output, 9)
_UNQUANTIZED = tuple(ExpertWeights._field_defaults.values())


def _is_direct(tensors: tuple[Any, ...]) -> bool:
    """Whether the call needs nothing of `Handwritten`. Then its checks are replayed too, not run in Python."""
    if is_dynamo_compiling() or not is_plain_call(tensors) or is_tracked(tensors):
        return False
    return not (tensors[0].is_meta or runs_on_torch(tensors[0]) or tensors[0].numel() == 0)


def moe(
    x: Tensor,
    gate_up: Tensor | torch.nn.Module,
    down: Tensor | torch.nn.Module,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    backend: str = "auto",
) -> Tensor:
    """For each token of x, [tokens, H], the weighted sum of its experts' gated MLPs.

    gate_up, down               [E, 2I, H] and [E, H, I], with any strides, or `quant.Linear` weights of experts
    gate_up_bias, down_bias     [E, 2I] and [E, H]
    expert_ids, expert_weights  [tokens, k], as from `moe_route`. The ids -1 and E mean no expert
    activation                  "silu", "gelu", "gelu_tanh", or gpt-oss's "clamped_swiglu"
    interleaved                 gate and up rows alternate. By default the gate's I rows come first
    backend                     "auto", "triton" or "torch"
    """
    arguments = x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias, activation, bool(interleaved)
    if backend == "auto" and _is_direct(arguments[:5] + tuple(each for each in arguments[5:7] if each is not None)):
        out: Tensor = _CHECKED_OUTPUT(*arguments)
        others = gate_up_bias, *_UNQUANTIZED, down_bias, *_UNQUANTIZED
        routes, options = (expert_ids.contiguous(), expert_weights.contiguous()), (*arguments[7:], _allows_tf32())
        launch_layer(out, x, *routes, gate_up, down, others, *options, one_binary=False)
        return out
    first, second = _checked(*arguments)
    layer = first.data, second.data, *first[1:], *second[1:], activation, bool(interleaved), _allows_tf32()
    in_torch = uses_torch("moe", "auto" if backend == ONE_BINARY else backend, x)
    return _MOE([New(x.shape, x.dtype)], x, expert_ids, expert_weights, *layer, in_torch, backend == ONE_BINARY)[0]
