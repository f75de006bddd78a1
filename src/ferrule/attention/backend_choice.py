"""The back ends of attention, and what each can run."""

import functools
from typing import Any

import torch

from ferrule.attention import kernel_configs
from ferrule.attention.problem import Problem, one_of
from ferrule.backends.dispatcher import dispatch
from ferrule.hardware.properties import Properties
from ferrule.triton_api.gluon_probe import gluon_refusal

# FlashInfer's names for its corresponding back ends.
ALIASES = {"fa2": "triton", "fa3": "hopper"}
_HOPPER_DIMS = ((64, 0, 64), (128, 0, 128), (128, 64, 128), (256, 0, 256))


def read_backend(backend: Any) -> str:
    name = one_of("backend", backend, ("auto", "triton", "hopper", "torch", *ALIASES))
    return ALIASES.get(name, name)


def _torch_first_if(on_cpu: bool, names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == "torch") != on_cpu)


def by_device(names: list[str], out: torch.Tensor) -> list[str]:
    """The ranking for the small operations beside attention."""
    return _torch_first_if(out.device.type == "cpu", names)


def _rank(names: list[str], problem: Problem, rows: int, device: Properties) -> list[str]:
    """Hopper's tiles are large, and few rows are served as fast by the portable kernel.

    A user's mods may call what Gluon refuses, such as `tl.zeros`.
    """
    if (rows <= 64 and not problem.is_latent) or problem.variant:
        names = sorted(names, key=lambda name: name != "triton")
    return _torch_first_if(device.vendor == "cpu", names)


@dispatch(rank=_rank)
def choose(problem: Problem, rows: int, device: Properties, graphs: bool, refusal: str = "") -> Any:
    """The back end's name. A typical request has `rows` rows; `refusal` is why `run`'s tensors rule out Hopper."""


def _hopper_refusal(problem: Problem, refusal: str) -> str:
    if problem.q_dtype.itemsize != 2 or problem.kv_dtype != problem.q_dtype or problem.out_dtype.itemsize != 2:
        return "it takes only float16 and bfloat16"
    if problem.mask in ("custom", "items") or problem.positions == "ROPE_LLAMA":
        return "it has no custom mask, multi-item scoring or RoPE"
    if (*problem.parts, problem.value_dim) not in ([(512, 64, 512)] if problem.is_latent else _HOPPER_DIMS):
        return "it takes head dims of 64, 128, 256, 192 with 128 for the values, and 512 + 64 for MLA"
    return refusal or gluon_refusal("ferrule.attention.hopper.kernel")


def _triton_refusal(problem: Problem, device: Properties) -> str:
    lacks_bf16 = device.vendor != "cpu" and "bf16" not in device.features
    if lacks_bf16 and torch.bfloat16 in (problem.q_dtype, problem.out_dtype):
        return f"{device} lacks bfloat16"
    shortage = kernel_configs.least_shortage(problem, kernel_configs.LEAST_ROWS, device)
    return shortage and f"its smallest tile needs {shortage}"


def _torch_refusal(problem: Problem, graphs: bool, device: Properties) -> str:
    if problem.variant:
        return "it cannot call a variant's jit functions"
    return "a CUDA graph cannot follow its plans" if graphs and device.vendor != "cpu" else ""


def _named(name: str, *args: Any, **kwargs: Any) -> str:
    return name


choose.register("hopper", targets="sm_90", check=_hopper_refusal)(functools.partial(_named, "hopper"))
choose.register("triton", check=_triton_refusal)(functools.partial(_named, "triton"))
choose.register("torch", check=_torch_refusal)(functools.partial(_named, "torch"))
