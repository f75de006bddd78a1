"""An activation, written once as a scalar Triton function, on CPU tensors: no GPU is needed.

python examples/activation.py
"""

import time
import timeit

import torch
import triton

import ferrule
from ferrule import math as fm


@ferrule.pointwise
@triton.jit
def bias_gelu(x, bias):
    y = x + bias
    return 0.5 * y * (1 + fm.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


def eager_bias_gelu(x, bias):
    y = x + bias
    return 0.5 * y * (1 + torch.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


def main():
    x, bias = torch.randn(512, 2048), torch.randn(2048)
    print(f"bias_gelu on the CPU, with {torch.get_num_threads()} thread(s)\n{bias_gelu.explain(x, bias)}")
    start = time.perf_counter()
    result = bias_gelu(x, bias)
    print(f"first call: {time.perf_counter() - start:.2f} s")
    torch.testing.assert_close(result, eager_bias_gelu(x, bias))
    ours, eager = (
        min(timeit.repeat(lambda f=f: f(x, bias), number=1, repeat=10)) for f in (bias_gelu, eager_bias_gelu)
    )
    print(f"ferrule {1e3 * ours:.2f} ms, eager PyTorch {1e3 * eager:.2f} ms, and the results agree.")


if __name__ == "__main__":
    main()
