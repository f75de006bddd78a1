"""Part of the suite `reductions`: a whole AdamW step and the gradients' norms, host and device, beside PyTorch's."""

import math
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.device import bytes_per_us
from benchmarks.session import Session
from examples.adamw import AdamW
from ferrule import ops

ROUNDS = 7
STEPS = 10
# It reads the parameter, its gradient and two moments, and writes all but the gradient.
BYTES_PER_ELEMENT = 7 * 4


def transformer(width: int, layers: int = 25) -> list[tuple[int, ...]]:
    """Twelve tensors for each layer: four matrices with their biases, and two norms."""
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [*matrices, *(shape[:1] for shape in matrices), *[(width,)] * 4] * layers


CASES = {"AdamW step, 300 tensors, 315M fp32": transformer(1024), "AdamW step, 300 small tensors": transformer(32)}


class Contender:
    """Takes two sets of gradients in turn, since a training loop's move from step to step."""

    def __init__(self, make, start: list[torch.Tensor], gradients: list[list[torch.Tensor]]) -> None:
        self.params = [x.clone().requires_grad_() for x in start]
        self._optimizer, self._gradients, self._steps = make(self.params), gradients, 0

    def step(self) -> float:
        """The host's seconds in the optimizer."""
        for param, gradient in zip(self.params, self._gradients[self._steps % 2], strict=True):
            param.grad = gradient
        self._steps += 1
        start = time.perf_counter()
        self._optimizer.step()
        return time.perf_counter() - start

    def sample(self) -> tuple[float, float]:
        """Microseconds for each step of a run: until the GPU is done, and on the host alone."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        host = [self.step() for _ in range(STEPS)]
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / STEPS * 1e6, statistics.median(host) * 1e6


def _case(session: Session, label: str, shapes: list[tuple[int, ...]]) -> None:
    start, *gradients = ([torch.randn(shape, device="cuda") for shape in shapes] for _ in range(3))
    contenders = {
        "ferrule": Contender(lambda params: AdamW(params, lr=0.01), start, gradients),
        "eager": Contender(lambda params: torch.optim.AdamW(params, lr=0.01, fused=True), start, gradients),
    }
    for contender in contenders.values():
        for _ in range(3):
            contender.step()
    torch.testing.assert_close(contenders["ferrule"].params, contenders["eager"].params, rtol=1e-5, atol=1e-5)
    if not session.peers:
        del contenders["eager"]

    rounds = [{name: contender.sample() for name, contender in contenders.items()} for _ in range(ROUNDS)]
    wall, host = ({name: statistics.median(each[name][at] for each in rounds) for name in contenders} for at in (0, 1))
    # Tensors that fit in the cache have no floor in memory's bandwidth.
    size = BYTES_PER_ELEMENT * sum(map(math.prod, shapes))
    floor = size / bytes_per_us() if size > torch.cuda.get_device_properties().L2_cache_size else None
    session.row(label, "us", wall.pop("ferrule"), floor=floor, peers=wall)
    session.note(f"{label}, host time", ", ".join(f"{name} {figure:.0f} us" for name, figure in host.items()))


def _adamw(session: Session) -> None:
    for label, shapes in CASES.items():
        with session.attempt(label):
            _case(session, label, shapes)


def _norms_sample(function: Callable, tensors: list[torch.Tensor]) -> tuple[float, float, float]:
    """Microseconds for each call: until the GPU is done, on the host alone, and on the GPU alone."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        function(tensors)
    host = time.perf_counter() - start
    torch.cuda.synchronize()
    wall = time.perf_counter() - start
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10_000_000)  # so that the call is queued before the GPU gets to it
    before.record()
    function(tensors)
    after.record()
    after.synchronize()
    return wall / STEPS * 1e6, host / STEPS * 1e6, before.elapsed_time(after) * 1e3


def _norms(session: Session) -> None:
    with session.attempt(label := "Norms of 300 tensors, 315M fp32"):
        tensors = [torch.randn(shape, device="cuda") for shape in transformer(1024)]
        contenders = {"ferrule": ops._foreach_norm, "eager": torch._foreach_norm}
        torch.testing.assert_close(*(torch.stack(each(tensors)) for each in contenders.values()), rtol=1e-4, atol=0)
        if not session.peers:
            del contenders["eager"]
        rounds = [{name: _norms_sample(each, tensors) for name, each in contenders.items()} for _ in range(ROUNDS)]
        wall, host, device = (
            {name: statistics.median(each[name][at] for each in rounds) for name in contenders} for at in range(3)
        )
        session.row(label, "us", wall.pop("ferrule"), floor=sum(x.nbytes for x in tensors) / bytes_per_us(), peers=wall)
        for side, figures in {"host": host, "device": device}.items():
            session.note(f"{label}, {side} time", ", ".join(f"{name} {us:.0f} us" for name, us in figures.items()))


PARTS = {"adamw": _adamw, "gradient_norms": _norms}
