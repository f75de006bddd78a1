"""What export.cpp launches. Each call is one launch, too small to keep the GPU busy."""

import torch
import triton

import ferrule
from benchmarks import launch_kernels
from examples.export import kernels


def _tuned(library, source):
    kernel = library.autotune([library.Config({"BLOCK": block}) for block in (256, 512)], ["n"])(library.jit(source))

    def launch(*args):
        kernel[lambda meta: (library.cdiv(meta["n"], meta["BLOCK"]),)](*args)

    return launch


def _random(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def _product(a, b, out):
    ferrule.matmul(a, b, out=out)


def _shifted_silu(x, bias, scale, out):
    kernels.shifted_silu(x, bias, scale, out=out)


_half, _brain = torch.float16, torch.bfloat16
# By name: the case, the function, its arguments, and the same function on stock Triton.
CASES = {
    "add": (
        "4 arguments, tuned",
        _tuned(ferrule, launch_kernels.add),
        launch_kernels.four_arguments().args,
        _tuned(triton, launch_kernels.add),
    ),
    "blend": (
        "20 arguments, tuned",
        _tuned(ferrule, launch_kernels.blend),
        launch_kernels.twenty_arguments().args,
        _tuned(triton, launch_kernels.blend),
    ),
    "softmax": ("a softmax", kernels.softmax, (_random(8, 256),), None),
    "shifted_silu": (
        "a generated operator that broadcasts",
        _shifted_silu,
        (_random(8, 256), _random(256), 0.125, _random(8, 256)),
        None,
    ),
    "matmul": (
        "a tuned matmul with 2 descriptors",
        kernels.matmul,
        (_random(64, 64, dtype=_half), _random(64, 64, dtype=_half)),
        None,
    ),
    "product": (
        "ferrule.matmul, with 3 descriptors",
        _product,
        tuple(_random(*shape, dtype=_brain) for shape in ((16, 128), (128, 64), (16, 64))),
        None,
    ),
}
exports = {name: ferrule.Example(function, *arguments) for name, (_, function, arguments, _) in CASES.items()}
