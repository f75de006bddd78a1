"""The back ends of `ferrule.matmul`. Each returns a plan, which later calls with the same layouts run directly."""

from typing import Any

import torch

from ferrule.backends.dispatcher import dispatch
from ferrule.products import descriptors
from ferrule.products.plans import Place, Plan, runs_natively
from ferrule.products.problems import Problem

HOPPER = "sm_90"


def suits_descriptors(problem: Problem, aligned: bool, device: Place) -> str | None:
    if problem.invariant:
        return "batch_invariant needs the same kernel for every layout, which only 'portable' has"
    if problem.grouped or problem.packing:
        return f"it has no {'grouped form' if problem.grouped else 'FP4 weights'}"
    if problem.a.dtype == torch.float32 or not runs_natively(problem, device):
        return f"it takes fp16, bf16, e4m3fn and e5m2, not {problem.a.dtype} and {problem.b.dtype}"
    if not problem.K:
        return "K is 0"
    if not aligned:
        return "the address of a, b or out is no multiple of 16"
    for name, matrices, form in zip("ab", (problem.a, problem.b), descriptors.of_factors(problem), strict=True):
        if form is None:
            return f"{name} has the strides {matrices.strides}: one must be 1, and the others multiples of 16 bytes"
        if matrices.dtype.itemsize == 1 and not form.along_last:
            return f"{name} is FP8, and so must be contiguous along K"
    return None


@dispatch
def matmul(problem: Problem, aligned: bool, device: torch.device) -> Any:
    """`aligned` is whether a, b and out all start at multiples of 16 bytes."""


@matmul.register("hopper", targets=HOPPER, features="tma", check=suits_descriptors)
def _hopper(problem: Problem, aligned: bool, device: torch.device) -> Plan:
    return Plan(problem, device, with_descriptors=True)


@matmul.register("portable", targets=["sm_80+", "amd", "cpu"])
def _portable(problem: Problem, aligned: bool, device: torch.device) -> Plan:
    return Plan(problem, device, with_descriptors=False)
