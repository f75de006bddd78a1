"""Plans on CPU tensors for a GPU that is absent, and collects the launches that would follow."""

import contextlib
import dataclasses
from typing import Any, NamedTuple
from unittest import mock

import ferrule
from ferrule.attention import device_schedule, kernel_arguments, kernel_configs
from ferrule.codegen import pdl
from ferrule.codegen.rows import planner as row_planner
from ferrule.experts import token_tiles
from ferrule.gemm import gemv_planner, grouped_wgrad, hopper_planner, planner, spaces, wide_tile
from ferrule.hardware import properties
from ferrule.launch.launcher import Launcher
from ferrule.op.plan_cache import RecordedFunction
from ferrule.quant import fp4, fp8, tensor

TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
KERNELS = [
    *[(kernel_arguments, "merge_splits"), (kernel_configs, "tuned_attend"), (planner, "merge_splits")],
    *[(device_schedule, "schedule_batch"), (planner, "check_offsets")],
    *[(fp4, "quantize_fp4"), (fp8, "quantize_fp8"), (tensor, "dequantize_fp4")],
]
KERNEL_MAKERS = [
    (gemv_planner, "kernel"),
    (spaces, "for_few_rows"),
    (hopper_planner, "kernel"),
    (kernel_configs, "hopper_kernel"),
    *[(spaces, "tuned"), (wide_tile, "kernel")],
    (grouped_wgrad, "tuned"),
    (token_tiles, "tuned"),
]


class Launch(NamedTuple):
    kernel: Any
    args: tuple
    kwargs: dict

    @property
    def arguments(self):
        return {**dict(zip(self.kernel.arg_names, self.args, strict=False)), **self.kwargs}

    def named(self, name):
        return self.arguments[name]

    def configs(self, target):
        """Those that pruning leaves, or one None for a kernel that is not tuned."""
        configs = getattr(self.kernel, "configs", None) or [None]
        if getattr(self.kernel, "early_config_prune", None):
            with pretending(target):
                return self.kernel.early_config_prune(configs, self.arguments)
        return configs

    def compile(self, target, config=None):
        """The binary of this config, by default of the first that pruning leaves."""
        config = config or self.configs(target)[0]
        kernel = ferrule.autotune([config], [])(self.kernel.fn) if config else self.kernel
        [future] = ferrule.compile_async(kernel, *self.args, **self.kwargs, target=target)
        return future.result()


def fits(binary, target):
    """Shared memory, and on Blackwell the 512 columns of tensor memory."""
    columns = getattr(binary.metadata, "tmem_size", None) or 0
    return binary.metadata.shared <= ferrule.device(target).shared_memory and columns <= 512


@contextlib.contextmanager
def pretending(target):
    device, launches = dataclasses.replace(ferrule.device(target), multiprocessors=132), []

    class Collecting:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **kwargs: launches.append(Launch(self.kernel, args, kwargs))

    def collecting_from(make):
        return lambda *args: Collecting(make(*args))

    with contextlib.ExitStack() as stack:
        stack.enter_context(ferrule.settings(verify=True))  # any change of settings drops the plans that are kept
        stack.enter_context(mock.patch.object(properties, "_look_up", lambda _: device))
        stack.enter_context(mock.patch.object(RecordedFunction, "generalize", return_value=False))
        for places, wrap in ((KERNELS, Collecting), (KERNEL_MAKERS, collecting_from)):
            for module, name in places:
                stack.enter_context(mock.patch.object(module, name, wrap(getattr(module, name))))
        yield launches


@contextlib.contextmanager
def collecting(target):
    """As `pretending`, but no kernel at all runs: those of generated operators are collected too."""

    def collect(launcher, kernel, args, kwargs, *_):
        launches.append(Launch(kernel, args, kwargs))

    with (
        pretending(target) as launches,
        mock.patch.object(Launcher, "_interpret", collect),
        mock.patch.object(row_planner, "processors_of", lambda _: 132),
        mock.patch.object(pdl, "is_supported", lambda _: "pdl" in ferrule.device(target).features),
    ):
        yield launches
