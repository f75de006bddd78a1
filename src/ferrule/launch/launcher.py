"""A jit function's slow path: check the arguments, get the binary, and give the fast path an entry if possible."""

import collections
import contextlib
import math
import time
from types import CodeType
from typing import Any

from ferrule import log
from ferrule.compiler.compilation import wait_if_under_way
from ferrule.errors import ArgumentError, FerruleError, FrozenError, GridError, LaunchError
from ferrule.hardware.runtime import CPU, Device
from ferrule.launch import activity
from ferrule.launch.arguments import check_memory, device_of, has_foreign_tensor, leaves
from ferrule.launch.grid_functions import Analysis, analyze
from ferrule.launch.grids import Grid, checked_grid, evaluate_grid
from ferrule.launch.layers import Node, native
from ferrule.launch.signature import bind, check_keywords
from ferrule.launch.tensors import stream_function
from ferrule.settings import Reaction, current
from ferrule.triton_api import CompiledKernel, GPUTarget, JITFunction, assembler, binary_loader, driver
from ferrule.triton_api.binaries import Request, option_names, refusal_of
from ferrule.triton_api.code import code_of
from ferrule.triton_api.guards import watch_size

# On the CPU a launch may carry the options of any GPU, and they have no effect.
_ANY_GPU = (GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64))
_options_on_cpu: set[str] = set()


def react(reaction: Reaction, topic: object, message: str, target: GPUTarget | None = None) -> None:
    """Ignores, warns or raises, as frozen mode asks, for a call that was not prepared."""
    if reaction == "ignore":
        return
    message += assembler.caveat(target)
    if reaction == "raise":
        raise FrozenError(message)
    log.warn_once(topic, message)


def known_options(target: GPUTarget | None) -> set[str]:
    if target is None and not _options_on_cpu:
        _options_on_cpu.update(*map(option_names, _ANY_GPU))
    return option_names(target) if target else _options_on_cpu


def make_request(
    fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], where: Device | GPUTarget, *, general: bool = False
) -> Request:
    """Builds the request. Triton's errors do not name the bad argument, so they are replaced with ones that do."""
    try:
        return Request(fn, args, kwargs, where.index if isinstance(where, Device) else where, general=general)
    except (TypeError, KeyError, OverflowError) as error:
        if not isinstance(error, FerruleError):
            check_keywords(fn, kwargs, known_options(where.target if isinstance(where, Device) else where))
            _check_values(fn, bind(fn, args, kwargs))
        raise


def _check_values(fn: JITFunction, arguments: dict[str, Any]) -> None:
    for parameter in fn.params:
        whole = parameter.name, arguments[parameter.name]
        for name, value in [whole] if parameter.annotation_type else leaves(*whole):
            if refusal := refusal_of(value, parameter):
                error, why = refusal
                raise error(f"{fn.__name__}: the argument {name!r} {why}")


def launch_through_triton(
    fn: JITFunction, binary: CompiledKernel, arguments: dict[str, Any], grid: Any, device: Device
) -> None:
    sizes = evaluate_grid(fn.__name__, grid, arguments, _limits(device, binary))
    if math.prod(sizes) >= 2**31:
        raise GridError(
            f"{fn.__name__}: the grid {sizes} has {math.prod(sizes)} programs. This launch needs Triton's launcher, "
            f"whose limit is {2**31 - 1}. Use larger blocks."
        )
    if profiler := activity.profiler_of(fn):
        binary_loader.build_launcher(binary)
    with profiler.timing(fn, arguments, sizes, device, binary.metadata) if profiler else contextlib.nullcontext():
        binary_loader.launch_with_triton(binary, sizes, device.index, arguments.values())


def _record(fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, device: Device) -> None:
    if activity.recorder and not activity.is_on_trial():
        activity.recorder.launching(fn, args, kwargs, grid, device)


def _limits(device: Device, binary: CompiledKernel) -> Grid:
    x, y, z = device.grid_limits
    return x // binary.metadata.num_ctas, y, z


class Launcher(Node):
    def __init__(self, fn: JITFunction) -> None:
        super().__init__(fn, fn)
        self._names = tuple(fn.arg_names)
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=64)

    def resolve(
        self, fn: Any, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        try:
            arguments = bind(fn, args, kwargs)
        except ArgumentError:
            check_keywords(fn, kwargs, known_options(None))  # a misspelt name is the better explanation
            raise
        if not warmup:
            check_memory(self.name, arguments)
        device = device_of(self.name, arguments, compile_only=warmup)
        for hook in fn.pre_run_hooks:
            hook(*args, **driver.implicit_options(fn, kwargs))
        if device is CPU:
            return self._interpret(fn, args, kwargs, arguments, grid, warmup)
        with device.made_current():
            state = driver.launch_guards(fn)  # first, so that a change from here on is noticed
            request = make_request(fn, args, kwargs, device)
            if key is None and not warmup:
                _check_values(fn, arguments)
            binary = self.obtain(request, warmup)
            if warmup and binary is not None:  # the program may launch the binary itself
                _record(fn, args, kwargs, None, device)
            if warmup or binary is None:
                return binary
            binary_loader.load(binary, device.index)
            _record(fn, args, kwargs, grid, device)
            obstacle = (
                binary_loader.beyond_native(binary) or driver.observer(fn) or (activity.profiler_of(fn) and "profiled")
            )
            if not obstacle and (key is None or has_foreign_tensor(arguments)):
                obstacle = "unusual argument" if key is None else "pinned memory"
            activity.listener.launched(fn, f"triton: {obstacle}" if obstacle else "native")
            if obstacle:
                launch_through_triton(fn, binary, arguments, grid, device)
                return binary
        if activity.is_watched(fn):  # so that the entry serves only trials
            key, state = key if activity.is_on_trial() else None, [*state, watch_size(activity.on_trial)]
        entry = native.Entry(
            binary,
            (*request.guards(), *state),
            device=device.index,
            stream_getter=(stream_getter := driver.active().get_current_stream),
            stream_function=stream_function(stream_getter),
            limits=_limits(device, binary),
            **binary_loader.launch_record(binary),
        )
        return self.remember(key, entry)

    def _interpret(
        self,
        fn: JITFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: dict[str, Any],
        grid: Any,
        warmup: bool,
    ) -> None:
        from ferrule.triton_api.interpreter import interpret

        check_keywords(fn, kwargs, known_options(None))
        _check_values(fn, arguments)
        if warmup:
            return
        activity.listener.launched(fn, "interpreter")
        sizes, profiler = evaluate_grid(self.name, grid, arguments, CPU.grid_limits), activity.profiler_of(fn)
        _record(fn, args, kwargs, grid, CPU)
        with profiler.timing(fn, arguments, sizes, CPU, None) if profiler else contextlib.nullcontext():
            code_of(fn)  # which puts jit functions in the place of the library's operators
            interpret(fn, arguments, sizes, kwargs)

    def obtain(self, request: Request, warmup: bool = False) -> CompiledKernel | None:
        if request.in_memory():
            return request.build(warmup=warmup)
        started = time.perf_counter()
        wait_if_under_way(request)
        cached = request.on_disk()
        if not cached and not warmup:
            self.check_frozen(request)
        binary = request.build(warmup=warmup)
        self.note(request)
        activity.listener.compiled(request.fn, time.perf_counter() - started, "disk cache" if cached else "compiled")
        return binary

    def note(self, request: Request) -> None:
        self._recent.append(_facts(request))

    def check_frozen(self, request: Request) -> None:
        """Called before an implicit compile, which frozen mode may warn about or refuse."""
        settings = current()
        if settings.mode != "frozen" or settings.on_compile == "ignore":
            return
        facts = _facts(request)
        differences = [
            [name for name in {**seen, **facts} if seen.get(name) != facts.get(name)] for seen in self._recent
        ]
        names = min(differences, key=len, default=[])
        cause = "; ".join(f"{name!r} is now {facts.get(name, 'unset')}" for name in names)
        cause = cause or "none is loaded, and the disk cache has none for " + ", ".join(map("=".join, facts.items()))
        message = f"{self.name} needs a compile in frozen mode: {cause}. Make this call once before freezing."
        react(settings.on_compile, ("compile", self.name, tuple(names)), message, request.target)

    def checked_grid(self, grid: Any, limits: Grid) -> Grid:
        return checked_grid(self.name, grid, limits)

    def analyze_grid(self, code: CodeType) -> Analysis:
        return analyze(code, self._names)

    def bad_descriptor(self, descriptor: Any, refusal: str = "") -> None:
        shown = ", ".join(f"{name} {getattr(descriptor, name)}" for name in ("shape", "strides", "block_shape"))
        if refusal:
            raise LaunchError(
                f"{self.name}: the CUDA driver refused the descriptor with {shown}: {refusal}. Its address and outer "
                "strides must be multiples of 16 bytes, and its sizes positive."
            )
        raise ArgumentError(
            f"{self.name}: a descriptor has {shown}. It needs a list of sizes below 2**31 and one of strides that ends "
            "in 1, each with an int for every axis of the block."
        )

    def refused(self, why: str) -> None:
        raise LaunchError(f"{self.name}: the CUDA driver refused the launch: {why}.")


def _facts(request: Request) -> dict[str, str]:
    """A binary's specialization as text, by argument name."""
    facts = {name: repr(value) for name, value in request.options.items()}
    for name, (kind, hint) in zip(request.fn.arg_names, request.specialization, strict=False):
        multiple = {"D": " (a multiple of 16)", "": " (not a multiple of 16)"}.get(str(hint), "")
        facts[name] = repr(hint) if kind == "constexpr" else f"{kind}{multiple or (hint or '')}"
    return facts
