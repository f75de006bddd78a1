"""From a launch's arguments to the binary that Triton would compile for them."""

import functools
import hashlib
from collections import namedtuple
from collections.abc import Iterable, Iterator
from typing import Any

from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import ASTSource, make_backend
from triton.compiler import compile as compile_source
from triton.language import constexpr
from triton.runtime import _async_compile, cache
from triton.runtime.cache import get_cache_key, triton_key
from triton.runtime.jit import compute_cache_key, create_function_from_signature, mangle_type

from ferrule.errors import ArgumentError, ArgumentOverflowError
from ferrule.settings import current
from ferrule.triton_api import VERSION, CompiledKernel, GPUTarget, JITFunction, knobs
from ferrule.triton_api.binary_loader import keep_loaded
from ferrule.triton_api.code import class_constants, code_of, describe, digest_of
from ferrule.triton_api.disk_cache import has_binary, open_without_listings, prepare_disk_cache
from ferrule.triton_api.driver import implicit_options
from ferrule.triton_api.guards import Guard, watch
from ferrule.triton_api.namesakes import kept_apart
from ferrule.triton_api.references import as_jit_callable

_NameHint = namedtuple("_NameHint", ["constants", "signature"])
# Binaries loaded for a workload's copies of kernels, by device and disk key. The program's kernels take them over.
_warmed: dict[tuple[int, str], CompiledKernel] = {}


def _unhashed_code(values: Iterable[Any], nested: bool = False) -> Iterator[str]:
    """Hashes for passed code that Triton misses. It hashes only the name of a class, or of a function in a tuple."""
    for value in values:
        if isinstance(value, tuple | constexpr):
            yield from _unhashed_code(value if isinstance(value, tuple) else [value.value], nested=True)
        elif function := as_jit_callable(value):
            yield from filter(None, (code_of(function).salt, nested and function.cache_key))
        elif constants := class_constants(value):
            yield digest_of(describe(constants))


def make_source(salt: str, fn: JITFunction, *specialization: Any) -> Any:
    """Triton's compile input, whose hash also covers `salt` and the code of functions that are passed."""
    source_class = ASTSource
    if fn.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_class = GluonASTSource
    source = source_class(fn, *specialization)
    source.make_ir = functools.partial(kept_apart, source.make_ir)
    if salts := [*filter(None, [salt]), *_unhashed_code(source.constants.values())]:
        source.hash = functools.partial(digest_of, source.hash(), *salts)
    return source


def _default_options(target: GPUTarget) -> Any:
    # Triton 3.9 warns when this option is left to its default, although nothing is compiled here.
    return make_backend(target).parse_options({"enable_fp_fusion": knobs.language.default_fp_fusion})


def compiler_build(target: GPUTarget | None) -> str:
    """Names the compiler: Triton's files, the assembler, and the variables that change their output."""
    if target is None:
        return f"triton {VERSION} interpreter"
    variables = sorted(get_cache_invalidating_env_vars().items())
    options = _default_options(target)
    defaults = [getattr(options, name, None) for name in ("enable_fp_fusion", "ptx_options", "arch")]
    return f"triton {VERSION} {digest_of(triton_key(), make_backend(target).hash(), variables, defaults)[:16]}"


@functools.cache
def option_names(target: GPUTarget) -> set[str]:
    return set(vars(_default_options(target)))


def _unmet_annotation(value: Any, declared: str) -> tuple[type[ArgumentError], str] | None:
    """The error class and a description of the accepted values, or None if `value` suits the annotation."""
    if declared.startswith("*"):
        fits = value is None or hasattr(value, "data_ptr") or (isinstance(value, int) and value >= 0)
        error = ArgumentOverflowError if isinstance(value, int) else ArgumentError
        return None if fits else (error, "a tensor, an address or None")
    is_float = declared.startswith(("fp", "bf"))
    try:
        number = value.__float__() if is_float else value.__index__()
    except OverflowError:
        return ArgumentOverflowError, "within the range of a float"
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return ArgumentError, "a number" if is_float else "an int"
    if declared in ("i8", "i16", "i32", "i64"):  # from 3.7 Triton's launcher would silently wrap the value
        limit = 2 ** (int(declared[1:]) - 1)
        return None if -limit <= number < limit else (ArgumentOverflowError, f"an int from {-limit} to {limit - 1}")
    return None


def _shown(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 128:  # Python refuses to print the longest
        return f"an int of {value.bit_length()} bits"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"


def refusal_of(value: Any, parameter: Any) -> tuple[type[ArgumentError], str] | None:
    """The class of error and the reason, if Triton cannot take this value for this parameter."""
    if (declared := parameter.annotation_type) and (unmet := _unmet_annotation(value, declared)):
        error, wanted = unmet
        return error, f"is annotated as {declared}, so it must be {wanted}, not {_shown(value)}."
    try:
        if parameter.is_constexpr:
            hash(value)
        elif declared != "u1" and not declared.startswith(("fp", "bf")):
            mangle_type(value)
    except OverflowError:
        return ArgumentOverflowError, f"is {_shown(value)}, which does not fit in 64 bits."
    except KeyError:
        dtype = getattr(value, "dtype", None)
        return ArgumentError, f"has the dtype {dtype}, which Triton lacks. Pass a view with another dtype."
    except TypeError:
        kind = type(value).__name__
        if parameter.is_constexpr:
            return ArgumentError, f"is a tl.constexpr and so must be hashable, which a {kind} is not."
        advice = "Pass a tensor, int, float, bool, None or tuple, or annotate it as tl.constexpr."
        return ArgumentError, f"has the type {kind}. {advice}"
    return None


def _field_names(items: Any) -> list[Any]:
    names = [items._fields] if hasattr(items, "_fields") else []
    for position, item in enumerate(items):
        if isinstance(item, tuple) and (inner := _field_names(item)):
            names.append((position, *inner))
    return names


def _generalize(kind: Any, hint: Any) -> Any:
    if isinstance(kind, tuple):  # Triton keeps a tuple's types and its hints in two parallel tuples
        return kind, hint
    if kind == "constexpr":
        return ("i32", "") if type(hint) is int else (kind, hint)
    return kind, "" if kind[0] in "iu" and kind != "u1" else hint


def specialization_of(fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], target: GPUTarget) -> str:
    """Text that differs for launches that need different binaries, and is the same in every process."""
    binders = vars(fn).setdefault("_ferrule_binders", {})
    if target not in binders:
        binders[target] = create_function_from_signature(fn.signature, fn.params, make_backend(target))
    _, specialization, options = binders[target](*args, **kwargs)
    return describe((specialization, options))


class Request:
    """A request for one binary. It keeps no tensor alive.

    `where` is the index of the current device, or a target that need not be present. A `general` binary assumes
    nothing about the values of integer arguments.
    """

    def __init__(
        self,
        fn: JITFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        where: int | GPUTarget,
        *,
        general: bool = False,
    ) -> None:
        self.fn, self.where, self.code = fn, where, code_of(fn)
        if isinstance(where, int):
            self._binaries, _, self.target, self._backend, bind = fn.device_caches[where]
        else:
            self._binaries, self.target, self._backend = {}, where, make_backend(where)
            bind = create_function_from_signature(fn.signature, fn.params, self._backend)
        kwargs = implicit_options(fn, kwargs)
        bound, self.specialization, options = bind(*args, **kwargs)
        if general:
            pairs = zip(fn.params, self.specialization, strict=True)
            self.specialization = [pair if p.is_constexpr else _generalize(*pair) for p, pair in pairs]
        self.options: dict[str, Any] = options
        marks = [knobs.runtime.add_stages_inspection_hook] if knobs.runtime.add_stages_inspection_hook else []
        # Triton's key can omit a namedtuple's fields, and that a parameter passed by keyword also sets an option.
        marks += _field_names(self.specialization)
        marks += _unhashed_code(bound.values())
        marks += sorted(option_names(self.target) & kwargs.keys() - options.keys())
        # A fresh memo, because Triton's own compares by equality and so takes 1, 1.0 and True for one value.
        self.key: str = compute_cache_key({}, self.specialization + marks, options)
        self._binary = self._binaries.get(self.key)
        if self._binary is None:
            self._parsed, *self._inputs = fn._pack_args(self._backend, kwargs, bound, self.specialization, options)
            if _warmed and isinstance(where, int) and not self.must_compile_here():
                self._take_over(_warmed.get((where, self.disk_key)))

    def _take_over(self, binary: CompiledKernel | None) -> None:
        if binary is not None:
            if not hasattr(self.fn, "_ferrule_rebuilt"):  # a copy has no `launch_metadata`
                binary.src = make_source(self.code.salt, self.fn, *self._inputs)
            self._binary = self._binaries[self.key] = binary

    def offer(self, binary: CompiledKernel) -> None:
        """Let any kernel with the same code have this loaded binary."""
        if isinstance(self.where, int) and hasattr(self, "_inputs"):
            _warmed[self.where, self.disk_key] = binary

    def in_memory(self) -> bool:
        return self._binary is not None or self.key in self._binaries

    def guards(self) -> list[Guard]:
        """Guards that hold until the code is edited or the user empties Triton's caches."""
        return [*self.code.guards, watch(self.fn.device_caches, self.where), watch(self._binaries, self.key)]

    @functools.cached_property
    def disk_key(self) -> str:
        source = make_source(self.code.salt, self.fn, *self._inputs)
        options = self._backend.parse_options(dict(vars(self._parsed)))
        key = get_cache_key(source, self._backend, options, get_cache_invalidating_env_vars())
        return hashlib.sha256(key.encode()).hexdigest()

    def on_disk(self) -> bool:
        prepare_disk_cache()
        return has_binary(self.disk_key, self.fn.__name__)

    @staticmethod
    def must_compile_here() -> bool:
        """Whether Triton has been told to do something that a worker process would not see."""
        return bool(
            knobs.compilation.always_compile
            or knobs.runtime.jit_cache_hook
            or knobs.runtime.add_stages_inspection_hook
            or knobs.compilation.instrumentation_mode
            or _async_compile.active_mode.get()
        )

    def _is_observed(self) -> bool:
        """Whether hooks require Triton's own compile path, even for a binary in the disk cache."""
        return bool(self.must_compile_here() or knobs.runtime.jit_post_compile_hook or knobs.compilation.listener)

    def worker_arguments(self) -> tuple[Any, ...]:
        """The arguments of `compile_in_worker`."""
        signature, constants, _ = self._inputs
        named = {self.fn.arg_names[path[0]]: value for path, value in constants.items() if len(path) == 1}
        name = self.fn.repr(_NameHint(named, signature))
        expected = make_source(self.code.salt, self.fn, *self._inputs).hash()
        return self.fn, name, self.code.salt, self._inputs, self.target, dict(vars(self._parsed)), expected

    def build(self, *, warmup: bool = False) -> CompiledKernel | None:
        """Take the binary from memory or disk, or else compile it here. None if a `jit_cache_hook` vetoes it."""
        if self._binary is None:
            self._binary = self._binaries.get(self.key)
        if self._binary is None:
            on_disk = self.on_disk()  # also clears away a damaged entry
            if on_disk and current().mode == "background" and not self._is_observed():
                source = make_source(self.code.salt, self.fn, *self._inputs)
                self._binary = self._binaries[self.key] = open_without_listings(self.disk_key, source)
            elif isinstance(self.where, int):
                signature, constants, attributes = self._inputs
                self.fn.ASTSource = functools.partial(make_source, self.code.salt)
                self._binary = self.fn._do_compile(
                    self.key, signature, self.where, constants, self._parsed, attributes, warmup
                )
            else:
                source = make_source(self.code.salt, self.fn, *self._inputs)
                self._binary = compile_source(source, target=self.target, options=dict(vars(self._parsed)))
        if not warmup and hasattr(self._binary, "result"):  # still under way in a triton.AsyncCompileMode
            self._binary = self._binary.result()
        keep_loaded(self._binary)  # a program may load and launch it by itself
        return self._binary


class UnfaithfulCopyError(Exception):
    """The kernel that a worker rebuilt is not the one that was sent."""


def compile_in_worker(
    fn: JITFunction, name: str, salt: str, inputs: list[Any], target: GPUTarget, options: dict[str, Any], expected: str
) -> None:
    """Compile into the disk cache, where the parent finds the result."""
    fn._repr = lambda _: name
    try:
        source = make_source(salt, fn, *inputs)
        faithful = source.hash() == expected
    except Exception as error:
        raise UnfaithfulCopyError(repr(error)) from None
    if not faithful:
        raise UnfaithfulCopyError("its hash differs in the worker")
    compile_source(source, target=target, options=options)


def installation_hash() -> str:
    """Triton's hash of its own files, which takes half a second the first time."""
    return str(triton_key())


def adopt_installation_hash(parents_hash: str) -> None:
    """Gives a worker its parent's hash, so that it need not read all of Triton again."""
    if parents_hash.startswith(VERSION):  # else Triton was upgraded under the parent
        cache.triton_key = lambda: parents_hash


def warm_up_compiler() -> None:
    """Do the slow parts of a first compile that are safe to do before a fork."""
    import triton.compiler.code_generator  # noqa: F401
