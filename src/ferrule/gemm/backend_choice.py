"""The back ends of `ferrule.matmul`. Each returns a plan, which later calls with the same layouts run directly."""

from typing import Any

import torch

from ferrule.backends.dispatcher import dispatch
from ferrule.codegen.dtypes import FP8
from ferrule.errors import BackendError
from ferrule.gemm import descriptors, gemv_planner, hopper_planner
from ferrule.gemm.gemv_planner import GemvPlan
from ferrule.gemm.hopper_planner import HopperPlan
from ferrule.gemm.planner import GemmPlan, Target, UntunedPlan, runs_natively
from ferrule.gemm.problems import GemmProblem
from ferrule.gemm.reference import TorchPlan
from ferrule.gemm.wide_tile import WideTilePlan, tail_for
from ferrule.hardware import properties
from ferrule.op.recording import is_exporting
from ferrule.quant.checks import chosen
from ferrule.quant.reference import forces_interpreter
from ferrule.symbolic.trace import active

HOPPER = "sm_90"
# In place of a back end, for a caller that must never wait for a compile: one untuned binary serves any number of rows.
ONE_BINARY = "one binary"
Plan = GemmPlan | GemvPlan | HopperPlan | TorchPlan | WideTilePlan


def suits_descriptors(problem: GemmProblem, aligned: bool, device: Target) -> str | None:
    if problem.invariant:
        return "batch_invariant needs the same kernel for every layout, which only 'portable' has"
    if problem.grouped or problem.packing:
        return f"it has no {'grouped form' if problem.grouped else 'FP4 weights'}"
    if not aligned:
        return "the address of a, b or out is no multiple of 16"
    if problem.quantization:
        return (
            None if gemv_planner.takes(problem) else hopper_planner.drawback(problem) or hopper_planner.refusal(problem)
        )
    if problem.a.dtype == torch.float32 or not runs_natively(problem, device):
        return f"it takes fp16, bf16, e4m3fn and e5m2, not {problem.a.dtype} and {problem.b.dtype}"
    if not problem.K:
        return "K is 0"
    for name, matrices, layout in zip(
        "ab", (problem.a, problem.b), descriptors.layouts_of_a_and_b(problem), strict=True
    ):
        if layout is None:
            return f"{name} has the strides {matrices.strides}: one must be 1, and the others multiples of 16 bytes"
        if matrices.dtype.itemsize == 1 and not layout.along_last:
            return f"{name} is FP8, and so must be contiguous along K"
    return None


def _gains_from_specializing(problem: GemmProblem) -> bool:
    return not is_exporting() and problem.M > 64 and not hopper_planner.refusal(problem)


def _suits_torch(problem: GemmProblem) -> str | None:
    if problem.prologue:
        return "the call was traced with a fused prologue"
    if problem.invariant:
        return "batch_invariant needs one order of summation, but PyTorch's BLAS chooses it by the number of rows"
    return None


def _rank(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: name == "torch") if forces_interpreter() else names


@dispatch(rank=_rank)
def matmul(problem: GemmProblem, aligned: bool, device: torch.device) -> Any:
    """`aligned` says whether a, b and out are all 16-byte aligned."""


@matmul.register("hopper", targets=HOPPER, features="tma", check=suits_descriptors)
def _hopper(problem: GemmProblem, aligned: bool, device: torch.device) -> Plan:
    if gemv_planner.takes(problem):
        return GemvPlan(problem)
    if problem.quantization or (problem.a.dtype in FP8 and _gains_from_specializing(problem)):
        return HopperPlan(problem, device)
    if tail := tail_for(problem, device):
        return WideTilePlan(problem, device, tail)
    return GemmPlan(problem, device, with_descriptors=True)


@matmul.register("torch", targets="cpu", check=_suits_torch)
def _torch(problem: GemmProblem, aligned: bool, device: torch.device) -> TorchPlan:
    return TorchPlan(problem)


@matmul.register("portable", targets=["sm_80+", "amd", "cpu"])
def _portable(problem: GemmProblem, aligned: bool, device: torch.device) -> GemmPlan:
    return GemmPlan(problem, device, with_descriptors=False)


_NAMES = dict.fromkeys(("auto", *matmul.backends))


def prefers_torch(device: torch.device, backend: str) -> bool:
    return backend == "torch" or (device.type == "cpu" and backend in ("auto", ONE_BINARY) and not forces_interpreter())


def check_backend(backend: str) -> None:
    chosen("matmul", "back end", "auto" if backend == ONE_BINARY else backend, _NAMES)
    if backend == "torch" and active():
        raise BackendError("matmul: the back end 'torch' has no kernel to export. Pass backend='auto'.")


def _with_one_binary(problem: GemmProblem, aligned: bool, device: torch.device) -> Plan:
    is_hopper = properties.device(device).matches(HOPPER) and aligned and not (problem.invariant or problem.grouped)
    if is_hopper and problem.quantization and not hopper_planner.refusal(problem):
        return HopperPlan(problem, device, one_tile=True)
    return UntunedPlan(problem._replace(invariant=True), device, with_descriptors=False)


def plan_for(problem: GemmProblem, aligned: bool, device: torch.device, backend: str) -> Plan:
    """An export or a general plan repeats the dispatcher's rule, since the dispatcher cannot take symbolic sizes."""
    if backend == ONE_BINARY:
        if not prefers_torch(device, backend):
            return _with_one_binary(problem._replace(split_k=1), aligned, device)
        backend = "auto"
    if not active():
        plan: Plan = matmul(problem, aligned, device, backend=backend)
        return plan
    is_hopper = properties.device(device).matches(HOPPER)
    refusal = suits_descriptors(problem, aligned, device) if is_hopper else f"it needs {HOPPER}"
    if problem.quantization and is_exporting():
        refusal = "its kernel for such weights cannot be exported"
    if refusal and backend == "hopper":
        raise BackendError(f"matmul: the back end 'hopper' cannot run this: {refusal}.")
    chosen_plan: Plan = (_portable if refusal or backend == "portable" else _hopper)(problem, aligned, device)
    return chosen_plan
