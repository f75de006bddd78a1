"""Plans on CPU tensors for a GPU that is absent, and collects the launches that would follow."""

import contextlib
import dataclasses
from typing import Any, NamedTuple
from unittest import mock

import ferrule
from ferrule.hardware import properties
from ferrule.products import plans, spaces
from ferrule.quant import fp4, fp8, tensor


class Launch(NamedTuple):
    kernel: Any
    args: tuple
    kwargs: dict

    def named(self, name):
        return {**dict(zip(self.kernel.arg_names, self.args, strict=False)), **self.kwargs}[name]

    def compile(self, target):
        """The first config's binary."""
        kernel = self.kernel
        if hasattr(kernel, "configs"):
            kernel = ferrule.autotune(kernel.configs[:1], [])(kernel.fn)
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

    tuned = spaces.tuned
    with contextlib.ExitStack() as stack:
        stack.enter_context(ferrule.settings(verify=True))  # any change of settings drops the plans that are kept
        stack.enter_context(mock.patch.object(properties, "_look_up", lambda _: device))
        stack.enter_context(mock.patch.object(spaces, "tuned", lambda family: Collecting(tuned(family))))
        kernels = {plans: "merge_splits", fp4: "quantize_fp4", fp8: "quantize_fp8", tensor: "dequantize_fp4"}
        for module, name in kernels.items():
            stack.enter_context(mock.patch.object(module, name, Collecting(getattr(module, name))))
        yield launches
