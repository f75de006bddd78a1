"""The part of `ferrule doctor` that asks each family's dispatcher which back end a typical call would get."""

import dataclasses
from typing import cast

import torch

from ferrule.attention import survey
from ferrule.attention.backend_choice import choose
from ferrule.backends.dispatcher import Explanation
from ferrule.codegen.operator import Operator
from ferrule.gemm import backend_choice
from ferrule.gemm.inference import FIXED_INPUTS, GemmOptions, check
from ferrule.gemm.planner import runs_natively
from ferrule.gemm.problems import GemmProblem, describe
from ferrule.hardware.properties import Properties
from ferrule.ops.arithmetic import add_plain
from ferrule.quant.codes import converts_fp8
from ferrule.quant.reference import forces_interpreter
from ferrule.torch_api.tensor_kinds import FakeTensorMode

_FORCED = "in the interpreter, as the setting cpu_backend asks"
_SIZE = 1024  # of each axis of the sample tensors: large enough to be worth a compile


def _verdict(found: Explanation, fastest_first: tuple[str, ...] = ()) -> list[str]:
    """The back end, and then why each that is usually faster was passed over."""
    faster = fastest_first[: fastest_first.index(found.backend)] if found.backend in fastest_first else ()
    passed_over = dict.fromkeys(faster, "it fits, but is no faster for such a call") | found.refusals
    return [found.backend or "none", *(f"not {name}: {reason}" for name, reason in passed_over.items())]


def _matmul_problem(dtype: torch.dtype, *, fp4: bool = False) -> GemmProblem:
    def matrix(columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(_SIZE, columns, dtype=dtype, device="meta")

    inputs: dict[str, object] = {**dict.fromkeys(FIXED_INPUTS), "a": matrix(_SIZE, dtype), "b": matrix(_SIZE, dtype).T}
    if fp4:
        inputs |= {"b": matrix(_SIZE // 2, torch.uint8), "block_scales": matrix(_SIZE // 32, torch.float8_e8m0fnu)}
    if dtype.itemsize == 1:
        inputs |= {"scale_a": 1.0, "scale_b": 1.0}
    options = GemmOptions("auto", None, torch.float16, (_SIZE, 0, "linear") if fp4 else None, 0)
    return describe(None, None, options, inputs, None, check(None, None, options, inputs, None), False, False)


def _matmul(device: Properties) -> dict[str, list[str]]:
    problems = {
        "16 bits": _matmul_problem(torch.float16),
        "FP8": _matmul_problem(torch.float8_e4m3fn),
        "FP4 weights": _matmul_problem(torch.float16, fp4=True),
    }
    verdicts = {}
    for name, problem in problems.items():
        found = backend_choice.matmul.explain(problem, True, device)
        if device.vendor == "cpu":
            verdicts[f"matmul, {name}"] = ["torch"] if found.backend == "torch" else ["portable", _FORCED]
            continue
        refusals = {backend: reason for backend, reason in found.refusals.items() if backend != "torch"}
        found = dataclasses.replace(found, refusals=refusals)
        verdicts[f"matmul, {name}"] = lines = _verdict(found, ("hopper", "portable"))
        if found.backend and not runs_natively(problem, device):
            lines.append(f"widened to fp16, since ferrule has no e4m3fn matmul for {device.architecture}")
    return verdicts


def _quantizing(device: Properties) -> list[str]:
    """The device decides the back end, so there is no dispatcher."""
    if device.vendor == "cpu":
        return ["triton", _FORCED] if forces_interpreter() else ["torch"]
    in_software = f"FP8 is converted in software, since ferrule has no instruction for that on {device.architecture}"
    return ["triton"] if converts_fp8(device) else ["triton", in_software]


def _generated(tensor: torch.Tensor) -> list[str]:
    found = cast(Operator, add_plain).explain(tensor, tensor)
    is_forced = found.backend == "interpreter" and not found.refusals
    return [*_verdict(found), *([found.reason] if is_forced else [])]


def back_ends(device: Properties) -> list[str]:
    """A table of the families. No tensor is made on a GPU, and nothing is launched."""
    on_cpu = on_device = torch.empty(_SIZE, _SIZE)
    if device.vendor != "cpu":
        with FakeTensorMode():
            on_device = torch.empty(_SIZE, _SIZE, device="cuda:0" if device.model is None else device.name)
    attention = survey.explain_attention(device)
    rows = {f"attention, {name}": _verdict(found, choose.backends) for name, found in attention.items()}
    rows |= {f"attention, {name}": _verdict(found) for name, found in survey.explain_small_operators(on_device).items()}
    rows |= _matmul(device) | {"quantizing": _quantizing(device)}
    if device.vendor != "cpu":
        rows["generated, GPU"] = _generated(on_device)
    rows["generated, CPU"] = _generated(on_cpu)
    width = max(map(len, rows))
    return [f"{'' if at else name:<{width}}  {line}" for name, lines in rows.items() for at, line in enumerate(lines)]
