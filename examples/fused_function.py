"""Fuse a function of plain PyTorch, forward and backward. It runs on a GPU, or else on the CPU.

python examples/fused_function.py
"""

import time

import torch
from torch.utils.benchmark import Timer

import ferrule


def bias_gelu(x, bias):
    y = x + bias
    return 0.5 * y * (1 + torch.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


def milliseconds(call):
    return 1e3 * Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads()).blocked_autorange().median


def main():
    device, rows = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 512)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in [(rows, 4096), 4096]]
    upstream = torch.randn(rows, 4096, device=device)

    def step(function):
        result = function(*inputs)
        return result, *torch.autograd.grad(result, inputs, upstream)

    fused = ferrule.fuse(bias_gelu)
    start = time.perf_counter()
    results = step(fused)
    print(f"Bias and GELU on {device}: the first fused call took {time.perf_counter() - start:.1f} s.")
    torch.testing.assert_close(results, step(bias_gelu), rtol=1e-3, atol=1e-3)
    eager, ours = milliseconds(lambda: step(bias_gelu)), milliseconds(lambda: step(fused))
    print(f"Forward and backward: PyTorch {eager:.2f} ms, ferrule {ours:.2f} ms. Results and gradients agree.")


if __name__ == "__main__":
    main()
