"""A seeded generator of random programs. Each is a function of three tensors, as source text."""

import math
import random
import re

import torch
import torch.nn.functional as F

import ferrule
from benchmarks import fusion_cases

# In each, {0} and {1} are earlier values, and {d} is an axis of {0}. None has a kink that random data is likely to hit.
_STEPS = [
    *["{0} + {1}", "{0} * {1}", "{0} - 0.5 * {1}", "{0} / (1 + {1} * {1})", "torch.maximum({0}, {1} + 0.37)"] * 2,
    *["{0}.tanh()", "F.silu({0})", "F.gelu({0})", "({0} * {0} + 1).rsqrt()", "{0}.sin() * 3", "F.elu({0})", "2 - {0}"],
    *["torch.where({0} > 0.11, {0}, {1})", "{0}.masked_fill({1} < -0.23, 0.5)", "{0} + torch.ones_like({1})"],
    *["{0}.sum({d}, keepdim=True)", "{0}.mean({d})", "{0}.amax({d}, keepdim=True)", "{0}.mean(-1, keepdim=True)"] * 2,
    *[
        "{0}.softmax({d})",
        "{0}.log_softmax(-1)",
        "{0}.var({d}, correction=0, keepdim=True)",
        "{0}.mean()",
        "{0}.amin({d})",
    ],
    *["F.layer_norm({0}, {0}.shape[-1:], eps=0.1)", "F.rms_norm({0}, {0}.shape[-1:], eps=0.1)", "{0} / {0}.shape[{d}]"],
    *["{0}.transpose({d}, -1)", "{0}.unsqueeze({d})", "{0}.flatten(-2)", "{0}.narrow({d}, 1, 2)", "{0}.select({d}, 0)"],
    *[
        "{0}.chunk(2, {d})[1]",
        "{0}.expand_as({1})",
        "{0}.reshape({1}.shape)",
        "{0}.contiguous()",
        "{0}.clone().mul_(2)",
    ],
    *["torch.cat([{0}, {1}], -1)", "torch.cat([-{0}.chunk(2, -1)[1], {0}.chunk(2, -1)[0]], -1)"],
    *["{0}[..., : {0}.shape[-1] // 2]", "{0}[..., {0}.shape[-1] // 2 :]", "{0}.unflatten(-1, (2, -1))"],
    *["torch.cat([{0}, {1}], {d})", "{0} @ {1}.mT", "{0}.cumsum({d})", "{0}.double().exp2().log1p().to({0}.dtype)"],
    *["torch.cat([{0}.sin(), {1}, {0}], {d})", "torch.stack([{0} * 2, {1}], {d})", "torch.cat([{0}, {0} * {1}], {d})"],
    *["torch.cat([{0}, torch.zeros_like({1})], {d})", "torch.cat([{0}.narrow({d}, 1, 2) + 1, {0}], {d})"],
    *["{0} * torch.cat([-{0}[..., {0}.shape[-1] // 2 :], {0}[..., : {0}.shape[-1] // 2]], -1)", "{0}.pow(2)"],
    *["F.rms_norm({0}, {0}.shape[-1:], eps=0.1).transpose(0, -2) * 2", "{0}.transpose(0, -2)", "dropout({0}, 0.3)"],
    *["{0}.softmax(-1).unflatten(-1, (-1, 2)).softmax(-1)", "{0} * torch.arange({0}.shape[-1], device={0}.device)"],
    *["{0} + torch.arange(1, 2 * {0}.shape[-2], 2, device={0}.device)[:, None]", "{0}.logsumexp({d}, True)"],
    *["{0}.index_select({d}, picks({1}.shape[-1:], {0}, {d}))", "{0}[picks({1}.shape[:2], {0}, 0) - {0}.shape[0]]"],
    *["{0}.gather({d}, picks({1}.shape, {0}, {d}))", "{0}.gather(-1, picks((*{0}.shape[:-1], 1), {0}, -1))"],
    *["F.embedding(picks({1}.shape[:2], {0}, 0), {0})", "{0}[:, picks((3,), {0}, 1)]", "{0} / ({1}.amax() + 9)"],
    *["{0}.gather(0, picks((3, *[1] * ({0}.ndim - 1)), {0}, 0).expand(3, *{0}.shape[1:]))"],
    *["F.cross_entropy({0}[0], picks({0}.shape[1:2], {0}, 2), ignore_index=1, reduction='none')"],
]


def picks(shape, table, dim):
    """Indices along an axis of the table, with repeats."""
    return (torch.arange(math.prod(shape), device=table.device) * 5 // 2 % table.shape[dim]).view(shape)


def _scope(dropout=F.dropout):
    return {"torch": torch, "F": F, "picks": picks, "dropout": dropout}


def inputs_for(seed, sizes, dtype, device="cpu"):
    """The same seed gives the same ranks and layouts for any `sizes`."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    a, b, c = sizes
    tensors = []
    for shape in [(a, b, c), chance.choice([(a, b, c), (b, c), (a, b, 1)]), chance.choice([(c,), (a, 1, c), ()])]:
        order = chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.2 else range(len(shape))
        values = torch.randn(shape, generator=generator)
        tensors.append(
            torch.empty_permuted(shape, list(order), dtype=dtype, device=device).copy_(values).requires_grad_()
        )
    return tensors


def source_for(seed, all_sizes, length=9):
    """Each step is tried on inputs of all these sizes, and kept if it is valid."""
    chance, lines = random.Random(seed), []
    scopes = [dict(zip(("v0", "v1", "v2"), inputs_for(seed, each, torch.float32), strict=True)) for each in all_sizes]
    while len(lines) < length:
        names = list(scopes[0])
        first = chance.choice(names[-3:])
        axis = chance.randrange(max(scopes[0][first].ndim, 1))
        step = chance.choice(_STEPS).format(first, chance.choice(names), d=axis)
        try:
            values = [eval(step, _scope(), scope) for scope in scopes]
        except (RuntimeError, IndexError, ValueError):
            continue
        if all(0 < each.numel() < 10**7 for each in values):
            lines.append(f"v{len(names)} = {step}")
            for scope, value in zip(scopes, values, strict=True):
                scope[f"v{len(names)}"] = value
    returned = dict.fromkeys([f"v{length + 2}", *chance.sample(list(scopes[0])[3:], 2)])
    # A graph would run eagerly if it returned an alias that it also uses.
    memory = [scopes[0][name].untyped_storage().data_ptr() for name in (*returned, "v0", "v1", "v2")]
    used = {name for line in lines for name in re.findall(r"v\d+", line.partition("=")[2])}
    results = [x + ".clone()" * (x in used and memory.count(memory[at]) > 1) for at, x in enumerate(returned)]
    return "\n    ".join(["def program(v0, v1, v2):", *lines, f"return ({', '.join(results)},)"])


def function_of(source, dropout=F.dropout):
    exec(source, scope := _scope(dropout))
    return scope["program"]


def seeded(function):
    return lambda *inputs: (torch.manual_seed(0), function(*inputs))[1]


def check(seed, all_sizes, device="cpu"):
    """Against eager, with the dropout of `ferrule.ops`."""
    source = source_for(seed, all_sizes)
    eager, fused = seeded(function_of(source, ferrule.ops.dropout)), seeded(ferrule.fuse(function_of(source)))
    for sizes in all_sizes:
        fusion_cases.check(eager, fused, inputs_for(seed, sizes, torch.float32, device), source)
