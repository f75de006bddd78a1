"""With "serve", `torch.compile` runs first, and may choose another assembler than the workload was tuned with."""

import os
import sys

import torch
import triton
import triton.language as tl

import ferrule


@ferrule.autotune([triton.Config({"BLOCK": size}) for size in (128, 256, 512)], ["n"])
@ferrule.jit
def fill(out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 1, at < n)


def launch(dtype):
    out = torch.zeros(1000, dtype=dtype, device="cuda")
    fill[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](out, 1000)
    assert out.sum().item() == 1000


if sys.argv[1] == "record":
    launch(torch.float32)
else:
    torch.compile(lambda x: x.sin() + 1)(torch.ones(100, device="cuda"))
    print("assembler:", os.environ.get("TRITON_PTXAS_PATH"))
    triton.compiler.ASTSource.make_ir = None  # this process can compile no more
    with ferrule.settings(mode="frozen", on_miss="raise", on_compile="raise"):
        launch(torch.float32)
    launch(torch.int32)
