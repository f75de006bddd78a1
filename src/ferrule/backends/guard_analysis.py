"""Finds the state that checks can read besides their arguments, from their bytecode, and builds guards for it.

Every name that the code loads is looked up on every object that it can reach. That over-approximates, so a decision is
at worst made again. `untracked` names state that no guard can follow: the checks then run on every call.
"""

import contextlib
import enum
import functools
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, cast

import torch

from ferrule.backends.binding import SCALARS, SINGLETONS, fingerprint
from ferrule.bytecode import class_dict, closure_of, names_in
from ferrule.hardware.runtime import gpu_count
from ferrule.triton_api.guards import Guard, all_hold, watch, watch_size

# Each guard costs the fast path a few nanoseconds.
_MAX_GUARDS = 256
_LIBRARIES = (
    *("numpy.", "packaging.", "torch.", "triton."),
    *("ferrule.backends.", "ferrule.hardware.", "ferrule.log.", "ferrule.settings.", "ferrule.triton_api."),
)
# Library state that neither a cache key nor a guard follows.
_UNFOLLOWED = frozenset(
    """
    __dict__ attrgetter current_device current_stream environ get_autocast_dtype get_autocast_gpu_dtype
    get_default_device get_default_dtype get_float32_matmul_precision get_num_threads getenv is_autocast_enabled
    is_current_stream_capturing is_inference_mode_enabled mem_get_info memory_allocated memory_reserved open
    """.split()  # noqa: SIM905
)
_STATEFUL_MODULES = (
    *("os.", "pathlib.", "posix.", "shutil.", "socket.", "subprocess.", "time."),
    *("numpy.random.", "random.", "secrets.", "torch.backends.", "torch.distributed.", "triton.knobs."),
)
# A library function without arguments can only answer from state. For these that state is constant, or is followed.
_STEADY_QUERIES = frozenset(
    """
    are_deterministic_algorithms_enabled current device_count get_arch_list is_available is_compiling
    is_dynamo_compiling is_grad_enabled machine settings system
    """.split()  # noqa: SIM905
)
# These answer for the current GPU, which cannot change where there is just one.
_DEVICE_QUERIES = frozenset(
    """
    default_device device get_device_capability get_device_name get_device_properties is_bf16_supported
    """.split()  # noqa: SIM905
)
# Libraries whose objects never change in a way that affects a check, and classes with all their state in `__dict__`.
_INERT = ("logging.", "packaging.", "re.", "triton.language.", "typing.")
_TRANSPARENT = frozenset(
    """
    ABC Generic Namespace OrderedDict Protocol SimpleNamespace defaultdict dict frozenset list object set tuple
    """.split()  # noqa: SIM905
)
# Python calls these without their names being in the code.
_IMPLICIT = tuple(f"__{name}__" for name in "bool call contains eq getattr getattribute getitem iter len".split())  # noqa: SIM905
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
}


def is_library(module: Any) -> bool:
    name = str(module)
    return name == "ferrule" or f"{name}.".startswith(_LIBRARIES) or name.partition(".")[0] in sys.stdlib_module_names


def _reads_library_state(function: FunctionType, path: tuple[str, ...]) -> bool:
    """Whether the function's call of this dotted name, without arguments, asks a library for state that can change."""
    scope = function.__globals__ | closure_of(function)
    callee = scope.get(path[0], sys.modules.get(path[0]) if path[0] in names_in(function.__code__).imports else None)
    for name in path[1:]:
        if not isinstance(callee, ModuleType | type):  # an object's state is guarded, or the object is refused
            return False
        callee = inspect.getattr_static(callee, name, None)
    if not inspect.isroutine(callee) or not is_library(getattr(callee, "__module__", None) or "builtins"):
        return False
    name = getattr(callee, "__name__", path[-1])
    return gpu_count() > 1 if name in _DEVICE_QUERIES else name not in _STEADY_QUERIES


class GuardSet:
    def __init__(self, roots: Iterable[Any], classes: Iterable[type] = ()) -> None:
        """`classes` are the arguments' classes, whose attributes and methods a check may use."""
        self.untracked = ""
        self.sets: list[tuple[set[Any], frozenset[Any]]] = []  # guards cannot watch these, so a copy is compared
        self._guards: dict[tuple[int, Any], Guard] = {}
        self._attributes: set[str] = set(_IMPLICIT)
        self._namespaces: dict[int, tuple[dict[str, Any], bool]] = {}  # each with whether it belongs to a library
        self._pending, reached, looked_up = list(roots), {}, set()
        for cls in classes:
            self._open_class(cls)
        while self._pending and not self.untracked:
            value = self._pending.pop()
            if id(value) not in reached:
                reached[id(value)] = value
                self._visit(value)
            if not self._pending:
                for at, (members, of_library) in self._namespaces.items():
                    for name in [name for name in self._attributes if name in members and (at, name) not in looked_up]:
                        looked_up.add((at, name))
                        self._look_up(members, name, of_library)
        self._pending.clear()
        self._namespaces.clear()
        self.guards = tuple(self._guards.values())

    def hold(self) -> bool:
        return all_hold(self.guards) and all(live == copy for live, copy in self.sets)

    def marked(self, tensors: Iterable[torch.Tensor]) -> str:
        """Names an attribute that was set on a tensor and that the cache key cannot hold, as it is no plain value."""
        for tensor in tensors:
            for name, value in vars(tensor).items():
                is_plain = type(value) in SCALARS or isinstance(value, SINGLETONS)
                if name in self._attributes and not is_plain:
                    return f"a tensor's {name}"
        return ""

    def _give_up(self, what: str) -> None:
        self.untracked = self.untracked or what

    def _keep(self, guard: Guard) -> None:
        self._guards[id(guard[0]), guard[1]] = guard
        if len(self._guards) > _MAX_GUARDS:
            self._give_up(f"more than {_MAX_GUARDS} values that can change")

    def _follow(self, holder: Any, key: Any = None) -> None:
        guard = watch(holder, key)
        if not isinstance(guard[2], torch.Tensor):  # a guard would keep it alive
            self._keep(guard)
        self._pending.append(guard[2])

    def _look_up(self, members: dict[str, Any], name: str, of_library: bool) -> None:
        if not of_library:
            self._follow(members, name)
        elif isinstance(members.get(name), ModuleType):
            self._pending.append(members[name])

    def _open(self, members: dict[str, Any]) -> None:
        self._keep(watch_size(members))  # for a name that is not there yet
        self._namespaces[id(members)] = members, False

    def _open_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if not is_library(base.__module__):
                self._open(class_dict(base))

    def _visit(self, value: Any) -> None:
        cls = type(value)
        if isinstance(value, torch.Tensor):
            self._give_up("a tensor that is no argument")
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            self._visit_library(value.__name__)
            if is_library(value.__name__):
                self._namespaces[id(vars(value))] = vars(value), True
            else:
                self._open(vars(value))
        elif isinstance(value, type):
            self._open_class(value)
            if not issubclass(value, enum.Enum):
                self._pending += [getattr(value, name, None) for name in ("__init__", "__post_init__")]
        elif cls in _WRAPPERS:
            self._pending += [getattr(value, name) for name in _WRAPPERS[cls]]
        elif isinstance(value, MemberDescriptorType):
            if not getattr(getattr(value.__objclass__, "__dataclass_params__", None), "frozen", False):
                self._give_up(f"the slot {value.__qualname__}")
        elif isinstance(value, (*SCALARS, *SINGLETONS)) or f"{cls.__module__}.".startswith(_INERT):
            self._open_class(cls)
        elif (facts := fingerprint(value)) is not None:
            self._open_class(cls)
            self._pending += [item for fact in facts for item in (fact.values() if type(fact) is dict else [fact])]
        elif is_library(cls.__module__) and callable(value) and not isinstance(value, torch.nn.Module):
            owner, name = getattr(value, "__self__", None), getattr(value, "__name__", "")
            if hasattr(type(owner), name):  # a method, such as `TABLE.get`
                self._pending.append(owner)
            self._visit_library(module := getattr(value, "__module__", None), name)
            if isinstance(value, BuiltinFunctionType) and module and not is_library(module):
                self._give_up(f"the extension function {module}.{name}")
        elif cls.__name__ != "_tuplegetter":  # a named tuple's field
            self._visit_object(value)

    def _visit_library(self, module: Any, name: str = "") -> None:
        if name in _UNFOLLOWED or f"{module}.".startswith(_STATEFUL_MODULES):
            self._give_up(name or module)

    def _visit_object(self, value: Any) -> None:
        cls = type(value)
        opaque = any(is_library(base.__module__) and base.__name__ not in _TRANSPARENT for base in cls.__mro__)
        if opaque or (isinstance(value, dict) and None in value):  # as a guard's key, None stands for the size
            return self._give_up(f"an object of type {cls.__name__}")
        self._open_class(cls)
        if isinstance(members := getattr(value, "__dict__", None), dict):
            self._open(members)
        if isinstance(value, dict | list):
            self._keep(watch_size(value))
            for key in list(itertools.islice(value if isinstance(value, dict) else range(len(value)), _MAX_GUARDS)):
                self._follow(value, key)
                self._pending.append(key)
        elif isinstance(value, set):
            self.sets.append((value, frozenset(value)))
            if len(value) > _MAX_GUARDS:
                self._give_up(f"a set of more than {_MAX_GUARDS} items, which might be a frozenset")
        if isinstance(value, set | tuple):
            self._pending += value
        return None

    def _visit_function(self, function: FunctionType) -> None:
        space, used = function.__globals__, names_in(function.__code__)
        if is_library(space.get("__name__")):
            return self._visit_library(space.get("__name__"), function.__name__)
        self._attributes |= used.attributes
        if unfollowed := _UNFOLLOWED & (used.attributes | used.globals):
            self._give_up(min(unfollowed))
        if "id" in used.globals:
            self._give_up("an object's id")
        if used.computes_names:
            self._give_up(f"an attribute whose name {function.__name__} computes")
        for path in sorted(used.bare_calls):
            if _reads_library_state(function, path):
                self._give_up(f"{'.'.join(path)}()")
        self._open(vars(function))
        self._pending += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for name in used.globals:
            if name in space or name not in cast(Any, function).__builtins__:
                self._follow(space, name)
        for cell in function.__closure__ or ():
            self._follow(cell)
        for name in used.imports:
            with contextlib.suppress(ImportError):  # a relative import outside a package, which the code may catch
                whole = importlib.util.resolve_name(name, space.get("__package__"))
                for module in {whole, whole.partition(".")[0]}:
                    self._follow(sys.modules, module)
        return None
