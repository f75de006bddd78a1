"""Plans on CPU tensors for a GPU that is absent, and collects the launches that would follow."""

import contextlib
import dataclasses
from typing import Any, NamedTuple
from unittest import mock

import ferrule
from ferrule.attention import launches as attention_launches
from ferrule.attention import tiling
from ferrule.hardware import properties
from ferrule.products import plans, spaces
from ferrule.quant import fp4, fp8, tensor

KERNELS = [
    *[(attention_launches, "merge_splits"), (tiling, "tuned_attend"), (plans, "merge_splits")],
    *[(fp4, "quantize_fp4"), (fp8, "quantize_fp8"), (tensor, "dequantize_fp4")],
]
KERNEL_MAKERS = [(tiling, "hopper_kernel"), (spaces, "tuned")]


class Launch(NamedTuple):
    kernel: Any
    args: tuple
    kwargs: dict

    @property
    def arguments(self):
        return {**dict(zip(self.kernel.arg_names, self.args, strict=False)), **self.kwargs}

    def named(self, name):
        return self.arguments[name]

    def compile(self, target):
        """The binary of the first config that pruning leaves."""
        kernel = self.kernel
        if configs := getattr(kernel, "configs", None):
            if kernel.early_config_prune:
                with pretending(target):
                    configs = kernel.early_config_prune(configs, self.arguments)
            kernel = ferrule.autotune(configs[:1], [])(kernel.fn)
        [future] = ferrule.compile_async(kernel, *self.args, **self.kwargs, target=target)
        return future.result()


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
        for places, wrap in ((KERNELS, Collecting), (KERNEL_MAKERS, collecting_from)):
            for module, name in places:
                stack.enter_context(mock.patch.object(module, name, wrap(getattr(module, name))))
        yield launches
