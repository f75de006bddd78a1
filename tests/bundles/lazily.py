"""The module of host.cpp's lazy build."""

import triton
import triton.language as tl

import ferrule
from tests.bundles import kernels, pretending

pretending.inside_a_host()


@triton.jit
def broken(x):
    tl.static_assert(False, "this one is broken")


def last_wins(search):
    search.measure(search.configs)
    return search.configs[-1]


tuned = ferrule.autotune([ferrule.Config({"BLOCK": size}) for size in (64, 128)], ["n"], policy=last_wins)(
    kernels.scale
)
exports = [
    *kernels.exports,
    ferrule.Example(broken, kernels.meta(1)),
    ferrule.Example(
        tuned, kernels.meta(1024), 1024, 2.0, grid=lambda given: (triton.cdiv(given["n"], given["BLOCK"]),)
    ),
]
