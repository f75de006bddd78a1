"""Times the GPU's share of calls that are bound by memory, and finds their floor."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.config
from triton.testing import do_bench

ROUNDS = 3
MILLISECONDS = 20
COPIED_BYTES = 2**31


def device_us(call: Callable, milliseconds: float = MILLISECONDS) -> float:
    return 1e3 * do_bench(call, warmup=milliseconds / 4, rep=milliseconds, return_mode="median")


@functools.cache
def bytes_per_us() -> float:
    """The rate of a large copy, counting what it reads and what it writes."""
    source = torch.randn(COPIED_BYTES // 4, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return 2 * COPIED_BYTES / statistics.median(device_us(copy) for _ in range(ROUNDS))


def floor_us(inputs: tuple, result: torch.Tensor) -> float:
    return sum(tensor.numel() * tensor.element_size() for tensor in (*inputs, result)) / bytes_per_us()


def device_medians(contenders: dict[str, Callable], inputs: tuple) -> dict[str, float]:
    """Microseconds for each call. The contenders take turns."""
    rounds = [
        {name: device_us(functools.partial(function, *inputs)) for name, function in contenders.items()}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def in_a_graph(prepare: Callable[[], Callable]) -> Callable:
    """Replays the call that `prepare` returns, so that nobody is charged for host time. A replay gives its results.

    Both run on one stream, since a backward runs on its forward's.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        (call := prepare())()
    with torch.cuda.graph(graph, stream=stream):
        results = call()

    def replay(_kept_alive: Callable = call) -> Any:
        graph.replay()
        return results

    return replay


def backward_of(function: Callable, inputs: Sequence[torch.Tensor], grad: torch.Tensor) -> Callable:
    """Runs the forward once. The function that it returns runs only the backward."""
    tracked = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    with torch._functorch.config.patch(donated_buffer=False):  # or a compiled backward could run only once
        result, leaves = function(*tracked), [each for each in tracked if each.requires_grad]
        (backward := functools.partial(torch.autograd.grad, result, leaves, grad, retain_graph=True))()
    return backward


def compiled(function: Callable) -> Callable:
    torch._dynamo.reset()  # Each case gets code made for its own sizes.
    return torch.compile(lambda *inputs: function(*inputs), dynamic=False, fullgraph=True)


def summary(ratios: list[float]) -> str:
    """Of times over their floors."""
    mean, rate = statistics.geometric_mean(ratios), bytes_per_us() / 1e6
    return f"geometric mean {mean:.3f}x, worst {max(ratios):.3f}x, of {len(ratios)} cases, at {rate:.2f} TB/s"
