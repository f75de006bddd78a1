"""The parts of the suite `serving` for a decoder layer's small operators: norms, gated activations and RoPE."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.device import bytes_per_us
from benchmarks.host import call_medians
from benchmarks.peers import flashinfer
from benchmarks.replays import replay_medians
from benchmarks.session import Session
from ferrule import attention
from ferrule.compat import flashinfer as ours

DEVICE = "cuda"
TOKENS = (1, 16, 256, 8192)
HEADS, DIMS, PAGE, POSITIONS, THETA, EPS = (32, 8, 8), 128, 16, 32768, 5e5, 1e-6
TOLERANCE = 0.01


class Case(NamedTuple):
    name: str
    make: Callable[[int], tuple]  # the operands for this many tokens
    call: Callable[..., Sequence[Tensor]]  # takes the library and the operands, and gives the results
    eager: Callable[..., Sequence[Tensor]]
    elements: int  # that a token reads and writes
    fused: Callable[..., Sequence[Tensor]] | None = None  # ferrule's call, where FlashInfer has none like it


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def _qkv(tokens: int) -> tuple[Tensor, ...]:
    return _noise(tokens, sum(HEADS), DIMS).split(HEADS, 1)


def _norm_cases(width: int) -> list[Case]:
    return [
        Case(
            f"rmsnorm of {width}",
            lambda tokens: (_noise(tokens, width), _noise(width)),
            lambda library, x, weight: [library.rmsnorm(x, weight, EPS)],
            lambda x, weight: [_norm(x, weight)],
            2 * width,
        ),
        Case(
            f"fused_add_rmsnorm of {width}",
            lambda tokens: (_noise(tokens, width), _noise(tokens, width), _noise(width)),
            lambda library, x, residual, weight: library.fused_add_rmsnorm(x, residual, weight, EPS) or [x, residual],
            lambda x, residual, weight: [_norm(residual.add_(x), weight), residual],
            4 * width,
        ),
    ]


def _gated_case(width: int) -> Case:
    return Case(
        f"silu_and_mul to {width}",
        lambda tokens: (_noise(tokens, 2 * width),),
        lambda library, x: [library.silu_and_mul(x)],
        lambda x: [functional.silu(x[:, :width]) * x[:, width:]],
        3 * width,
    )


_HEAD_NORM = Case(
    f"rmsnorm of {HEADS[0]} heads, in place",
    lambda tokens: (_qkv(tokens)[0], _noise(DIMS)),
    lambda library, q, weight: [library.rmsnorm(q, weight, EPS, out=q)],
    lambda q, weight: [_norm(q, weight)],
    2 * HEADS[0] * DIMS,
)


@functools.cache
def _table(**scaling: object) -> Tensor:
    return attention.rope_cos_sin_cache(DIMS, POSITIONS, {"rope_theta": THETA, **scaling}, DEVICE)


def _rotated(places: Tensor, *heads: Tensor, **scaling: object) -> list[Tensor]:
    cos, sin = _table(**scaling)[places, None].chunk(2, -1)
    halves = (each.chunk(2, -1) for each in heads)
    return [torch.cat([x * cos - y * sin, y * cos + x * sin], -1).bfloat16() for x, y in halves]


def _rope_operands(tokens: int) -> tuple[Tensor, ...]:
    return torch.randint(POSITIONS, (tokens,), device=DEVICE, dtype=torch.int32), *_qkv(tokens)[:2]


def _flat_rope_operands(tokens: int) -> tuple[Tensor, ...]:
    places, q, k = _rope_operands(tokens)
    return places, q.flatten(1), k.flatten(1)


def _from_cache(library: ModuleType, places: Tensor, q: Tensor, k: Tensor) -> list[Tensor]:
    library.apply_rope_with_cos_sin_cache_inplace(places, q, k, DIMS, _table())
    return [q, k]


class _Step(NamedTuple):
    """One request's tokens, from position 0, in pages that lie in order. So a token's slot is its position."""

    q: Tensor
    k: Tensor
    v: Tensor
    weight: Tensor
    places: Tensor
    caches: tuple[Tensor, ...]
    requests: Tensor
    paging: tuple[Tensor, ...]

    def results(self, q: Tensor) -> list[Tensor]:
        return [q, *self.caches]

    def fused(self) -> list[Tensor]:
        operands = self.q, self.k, self.v, self.places, _table(), *self.caches, self.places
        return self.results(attention.rope_and_append(*operands, q_weight=self.weight, k_weight=self.weight, eps=EPS))

    def eager(self) -> list[Tensor]:
        q, k = _rotated(self.places, _norm(self.q, self.weight), _norm(self.k, self.weight))
        for cache, tokens in zip(self.caches, (k, self.v), strict=True):
            cache.flatten(0, 1)[self.places] = tokens
        return self.results(q)


def _step(tokens: int) -> tuple[_Step]:
    pages, places = -(-tokens // PAGE), torch.arange(tokens, device=DEVICE, dtype=torch.int32)
    paging = places[:pages], places.new_tensor([0, pages]), places.new_tensor([(tokens - 1) % PAGE + 1])
    caches = _noise(2, pages, PAGE, HEADS[1], DIMS).zero_().unbind()
    return (_Step(*_qkv(tokens), _noise(DIMS), places, caches, torch.zeros_like(places), paging),)


def _in_four_launches(library: ModuleType, step: _Step) -> list[Tensor]:
    for heads in (step.q, step.k):
        library.rmsnorm(heads, step.weight, EPS, out=heads)
    _from_cache(library, step.places, step.q.flatten(1), step.k.flatten(1))
    library.append_paged_kv_cache(step.k, step.v, step.requests, step.places, step.caches, *step.paging)
    return step.results(step.q)


_LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_ROTATED = 2 * sum(HEADS[:2]) * DIMS
NORMS = [*_norm_cases(4096), *_norm_cases(1024), _HEAD_NORM, _gated_case(14336), _gated_case(3072)]
ROPES = [
    Case(
        "RoPE from a cache, in place",
        _flat_rope_operands,
        _from_cache,
        lambda places, *flat: _rotated(places, *(each.unflatten(1, (-1, DIMS)) for each in flat)),
        _ROTATED,
    ),
    Case(
        "Llama 3's RoPE",
        _rope_operands,
        lambda library, places, q, k: library.apply_llama31_rope_pos_ids(q, k, places),
        functools.partial(_rotated, rope_type="llama3", **_LLAMA3),
        _ROTATED,
    ),
    Case("head norms, RoPE and append", _step, _in_four_launches, _Step.eager, 2 * sum(HEADS) * DIMS, _Step.fused),
]


def _checked(session: Session, case: Case, tokens: int) -> dict[str, Callable]:
    def results(function: Callable) -> list[Tensor]:
        torch.manual_seed(0)
        return [each.flatten().float() for each in function(*case.make(tokens))]

    contenders, right = {"ferrule": case.fused or functools.partial(case.call, ours)}, results(case.eager)
    if peer := flashinfer(session):
        contenders["flashinfer"] = functools.partial(case.call, peer)
    for name, function in contenders.items():
        error = max((found - each).norm() / each.norm() for found, each in zip(results(function), right, strict=True))
        if not error < TOLERANCE:
            raise AssertionError(f"{name} is off by {error:.3g} of eager's result")
    return contenders | ({"eager": case.eager} if session.peers else {})


def _measure(cases: list[Case], session: Session) -> None:
    for case in cases:
        for tokens in TOKENS:
            with session.attempt(name := f"{case.name}, {tokens} tokens"):
                contenders = _checked(session, case, tokens)
                times = replay_medians(contenders, [case.make(tokens) for _ in range(16 if tokens <= 256 else 2)])
                floor = 2 * tokens * case.elements / bytes_per_us() if tokens > 256 else None
                session.row(name, "us", times.pop("ferrule"), floor=floor, peers=times)
                if tokens == 1:
                    operands = case.make(tokens)
                    contenders.pop("eager", None)
                    times = call_medians({who: functools.partial(call, *operands) for who, call in contenders.items()})
                    session.row(f"host, {case.name}", "us", times.pop("ferrule"), peers=times)


PARTS = {"norms and activations": functools.partial(_measure, NORMS), "RoPE": functools.partial(_measure, ROPES)}
