"""`ferrule run`: runs a program as Python would, with Triton patched."""

import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import multiprocessing
import os
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import ferrule
from ferrule.cli.run_summary import RunSummary
from ferrule.errors import DeviceError
from ferrule.hardware.runtime import gpu_count
from ferrule.launch import activity
from ferrule.store.json_files import FormatError


class _PatchedChildren:
    """Patches the process that unpickles it. A child that multiprocessing spawns gets one with its configuration."""

    def __init__(self, record: tuple[str, bool] | None) -> None:
        """`record` is the workload's path, and whether to keep tensors' contents."""
        self._record = record
        if record and activity.recorder is None:
            from ferrule.workloads.launch_recorder import Recorder

            activity.recorder = Recorder(record[0], contents=record[1])
        ferrule.patch()

    def __reduce__(self) -> Any:
        return type(self), (self._record,)


class _RoutedChildren:
    """Routes operators in the process that unpickles it."""

    def __init__(self, include: list[str] | None, exclude: list[str] | None, device: str) -> None:
        self._arguments = include, exclude, device
        self.routing = ferrule.enable(include, exclude, device=device)

    def __reduce__(self) -> Any:
        return type(self), self._arguments


def _lead_path_with(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def check_program(program: str, *, module: bool) -> str | None:
    """An error message if the script or module does not exist, or else None."""
    if not module:
        if re.fullmatch(r"python[\d.]*", os.path.basename(program)) and not os.path.isdir(program):
            return f"leave out {program}, as in `ferrule run program.py`."
        return None if os.path.exists(program) else f"{program} does not exist. To run a module, put -m before it."
    _lead_path_with(os.getcwd())
    package = program.partition(".")[0]  # looking deeper would import the package before the patch
    return None if package and importlib.util.find_spec(package) else f"there is no module named {program!r}."


def _execute(program: str, *, module: bool) -> None:
    """Run the program as `__main__`. runpy's public functions remove that module afterwards, while threads and exit
    handlers may still need it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_as_main = vars(runpy)["_run_module_as_main"]  # what `python -m` calls
    path = os.path.join(os.getcwd(), program)
    if module:
        run_as_main(program)
    elif pkgutil.get_importer(path):  # a folder or a zip file
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        run_as_main("__main__", alter_argv=False)
    else:
        _lead_path_with(os.path.dirname(os.path.realpath(path)))
        vars(main).update(
            __file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path)
        )
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _hide_own_frames() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames and frames.tb_frame.f_code is not _execute.__code__:
            frames = frames.tb_next
        frames = frames.tb_next if frames else None
        report(kind, error.with_traceback(frames), frames)

    sys.excepthook = hook


def _check_writable(file: Path) -> str:
    path = os.path.abspath(file)  # the program may change its folder
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
        raise FormatError(f"Cannot write {file}. Name a file in a writable folder.")
    return path


def _split(options: list[str] | None) -> list[str] | None:
    return [name.strip() for option in options for name in option.split(",")] if options else None


def route_operators(include: list[str] | None, exclude: list[str] | None, device: str) -> None:
    """Each option may hold several names, with commas between."""
    children, owner = _RoutedChildren(_split(include), _split(exclude), device), os.getpid()
    vars(multiprocessing.current_process())["_config"]["ferrule operators"] = children

    @atexit.register
    def show() -> None:
        if os.getpid() == owner and sys.stderr:
            with contextlib.suppress(OSError, ValueError):  # the program may have closed it
                print(children.routing.summary(), file=sys.stderr)


def prepare(
    record: Path | None,
    warm: Path | None,
    profile: list[str] | None,
    profile_json: Path | None,
    *,
    contents: bool = False,
) -> None:
    """Validate the file options, then patch Triton. `profile` has the patterns of the kernels to time."""
    json_file = _check_writable(profile_json) if profile_json else None
    if json_file and any(each and os.path.realpath(each) == os.path.realpath(json_file) for each in (record, warm)):
        raise FormatError(f"{profile_json} is the workload. Give --profile-json another file.")
    if warm:
        if not gpu_count():
            raise DeviceError(
                "--warm loads binaries on a GPU, and there is none. Leave it out, or run `ferrule doctor`."
            )
        from ferrule.workloads import warming

        rank = os.environ.get("LOCAL_RANK", "")  # from torchrun, whose programs take the GPU of that number
        warming.warm(warm, device=int(rank) if rank.isdecimal() and int(rank) < gpu_count() else None)
    children = _PatchedChildren((os.path.abspath(record), contents) if record else None)
    vars(multiprocessing.current_process())["_config"]["ferrule"] = children
    if profile is not None:
        from ferrule.cli.profile import show_profile
        from ferrule.workloads.profiler import Profiler

        profiler = activity.profiler = Profiler(profile)
        atexit.register(show_profile, profiler, json_file, os.getpid())


def run_program(program: str, arguments: list[str], *, module: bool) -> None:
    """The program's exceptions propagate, so the exit status is Python's, also after Ctrl-C."""
    summary = activity.listener = RunSummary()
    atexit.register(summary.show)  # after the program's own threads and exit handlers
    sys.argv = ["-m" if module else program, *arguments]
    try:
        _execute(program, module=module)
    except BaseException:
        _hide_own_frames()
        raise
    finally:
        summary.stop_progress()
