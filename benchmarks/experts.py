"""The part `experts` of the suite `serving`: a layer in Qwen3-30B-A3B's shape, beside transformers' grouped path."""

import functools
import importlib.util
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

import ferrule
from benchmarks.device import bytes_per_us
from benchmarks.host import call_medians
from benchmarks.replays import replay_medians
from benchmarks.session import Session

DEVICE = "cuda"
EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
TOKENS = (1, 4, 16, 64, 512, 4096)
# Calls alternate between two layers, so that none finds its weights in L2.
_LAYERS, _CALLS = 2, 8


def _random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).mul_(scale)


def _layer() -> tuple[Tensor, Tensor]:
    gate_up = _random(EXPERTS, 2 * INTERMEDIATE, HIDDEN, scale=HIDDEN**-0.5)
    return gate_up, _random(EXPERTS, HIDDEN, INTERMEDIATE, scale=INTERMEDIATE**-0.5)


def _route(logits: Tensor) -> tuple[Tensor, Tensor]:
    return ferrule.moe_route(logits, TOP_K, renormalize=True)


def _route_eagerly(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(1, dtype=torch.float32).topk(TOP_K)
    return ids, weights / weights.sum(1, keepdim=True)


def _call(tokens: int, layer: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    ids, weights = _route_eagerly(_random(tokens, EXPERTS))
    return _random(tokens, HIDDEN), *layer, ids, weights.bfloat16()


def _gate(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


@functools.lru_cache(maxsize=_LAYERS)
def _module(gate_up: Tensor, down: Tensor) -> torch.nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": INTERMEDIATE}
    with torch.device("meta"):
        module = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))
    module.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
    return module.requires_grad_(False)


def _by_transformers(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return _module(gate_up, down)(x, ids, weights)


def _expected(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        token, choice = torch.where(ids == expert)
        result = _gate(x[token].float() @ gate_up[expert].float().T) @ down[expert].float().T
        total[token] += result * weights[token, choice, None]
    return total


def _contenders(session: Session, arguments: tuple[Tensor, ...]) -> dict[str, Callable]:
    """Those whose result is right."""
    expected, contenders = _expected(*arguments), {"ferrule": ferrule.moe}
    for _ in range(2):  # The second call takes the path that is timed.
        torch.testing.assert_close(ferrule.moe(*arguments).float(), expected, rtol=2**-7, atol=2**-7)
    if session.peers and importlib.util.find_spec("transformers"):
        with session.attempt("experts, eager"):
            torch.testing.assert_close(_by_transformers(*arguments).float(), expected, rtol=2**-5, atol=2**-5)
            contenders["eager"] = _by_transformers
    return contenders


def _experts(session: Session) -> None:
    layers = [_layer() for _ in range(_LAYERS)]
    for tokens in TOKENS:
        with session.attempt(case := f"experts of Qwen3-30B-A3B, {tokens} tokens"):
            calls = [_call(tokens, layer) for layer in itertools.islice(itertools.cycle(layers), _CALLS)]
            times = replay_medians(contenders := _contenders(session, calls[0]), calls)
            in_use = sum(len(ids.unique()) for *_, ids, _ in calls) / len(calls)
            floor = in_use * sum(each[0].nbytes for each in layers[0]) / bytes_per_us()
            # With more tokens, the tensor cores are the limit.
            session.row(case, "us", times.pop("ferrule"), floor=floor if tokens <= 512 else None, peers=times)
            if tokens == 1:
                times = call_medians({name: functools.partial(each, *calls[0]) for name, each in contenders.items()})
                session.row(f"{case}, without a graph", "us", times.pop("ferrule"), peers=times)
    _module.cache_clear()


def _routing(session: Session) -> None:
    for tokens in (1, 4096):
        calls = [(_random(tokens, EXPERTS),) for _ in range(_CALLS)]
        torch.testing.assert_close(_route(*calls[0])[1], _route_eagerly(*calls[0])[1])
        times = replay_medians({"ferrule": _route, **({"eager": _route_eagerly} if session.peers else {})}, calls)
        session.row(
            f"routing to {TOP_K} of {EXPERTS} experts, {tokens} tokens", "us", times.pop("ferrule"), peers=times
        )


PARTS = {"experts": _experts, "routing to experts": _routing}
