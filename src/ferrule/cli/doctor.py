"""`ferrule doctor`. Each check imports what it needs, so that one broken part does not hide the others."""

import importlib.metadata
import os
import re
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

import typer

import ferrule
from ferrule.errors import summarize
from ferrule.settings import Settings, current, unknown_variables

_NO_DRIVER = "For a GPU, check that nvidia-smi works and that torch is a CUDA or ROCm build."
_NO_HALIDE = "Run: pip install 'ferrule[cpu]'"
_NO_MODELS = "Run: pip install 'ferrule[models]'"
_SPLIT_STORE = "Locks here reach no other machine, so each has its own database. To share one, set FERRULE_DB_URL."


class _Notice(Exception):
    """A finding that is worth showing, but is no failure. Its arguments are the lines to show."""


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _settings() -> str:
    defaults = vars(Settings())
    changed = [name for name, value in vars(current()).items() if value != defaults[name]]
    finding = f"mode {current().mode}; set: {', '.join(changed) or 'none'}"
    if unknown := unknown_variables():
        raise _Notice(f"{finding}; unknown, and so ignored: {', '.join(unknown)}")
    return finding


def _versions() -> str:
    import torch

    from ferrule.triton_api import VERSION

    found = f"ferrule {ferrule.__version__}, torch {torch.__version__}, triton {VERSION}"
    if _release(torch.__version__) < (2, 11) or not (3, 6) <= _release(VERSION) <= (3, 9):
        raise ValueError(f"found {found}")
    return found


def _extension() -> str:
    import torch

    from ferrule.launch.layers import native
    from ferrule.launch.tensors import accessors

    if accessors(torch.Tensor) is None:
        raise ValueError("it cannot read the tensors of this torch, so launches are slow")
    return str(native.__file__)


def _driver() -> str:
    from ferrule.hardware.runtime import default_device

    device = default_device()
    if device.target is None:
        raise _Notice("no GPU found, so kernels take only CPU tensors, in the interpreter", _NO_DRIVER)
    return f"{device}: {device.model}"


def _cpu() -> str:
    try:
        return f"Halide {importlib.metadata.version('halide')} compiles generated operators"
    except importlib.metadata.PackageNotFoundError:
        raise _Notice("no Halide, so generated operators are slow on CPU tensors", _NO_HALIDE) from None


def _models() -> str:
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        raise _Notice("no transformers, which accelerate, from_pretrained and generate need", _NO_MODELS) from None
    if _release(version) < (5, 17):
        raise _Notice(f"transformers {version} is too old for accelerate, from_pretrained and generate", _NO_MODELS)
    return f"transformers {version}"


def _c_compiler() -> str:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler.split()[0]):
        raise FileNotFoundError(f"no C compiler{f' at {compiler}' if compiler else ''}")
    if not (Path(sysconfig.get_paths()["include"]) / "Python.h").exists():
        raise FileNotFoundError("Python.h is missing")
    return compiler


def _compiler() -> str:
    from ferrule.compiler.pool import worker_limit
    from ferrule.compiler.probe import compile_probe
    from ferrule.hardware.runtime import default_device, parse_target, target_name

    target = default_device().target or parse_target("sm_90")
    compile_probe(target)
    return f"a worker compiled a kernel for {target_name(target)}; up to {worker_limit()} run at once"


def _binaries() -> str:
    from ferrule.triton_api.disk_cache import chosen_folder, is_writable

    if not is_writable(folder := chosen_folder()):
        raise OSError(f"cannot write to {folder}")
    return folder


def _store() -> str:
    from ferrule.store import tables
    from ferrule.store.current import is_on_a_server, location
    from ferrule.store.database import Database
    from ferrule.store.folder import is_split_by_machine, local_file
    from ferrule.store.labels import counted
    from ferrule.store.passwords import explain, without_password

    if current().disable_caches:
        raise _Notice("FERRULE_DISABLE_CACHES is set, so nothing is remembered")
    findings = []
    for where in [location(), local_file()] if is_on_a_server(location()) else [location()]:
        try:
            count = Database(where).examine()
        except Exception as error:
            raise OSError(explain(where, error)) from None
        findings.append(f"{without_password(where, where)}: format {tables.VERSION}, {counted(count, 'winner')}")
    if not current().db_url and is_split_by_machine():
        raise _Notice(*findings, _SPLIT_STORE)
    return "; local copy ".join(findings)


def _back_ends() -> str:
    from ferrule.cli.families import back_ends
    from ferrule.hardware.properties import device

    return "\n".join([f"for typical calls on {device()}", *back_ends(device())])


_CHECKS: list[tuple[str, Callable[[], str], str]] = [
    ("settings", _settings, "Correct or unset that variable."),
    ("versions", _versions, "Run: pip install 'torch>=2.11' 'triton>=3.6,<3.10'"),
    ("extension", _extension, "Install ferrule again with this Python. It needs a C compiler and Python.h."),
    ("driver", _driver, _NO_DRIVER),
    ("CPU", _cpu, _NO_HALIDE),
    ("models", _models, _NO_MODELS),
    ("C compiler", _c_compiler, "Triton builds its driver module with one. Install gcc and python3-dev, or set CC."),
    ("compiler", _compiler, "Install triton again, and unset TRITON_PTXAS_PATH if it is set."),
    ("binaries", _binaries, "Point TRITON_CACHE_DIR at a writable folder."),
    (
        "store",
        _store,
        "If it is locked, end the process that holds it. If it is corrupt, move the file away: it is made anew. "
        "If its format is newer, upgrade ferrule. If a module is missing, install that database driver. "
        "Otherwise start the server, or correct FERRULE_DB_URL or FERRULE_CACHE_DIR.",
    ),
    ("back ends", _back_ends, "Install ferrule again with this Python."),
]
# The dispatchers cannot answer once one of these has failed.
_BACK_ENDS_NEED = {"versions", "extension", "driver", "compiler"}


def examine() -> bool:
    """Print each check's finding. True if nothing is broken."""
    failed: set[str] = set()
    for name, check, advice in _CHECKS:
        if check is _back_ends and failed & _BACK_ENDS_NEED:
            continue
        try:
            mark, lines = typer.style("ok  ", "green"), check().splitlines()
        except _Notice as notice:
            mark, lines = typer.style("note", "yellow"), list(notice.args)
        except Exception as error:
            mark, lines = typer.style("FAIL", "red", bold=True), [summarize(error), advice]
            failed.add(name)
        typer.echo(f"{mark}  {name:<10} " + f"\n{'':17}".join(lines))
        if "settings" in failed:
            break  # every other check reads them
    return not failed
