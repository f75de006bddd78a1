"""The part `sampling` of the suite `serving`."""

import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.device import bytes_per_us
from benchmarks.host import call_medians
from benchmarks.peers import flashinfer
from benchmarks.replays import replay_medians
from benchmarks.session import Session
from ferrule import sampling

DEVICE = "cuda"
VOCABULARIES, ROWS = (128_256, 262_144), (1, 16, 256)
TEMPERATURE = 0.8
# FlashInfer cannot read a generator's state during a capture.
_FIXED = {"seed": 1, "offset": 0}


class Case(NamedTuple):
    top_k: int = 0
    top_p: float = 1.0
    from_probs: bool = False
    # Of normal logits. At 4 a few tokens have most of the probability, as with a language model.
    spread: float = 4.0

    def __str__(self) -> str:
        filters = f", top-k {self.top_k}" * (self.top_k > 0) + f", top-p {self.top_p}" * (self.top_p < 1)
        return f"sample from {'flat ' * (self.spread < 4)}{'probs' if self.from_probs else 'logits'}{filters}"

    def input(self, shape: tuple[int, int]) -> Tensor:
        logits = torch.randn(shape, device=DEVICE) * self.spread
        return logits.softmax(1) if self.from_probs else logits

    def ferrule(self, x: Tensor) -> Tensor:
        if self.from_probs:
            return sampling.sample_from_probs(x, self.top_k, self.top_p)
        return sampling.sample(x, TEMPERATURE, self.top_k, self.top_p)

    def flashinfer(self, library: ModuleType, x: Tensor) -> Tensor:
        """As mini-sglang calls it."""
        probs = x if self.from_probs else library.softmax(x, TEMPERATURE)
        if self.top_k:
            return library.top_k_top_p_sampling_from_probs(probs, self.top_k, self.top_p, **_FIXED)
        if self.top_p < 1:
            return library.top_p_sampling_from_probs(probs, self.top_p, **_FIXED)
        return library.sampling_from_probs(probs, **_FIXED)

    def filtered(self, x: Tensor, slack: float = 0.0) -> tuple[Tensor, Tensor | None]:
        """The probabilities that pass the filters, and their tokens if they are no longer in order."""
        probs = x if self.from_probs else (x / TEMPERATURE).softmax(1)
        if self.top_p == 1:
            return probs, None
        probs, tokens = probs.topk(self.top_k) if self.top_k else probs.sort(descending=True)
        return probs * (probs.cumsum(1) - probs < (self.top_p + slack) * probs.sum(1, keepdim=True)), tokens

    def eager(self, x: Tensor) -> Tensor:
        probs, tokens = self.filtered(x)
        chosen = torch.multinomial(probs, 1)
        return (chosen if tokens is None else tokens.gather(1, chosen))[:, 0]

    def check(self, x: Tensor, drawn: Tensor) -> None:
        """Only that each token passes the filters. tests/gpu/test_sampling.py checks the distribution."""
        probs, tokens = self.filtered(x, slack=1e-3)
        probs = probs if tokens is None else torch.zeros_like(x).scatter_(1, tokens, probs)
        assert (probs.gather(1, drawn[:, None].long()) > 0).all()


CASES = [Case(), Case(0, 0.9), Case(0, 0.9, spread=1.0), Case(50, 0.9), Case(0, 0.9, True), Case(50, 0.9, True)]


def _row(session: Session, name: str, contenders: dict, make: Callable, check: Callable, passes: int) -> None:
    """The floor is `passes` times the input's bytes."""
    x, right = make(), {}
    for contender, function in contenders.items() if session.peers else [("ferrule", contenders["ferrule"])]:
        with session.attempt(f"{name}, {contender}"):
            for _ in range(2):  # The second call takes the path that is timed.
                check(x, function(x))
            right[contender] = function
    if "ferrule" in right:
        times = replay_medians(right, [(make(),) for _ in range(8 if len(x) < 256 else 2)])
        session.row(name, "us", times.pop("ferrule"), floor=passes * x.nbytes / bytes_per_us(), peers=times)


def _contenders(case: Case, peer: ModuleType | None) -> dict[str, Callable]:
    theirs = {"flashinfer": functools.partial(case.flashinfer, peer)} if peer else {}
    return {"ferrule": case.ferrule, "eager": case.eager, **theirs}


def _check_softmax(x: Tensor, probs: Tensor) -> None:
    torch.testing.assert_close(probs, (x / TEMPERATURE).softmax(1), rtol=1e-3, atol=1e-9)


def _sampling(session: Session) -> None:
    peer = (library := flashinfer(session)) and library.sampling
    softmaxes = {"ferrule": lambda x: sampling.softmax(x, TEMPERATURE), "eager": lambda x: (x / TEMPERATURE).softmax(1)}
    softmaxes |= {"flashinfer": lambda x: peer.softmax(x, TEMPERATURE)} if peer else {}
    for shape in itertools.product(ROWS, VOCABULARIES):
        for case in CASES:
            make = functools.partial(case.input, shape)
            _row(session, f"{case} {list(shape)}", _contenders(case, peer), make, case.check, 1)
        make = functools.partial(Case().input, shape)
        _row(session, f"softmax with a temperature {list(shape)}", softmaxes, make, _check_softmax, 2)
    case = Case(50, 0.9)
    x, contenders = case.input((1, 1024)), _contenders(case, peer) if session.peers else {"ferrule": case.ferrule}
    times = call_medians({name: functools.partial(function, x) for name, function in contenders.items()})
    session.row(f"host time, {case}", "us", times.pop("ferrule"), peers=times)


PARTS = {"sampling": _sampling}
