"""Which names a bundle and its functions can have in C++.

Keywords and the runtime's own names are known here. Macros and libc's names depend on the platform, so those clashes
are found by giving the compiler a bundle with the same names and no programs.
"""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from ferrule import log
from ferrule.bundles import cpp_sources
from ferrule.bundles.parameters import ELEMENTS, NUMBERS
from ferrule.errors import ExportError, summarize

_COMPILE_SECONDS = 120
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires return short signed sizeof static static_assert static_cast struct switch template this thread_local throw
    true try typedef typeid typename union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_RESERVED = {*_KEYWORDS.split(), "NULL", "assert", "errno", "ferrule", "linux", "main", "preload", "std", "unix"}
_RESERVED |= {*NUMBERS.values(), *ELEMENTS.values()}


def is_usable(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z_]\w{0,199}", name, re.ASCII)) and name not in _RESERVED


def check_name(name: object, what: str, advice: str) -> None:
    if not is_usable(name):
        raise ExportError(f"{name!r} cannot name {what} in C++: it is reserved, or no ASCII identifier. {advice}")


@functools.lru_cache(maxsize=256)
def _compiles(compiler: str, bundle: str, functions: tuple[str, ...]) -> bool:
    described = [{"name": each, "parameters": [], "limits": [], "programs": [[]]} for each in functions]
    contents = {"targets": [{"architecture": "sm_90", "model": ""}], "records": [], "functions": described}
    calls = "".join(f"{bundle}::{each}(nullptr);" for each in ("preload", *functions))
    host = f'#include "{bundle}/{bundle}.hpp"\nint main() {{ {calls} }}\n'
    with tempfile.TemporaryDirectory() as folder:
        for place, data in (cpp_sources.files_of(bundle, contents) | {"host.cpp": host.encode()}).items():
            (path := Path(folder, place)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        # CMake's default dialect, which has more keywords and macros than the standard one.
        flags = ["-std=gnu++17", "-fsyntax-only", "-w", "-Iinclude", '-DFERRULE_BUNDLE_FOLDER="."']
        command = [compiler, *flags, "host.cpp", "src/programs.cpp"]
        return not subprocess.run(command, cwd=folder, capture_output=True, timeout=_COMPILE_SECONDS).returncode


def _bisect(compiler: str, bundle: str, functions: tuple[str, ...]) -> list[str]:
    if not functions or _compiles(compiler, bundle, functions):
        return []
    if len(functions) == 1:
        return [*functions]
    half = len(functions) // 2
    return _bisect(compiler, bundle, functions[:half]) + _bisect(compiler, bundle, functions[half:])


def _refused(bundle: str, functions: tuple[str, ...]) -> list[str]:
    """The functions whose names the compiler refuses in this bundle. Raises if it refuses the bundle's name."""
    why = "there is no C++ compiler"
    if compiler := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
        try:
            if _compiles(compiler, bundle, functions):
                return []
            if _compiles(compiler, bundle, ("function",)):
                return _bisect(compiler, bundle, functions)
            if _compiles(compiler, "kernels", ("function",)):
                raise ExportError(
                    f"{bundle!r} cannot name a bundle in C++: the system's headers or the compiler already use it, "
                    "as a macro, a function or a type. Give another name."
                )
            why = f"{compiler} cannot compile a bundle"
        except (OSError, subprocess.TimeoutExpired) as error:
            why = summarize(error)
    _compiles.cache_clear()  # the failure may pass
    log.warn_once("C++ names", f"The exported names were not checked against the system's headers: {why}.")
    return []


def clashing(bundle: str, functions: list[str]) -> list[str]:
    """The functions whose names clash. A C name that libc defines counts: it may compile, but would replace libc's."""
    refused, libc = _refused(bundle, tuple(functions)), ctypes.CDLL("libc.so.6")
    return [name for name in functions if name in refused or hasattr(libc, f"{bundle}_{name}")]


def check_functions(bundle: str, functions: list[str]) -> None:
    advice = "Name it, as in {'my_name': example}."
    for name in functions:
        check_name(name, "a function", advice)
    for name in clashing(bundle, functions):
        raise ExportError(
            f"{name!r} cannot name a function in C++: the compiler, libc or the system's headers use it, or its C "
            f"name {bundle}_{name}. {advice}"
        )
