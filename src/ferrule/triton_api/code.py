"""The identity of a kernel's code: its source, what it calls and the constants that it reads.

Triton's own `cache_key` will not do. It moves with the line number, is computed only once, and leaves out module
attributes and globals that are not `tl.constexpr`.
"""

import ast
import dataclasses
import enum
import functools
import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import triton.language as tl

from ferrule.bytecode import class_dict, closure_of
from ferrule.errors import ArgumentError
from ferrule.locks import Lock
from ferrule.triton_api import JITCallable
from ferrule.triton_api.binary_loader import keep_loaded
from ferrule.triton_api.guards import Guard, all_hold, watch, watch_size
from ferrule.triton_api.references import Reference, as_jit_callable, belongs_to_triton, inlined_scope, references

MAX_NESTING = 32
_MAX_WRAPPING = 6  # a function may capture itself

_lock = Lock()


@dataclass(frozen=True)
class Code:
    digest: str
    salt: str  # covers what Triton's disk cache would miss; empty for most kernels
    guards: tuple[Guard, ...]


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.lru_cache(maxsize=1024)
def _normalized(source: str) -> str:
    """Without comments and layout. Generated kernels share most of their callees."""
    return ast.unparse(ast.parse(source))


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | None | enum.Enum | tl.constexpr | tl.dtype | JITCallable)


def _constants(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The immutable values. A mutable one may be a log or a cache, and so differ between runs."""
    return [(name, value) for name, value in values.items() if _is_constant(value)]


def _captured(fn: FunctionType, depth: int) -> list[tuple[str, Any]]:
    """The closure values and defaults that tell apart the functions of one factory."""
    defaults = {str(position): value for position, value in enumerate(fn.__defaults__ or ())}
    captured = {**closure_of(fn), **defaults, **(fn.__kwdefaults__ or {})}
    wrapped = [(name, value) for name, value in captured.items() if isinstance(value, FunctionType)]
    return _constants(captured) + (wrapped if depth < _MAX_WRAPPING else [])


def _is_users_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ != "builtins" and not belongs_to_triton(value)


def _members(cls: type) -> dict[str, Any]:
    return {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}


def class_constants(value: Any) -> list[tuple[str, Any]]:
    """The constants that a kernel could read from a user's class or enum. Triton's hash covers none of them."""
    if not _is_users_class(value):
        return []
    if issubclass(value, enum.Enum):
        return list(value.__members__.items())
    return _constants({name: member for name, member in _members(value).items() if not name.startswith("_")})


def _other_attributes(value: Any, names: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """The data among these attributes of a class that `class_constants` lacks: private, mutable, or an inner class."""
    if names and _is_users_class(value):
        members = _members(value)
        for name in sorted(names.intersection(members).difference(dict(class_constants(value)))):
            member = members[name]
            if _is_constant(member) or isinstance(member, type) or not (callable(member) or hasattr(member, "__get__")):
                yield name, member
                yield from _other_attributes(member, names - {name})


def _fields(value: Any) -> dict[str, Any] | None:
    """The attributes that describe a dataclass, or an object without a `repr` of its own. None for any other."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_plain = inspect.getattr_static(type(value), "__repr__") is object.__repr__
    return getattr(value, "__dict__", None) if is_plain else None


def _attribute_guards(value: Any, names: frozenset[str]) -> Iterator[Guard]:
    """An object with its own `repr`, such as a namespace, may refer to anything. So only these names are followed."""
    members = getattr(value, "__dict__", None)
    for name in sorted(names.intersection(members)) if isinstance(members, dict) else ():
        yield watch(members, name)
        yield from _attribute_guards(vars(value)[name], names - {name})


def _contents_guards(value: Any, attributes: frozenset[str] = frozenset()) -> Iterator[Guard]:
    """Guards that hold until a list, a dict, an object or a class is changed in place."""
    items: Iterable[Any] = ()
    if isinstance(value, tuple):
        items = value
    elif isinstance(value, tl.constexpr):
        yield watch(vars(value), "value")
        items = [value.value]
    elif isinstance(value, list | dict):
        entries = value if isinstance(value, dict) else dict(enumerate(value))
        yield from (watch_size(value), *(watch(value, key) for key in entries if key is not None))
        items = entries.values()
    elif _is_users_class(value) and not issubclass(value, enum.Enum):
        data = {name: each for name, each in class_constants(value) if not as_jit_callable(each)}
        data |= _other_attributes(value, attributes)
        # A base that lacks the name is watched too, since it may come to override it.
        yield from (watch(class_dict(base), name) for base in filter(_is_users_class, value.__mro__) for name in data)
        for name, member in data.items():
            yield from _contents_guards(member, attributes - {name})
    elif _is_users_class(type(value)) and not (as_jit_callable(value) or hasattr(value, "data_ptr")):
        fields = _fields(value) or {}
        yield from (watch(vars(value), name) for name in fields if hasattr(value, "__dict__"))
        items = fields.values()
        yield from () if fields else _attribute_guards(value, attributes)
    for item in items:
        yield from _contents_guards(item)


class _Reader:
    """Describes values as text that is the same in every process, and collects guards on everything that it read."""

    def __init__(self) -> None:
        self.functions: dict[int, tuple[JITCallable, str]] = {}
        self.guards: list[Guard] = []
        self.hidden_from_triton: list[str] = []

    def function(self, fn: JITCallable) -> str:
        if belongs_to_triton(fn):
            return f"{fn.__module__}.{fn.__qualname__}"
        if id(fn) not in self.functions:
            self.functions[id(fn)] = fn, fn.__name__  # a placeholder, for recursive calls
            self.guards.append(watch(vars(fn), "_src"))
            options = [(p.do_not_specialize, p.do_not_specialize_on_alignment) for p in getattr(fn, "params", ())]
            flags = [bool(getattr(fn, name, False)) for name in ("noinline", "debug")]
            defaults = [self.value(p.default) for p in fn.signature.parameters.values() if p.default is not p.empty]
            found = references(fn)
            if any(reference.is_inlined for reference in found):  # every compile and launch reads the code first
                fn.get_capture_scope = functools.partial(inlined_scope, fn)
            used = sorted(map(self._reference, found))
            self.functions[id(fn)] = fn, digest_of(_normalized(fn.src), options, flags, defaults, used)
        return self.functions[id(fn)][1]

    def has_namesakes(self) -> bool:
        """Whether unlike functions share a name. A binary that Triton compiled by itself would confuse them."""
        found = {(fn.__module__, fn.__qualname__, digest) for fn, digest in self.functions.values()}
        return len({each[:2] for each in found}) < len(found)

    def _reference(self, reference: Reference) -> str:
        value = reference.value
        text = f"{'.'.join(reference.path)}={self.value(value)}"
        if isinstance(value, ModuleType) and value.__name__ in ("triton", "triton.language"):
            return text
        others = list(_other_attributes(value, reference.attributes))
        text += self.value(others) if others else ""
        self.guards += [*reference.steps, *_contents_guards(value, reference.attributes)]
        plain_constant = isinstance(value, tl.constexpr) and len(reference.path) == 1 and not callable(value.value)
        under_own_name = getattr(value, "__name__", None) == reference.path[-1]
        if not (plain_constant or isinstance(value, JITCallable) or under_own_name) or class_constants(value) or others:
            self.hidden_from_triton.append(text)
        return text

    def value(self, value: Any, depth: int = 0) -> str:
        if depth > MAX_NESTING:
            raise ArgumentError(f"A constant is nested more than {MAX_NESTING} levels deep, or contains itself.")
        if value is None or type(value) in (bool, int, float, str, bytes):
            return repr(value)
        inner = functools.partial(self.value, depth=depth + 1)
        kind = type(value).__qualname__
        if fn := as_jit_callable(value):
            return self.function(fn)
        if isinstance(value, tl.constexpr):
            return f"constexpr({inner(value.value)})"
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, enum.Enum):
            return f"{kind}.{value.name}({inner(value.value)})"
        if isinstance(value, tuple | list):
            return f"{kind}{getattr(value, '_fields', '')}({', '.join(map(inner, value))})"
        if isinstance(value, set | frozenset | dict):
            return f"{kind}({', '.join(sorted(map(inner, value.items() if isinstance(value, dict) else value)))})"
        if isinstance(value, CodeType):
            return digest_of(value.co_code, value.co_names, inner(value.co_consts))
        if isinstance(value, FunctionType):
            if belongs_to_triton(value):
                return f"{value.__module__}.{value.__qualname__}"
            return f".{value.__qualname__}{inner(value.__code__)}{''.join(map(inner, _captured(value, depth)))}"
        if isinstance(value, functools.partial):
            return kind + inner((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return kind + inner((value.__func__, _constants(getattr(value.__self__, "__dict__", {}))))
        if isinstance(value, type):
            members = [*getattr(value, "hash_attrs", ()), *class_constants(value)]
            return f"{value.__qualname__}{getattr(value, '_fields', '')}{inner(members)}"
        if hasattr(value, "data_ptr"):
            return f"tensor({value.dtype}, {tuple(getattr(value, 'shape', ()))})"
        if (fields := _fields(value)) is not None:
            return kind + inner(list(fields.values()) if dataclasses.is_dataclass(value) else fields)
        return f"{kind}({value!r})"


def describe(value: Any) -> str:
    """Text that tells constants apart by type and value, and is the same in every process."""
    fn = as_jit_callable(value)
    return code_of(fn).digest if fn else _Reader().value(value)


def _drop_binaries(fn: JITCallable) -> None:
    for binaries, *_ in getattr(fn, "device_caches", {}).values():
        for binary in binaries.values():
            keep_loaded(binary)  # a captured CUDA graph may still launch it
        binaries.clear()


def _rehash(functions: list[JITCallable]) -> None:
    """Bring Triton's hashes up to date, and drop the binaries of functions whose hash was stale."""
    before = [fn.hash for fn in functions]
    for fn in functions:
        with fn._hash_lock:
            # Triton adds a callee's known globals to its caller's hash. A worker starts with none known.
            fn.hash, fn.used_global_vals = None, {}
    for fn, old in zip(functions, before, strict=True):
        try:
            if old not in (fn.cache_key, None):
                _drop_binaries(fn)
        except Exception:
            # The compile reports this. Triton has left a placeholder behind that would hide it.
            for other in functions:
                other.hash = None


def code_of(fn: JITCallable) -> Code:
    """The kernel's code as it is now. After an edit, binaries compiled from the old code are dropped."""
    known: Code | None = vars(fn).get("_ferrule_code")
    if known and all_hold(known.guards):
        return known
    with _lock:
        reader = _Reader()
        digest = reader.function(fn)
        hidden = reader.hidden_from_triton + [digest] * reader.has_namesakes()
        code = Code(digest, digest_of(sorted(hidden)) if hidden else "", tuple(reader.guards))
        _rehash([function for function, _ in reader.functions.values()])
        if known and known.digest != digest:
            _drop_binaries(fn)
        fn._ferrule_code = code
    return code
