"""Low-bit layers of any size beside their weights in float64, for the tests on the CPU and on the GPU."""

import torch
import triton
import triton.language as tl

from ferrule import quant
from tests.lowbit.checkpoints import E4M3, MAKERS


@triton.jit
def swiglu(gate, up):
    return gate * tl.sigmoid(gate) * up


def layer_of(name, N, K, device="cpu", bias=True):
    """The layer, and a function that gives its result by the format's definition."""
    tensors, config, weight = MAKERS[name](N=N, K=K)
    if bias:
        tensors["bias"] = torch.randn(N).bfloat16()
    layer = quant.Linear.from_checkpoint({key: each.to(device) for key, each in tensors.items()}, config)
    weight, added = weight.to(device), tensors["bias"].to(device) if bias else 0
    return layer, lambda x, rounds=True: (rounded_input(name, x) if rounds else x.double()) @ weight.T + added


def experts_of(name, count, hidden, intermediate, device="cpu"):
    """Stacks for `ferrule.moe`, and a function that gives its result."""
    sizes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    made = [[layer_of(name, N, K, device) for N, K in sizes] for _ in range(count)]
    gate_up = quant.Linear.stack([[gate[0], up[0]] for gate, up, _ in made])
    rounds = name in ("block_fp8", "block_ue8m0", "fp8_channel")

    def expected(x, ids, weights):
        results = []
        for (_, gate), (_, up), (_, down) in made:
            results.append(down((torch.nn.functional.silu(gate(x, rounds)) * up(x, rounds)).to(x.dtype), rounds))
        return (torch.stack(results)[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)

    return gate_up, quant.Linear.stack([down[0] for _, _, down in made]), expected


def rounded_input(name, x):
    """What the format makes of its input."""
    x = x.double()
    amax = x.abs().amax(-1, keepdim=True)

    def fp8(values, scale):
        scale = torch.as_tensor(scale).float().double()  # a scale is stored in fp32, which breaks ties
        return (values / scale).float().to(E4M3).double() * scale

    if name.startswith("block"):
        scales = [(part, part.abs().amax(-1, keepdim=True) / 448) for part in x.split(128, -1)]
        return torch.cat([fp8(part, 2 ** s.log2().ceil() if "ue8m0" in name else s) for part, s in scales], -1)
    return {
        "fp8_channel": fp8(x, amax / 448),
        "fp8_static": fp8(x, 0.04),
        "int8_channel": (x.float() / (amax.float() / 127.5)).round().clamp(-128, 127) * amax / 127.5,
        "int8_asymmetric": ((x / 0.04 - 9).round().clamp(-128, 127) + 9) * 0.04,
    }.get(name, x)
