"""Unlike calls that share a launch, for any device."""

import torch

import ferrule
from benchmarks import fusion_cases
from ferrule import ops
from ferrule.codegen.combo import sharing_a_launch

from .rows.operators import normed, running_total, total


def calls_on(device):
    torch.manual_seed(0)
    x, y = torch.randn(5, 300, device=device), torch.randn(70, 70, device=device).half()
    return [
        (ops.mul, (x, 2**40)),
        (total, (x, 1)),
        (running_total, (x, 1)),  # a scan's order of combining follows its warps, so it stays alone
        (ops.mul, (y, y.T)),
        (normed, (y, 1e-3, None, 1)),
    ]


def together(calls):
    """Each call's outputs."""
    results = []
    with sharing_a_launch() as call:
        for operator, arguments in calls:
            definition = operator._definition
            inferred = definition.infer(definition.bind(arguments, {}))
            results.append([new.allocate(inferred.device) for new in definition.layouts(inferred)])
            call(definition, *arguments, **dict(zip(inferred.names[len(inferred.inputs) :], results[-1], strict=True)))
    return results


def check(device):
    for (operator, arguments), found in zip(calls := calls_on(device), together(calls), strict=True):
        expected = operator(*arguments)
        torch.testing.assert_close(found, list(expected) if isinstance(expected, tuple) else [expected])


def unrelated(a, b, c):
    """Three independent kernels, and a matmul that needs them."""
    first, second, third = a.sin() * 2, b.square().sum(0), c.cos().amax(1)
    return first, second, third, torch.addmm(second[:1], first.T, third[:5, None])


def inputs_on(device):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 7), (9, 33), (6, 20))]


def check_fused(device):
    fused = ferrule.fuse(unrelated)
    for _ in range(3):  # planned, recorded, and then repeated
        fusion_cases.check(unrelated, fused, inputs_on(device))
