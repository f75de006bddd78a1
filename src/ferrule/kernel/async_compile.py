"""`ferrule.compile_async`."""

import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ferrule.compiler.compilation import Compilation
from ferrule.errors import ArgumentError, DeviceError
from ferrule.hardware.runtime import Device, parse_target
from ferrule.launch.arguments import device_of
from ferrule.launch.launcher import make_request
from ferrule.launch.layers import base_function
from ferrule.launch.signature import bind
from ferrule.locks import after_fork
from ferrule.triton_api import Autotuner, CompiledKernel, GPUTarget, Heuristics, MockTensor
from ferrule.tune.call import Call, apply_heuristics

_NO_TARGET: Any = object()


@functools.cache
def _finisher() -> ThreadPoolExecutor:
    """Reads finished binaries, and compiles those that no worker can, without holding up the workers' queue."""
    return ThreadPoolExecutor(1, thread_name_prefix="ferrule-compile")


after_fork(_finisher.cache_clear)


def _variants(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The arguments that reach the jit function, once for each config."""
    if isinstance(layer, Autotuner):
        call = Call(layer, args, kwargs, None, warmup=True)
        for config in call.allowed():
            call.check_conflicts(config)
            inner_args, inner_kwargs = call.after_hook(config) or (args, kwargs)
            yield from _variants(layer.fn, inner_args, {**inner_kwargs, **config.all_kwargs()})
    elif layer is base_function(layer):
        yield args, kwargs
    else:
        if isinstance(layer, Heuristics):
            apply_heuristics(layer, args, kwargs := dict(kwargs), None, True)
        yield from _variants(layer.fn, args, kwargs)


def _finish(compilation: Compilation, result: Future[CompiledKernel]) -> None:
    try:
        result.set_result(compilation.finish(warmup=True))
    except Exception as error:
        result.set_exception(error)


def _start(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], where: Device | GPUTarget) -> Future[CompiledKernel]:
    result: Future[CompiledKernel] = Future()
    result.set_running_or_notify_cancel()
    try:
        compilation = Compilation(make_request(fn, args, kwargs, where))
    except ArgumentError:
        raise
    except Exception as error:  # an option that this target lacks
        result.set_exception(error)
        return result

    def hand_over(_: object) -> None:
        try:
            _finisher().submit(_finish, compilation, result)
        except RuntimeError as error:  # Python is shutting down
            result.set_exception(error)

    compilation.future.add_done_callback(hand_over)
    return result


def compile_async(kernel: Any, /, *args: Any, target: Any = _NO_TARGET, **kwargs: Any) -> list[Future[CompiledKernel]]:
    """Start compiling `kernel` for these arguments, and return a future for each config that pruning leaves.

    A dtype may stand in for a tensor. `target` names a GPU that need not be present, such as "sm_90" or "gfx942".
    """
    fn = base_function(kernel)
    if "target" in fn.arg_names[len(args) :] and not isinstance(target, str | GPUTarget) and target is not _NO_TARGET:
        kwargs["target"], target = target, None  # the kernel's own parameter
    constants = {p.name for p in fn.params if p.is_constexpr}
    args = tuple(map(MockTensor.wrap_dtype, args))
    kwargs = {name: value if name in constants else MockTensor.wrap_dtype(value) for name, value in kwargs.items()}
    if target is not None and target is not _NO_TARGET:
        return [_start(fn, *variant, parse_target(target)) for variant in _variants(kernel, args, kwargs)]
    device = device_of(fn.__name__, bind(fn, args, kwargs, partial=True), compile_only=True)
    if device.target is None:
        raise DeviceError(f"{fn.__name__}: there is no GPU to compile for. Name one, as in target='sm_90'.")
    with device.made_current():
        return [_start(fn, *variant, device) for variant in _variants(kernel, args, kwargs)]
