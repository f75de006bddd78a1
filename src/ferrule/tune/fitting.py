"""Whether a config can be launched for a call, found out without launching it."""

from collections.abc import Iterable

from ferrule.compiler.compilation import Compilation
from ferrule.errors import ArgumentError, CompileError, FrozenError, GridError, summarize
from ferrule.launch import layers
from ferrule.store.transient import is_transient_error
from ferrule.triton_api import Config, binary_loader
from ferrule.triton_api.binaries import Request
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate, without_frames
from ferrule.tune.sweep import none_left


def load(call: Call, request: Request) -> None:
    """Raises if the binary cannot be compiled, or does not fit the device."""
    launcher = layers.node_of(call.fn, layers.JIT)
    if not request.in_memory() and not request.on_disk():
        if not call.warmup:
            launcher.check_frozen(request)
        Compilation(request).finish()  # in a worker, in case the compiler crashes or hangs
        launcher.note(request)
    if (binary := launcher.obtain(request)) is not None:
        binary_loader.load(binary, call.device.index)


def obstacle(call: Call, config: Config) -> Exception | None:
    call.check_conflicts(config)
    try:
        request = call.request(config)
    except ArgumentError:
        raise
    except Exception as error:
        return without_frames(error)
    try:
        if request:
            load(call, request)
    except FrozenError:
        raise
    except Exception as error:
        return without_frames(error)
    return _grid_obstacle(call, config)


def _grid_obstacle(call: Call, config: Config) -> GridError | None:
    """A block size that won for a smaller key can make the grid exceed the device's limits."""
    try:
        if callable(call.grid) and not call.warmup:
            call.grid_of(config)
    except GridError as error:
        return without_frames(error)
    except Exception:  # the launch reports it
        return None
    return None


def first_that_fits(call: Call, configs: Iterable[Config], *, repeatable: bool = False) -> Config:
    """The first config that can be launched. With `repeatable`, a compiler crash, a deadline or a full disk is raised
    and not skipped, since it depends on the machine."""
    passed_over = []
    for config in configs:
        error = obstacle(call, config)
        if error is None:
            return config
        if repeatable and (isinstance(error, CompileError) or is_transient_error(error)):
            raise error
        passed_over.append(Candidate(config, ""))
        passed_over[-1].drop("failed", summarize(error), error)
    raise none_left(call.name, passed_over)
