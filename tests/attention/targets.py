"""Plans on CPU tensors for a GPU that is absent, and compiles what `run` would launch."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import ferrule
from ferrule.attention import launches, layout, plan, tiling, wrapper


@contextlib.contextmanager
def pretending(target, tried=1):
    """Gives a list that receives a future for each binary: of the first `tried` configs of the portable kernel."""
    device, futures = dataclasses.replace(ferrule.device(target), multiprocessors=132), []

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **kwargs: futures.extend(
                ferrule.compile_async(self.kernel, *args, **kwargs, target=target)
            )

    hopper = tiling.hopper_kernel
    with contextlib.ExitStack() as stack:
        for module in (layout, plan, tiling, wrapper):
            stack.enter_context(mock.patch.object(module, "properties", SimpleNamespace(device=lambda _: device)))
        stack.enter_context(mock.patch.object(launches, "merge_splits", Compiling(launches.merge_splits)))
        changes = {"tuned_attend": Compiling(tiling.tuned_attend), "hopper_kernel": lambda: Compiling(hopper())}
        stack.enter_context(mock.patch.multiple(tiling, _TRIED=tried, **changes))
        yield futures
