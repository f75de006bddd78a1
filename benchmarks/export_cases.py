"""What export.cpp launches. Each call is one launch, too small to keep the GPU busy."""

import torch

import ferrule
from benchmarks import launch_kernels
from examples.export import kernels


def _tuned(source):
    kernel = ferrule.autotune([ferrule.Config({"BLOCK": block}) for block in (256, 512)], ["n"])(ferrule.jit(source))

    def launch(*args):
        kernel[lambda meta: (ferrule.cdiv(meta["n"], meta["BLOCK"]),)](*args)

    return launch


def _random(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def _product(a, b, out):
    ferrule.matmul(a, b, out=out)


def _shifted_silu(x, bias, scale, out):
    kernels.shifted_silu(x, bias, scale, out=out)


_HALVES = tuple(_random(64, 64, dtype=torch.float16) for _ in range(2))
_FACTORS = tuple(_random(*shape, dtype=torch.bfloat16) for shape in ((16, 128), (128, 64), (16, 64)))
_OPERANDS = _random(8, 256), _random(256), 0.125, _random(8, 256)
# By name: the case, the function and its arguments.
CASES = {
    "add": ("4 arguments, tuned", _tuned(launch_kernels.add), launch_kernels.four_arguments().args),
    "blend": ("20 arguments, tuned", _tuned(launch_kernels.blend), launch_kernels.twenty_arguments().args),
    "softmax": ("a softmax", kernels.softmax, (_random(8, 256),)),
    "shifted_silu": ("a generated operator that broadcasts", _shifted_silu, _OPERANDS),
    "matmul": ("a tuned matmul with 2 descriptors", kernels.matmul, _HALVES),
    "product": ("ferrule.matmul, with 3 descriptors", _product, _FACTORS),
}
exports = {name: ferrule.Example(function, *arguments) for name, (_, function, arguments) in CASES.items()}
